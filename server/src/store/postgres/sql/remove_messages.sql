-- Takes the messages in $1 out of the outbox, and returns those that were there. Those with a reason beside them in $2
-- go to the table of failures.
WITH removed AS (DELETE FROM tailwater.outbox USING unnest($1::bigint[], $2::text[]) AS done (id, reason)
                 WHERE outbox.id = ANY (ARRAY[done.id]) RETURNING outbox.*, reason),
     failed AS (INSERT INTO tailwater.outbox_failures (id, published_at, path, content_type, reason, data)
                SELECT id, published_at, path, content_type, reason, data FROM removed WHERE reason IS NOT NULL)
SELECT id, reason FROM removed
