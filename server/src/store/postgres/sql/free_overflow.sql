-- Frees up to $2 ephemeral rows of the streams in $1: those before each stream's first kept row, so that the rows in
-- its window are not visited.
WITH freed AS (DELETE FROM tailwater.ephemeral WHERE ctid = ANY (ARRAY(
    SELECT dropped.ctid FROM unnest($1::bigint[]) AS c (id) LEFT JOIN tailwater.streams s ON s.id = ANY (ARRAY[c.id]),
    LATERAL (SELECT ctid FROM tailwater.ephemeral WHERE stream_id = c.id AND last_tick < coalesce(
                 (SELECT last_tick FROM tailwater.ephemeral
                  WHERE stream_id = s.id AND (kept_until_bytes >= s.ephemeral_bytes OR safe_until > tailwater.micros(now()))
                  ORDER BY last_tick LIMIT 1), 9223372036854775807) FOR UPDATE SKIP LOCKED) AS dropped
    LIMIT $2)) RETURNING 1)
SELECT count(*) FROM freed
