-- Frees up to $3 links, with paths from $1 to $2, whose subscription or stream is gone. An explicit link outlives its
-- stream, and loses only its cursor. By ctid, which passes over a link that has changed since the statement began: its
-- stream may be too new to be seen. With shards, $4 lists the streams that are gone.
WITH found AS MATERIALIZED (
         SELECT ctid, explicit AND (SELECT id FROM tailwater.subscriptions WHERE id = l.subscription_id) IS NOT NULL AS stays
         FROM tailwater.links l WHERE path >= $1 AND path < $2
           AND ((SELECT id FROM tailwater.subscriptions WHERE id = l.subscription_id) IS NULL
                OR (NOT explicit OR stream_id IS NOT NULL)
                   AND (SELECT id FROM tailwater.streams WHERE id = l.stream_id AND deadline IS DISTINCT FROM 0) IS NULL
                   AND (stream_id IS NULL OR coalesce(stream_id = ANY ($4), true)))
         LIMIT $3 FOR UPDATE SKIP LOCKED),
     freed AS (DELETE FROM tailwater.links WHERE ctid = ANY (ARRAY(SELECT ctid FROM found WHERE NOT stays)) RETURNING 1),
     cleared AS (UPDATE tailwater.links SET stream_id = NULL, acked = NULL, pending_since = 9223372036854775807
                 WHERE ctid = ANY (ARRAY(SELECT ctid FROM found WHERE stays)) RETURNING 1)
SELECT (SELECT count(*) FROM freed) + (SELECT count(*) FROM cleared)
