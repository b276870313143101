-- Drops up to $4 failed messages with paths from $1 to $2 that were published by time $3.
WITH dropped AS (DELETE FROM tailwater.outbox_failures WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM tailwater.outbox_failures
    WHERE path >= $1 AND path < $2 AND tailwater.micros(published_at) <= $3 LIMIT $4 FOR UPDATE)) RETURNING 1)
SELECT count(*) FROM dropped
