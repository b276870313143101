-- Removes each entry ($1, $2) that still has the lease in $3, and what else is kept about streams that have gone.
-- The tasks before 5 are those of streams.
WITH finished AS (DELETE FROM tailwater.garbage g
                  USING unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS claim (id, position, lease)
                  WHERE g.stream_id = ANY (ARRAY[claim.id]) AND g.position = claim.position AND g.due_at + 0 = claim.lease
                  RETURNING g.stream_id),
     gone AS (SELECT ARRAY(SELECT stream_id FROM finished
                           WHERE (SELECT id FROM tailwater.streams WHERE id = stream_id) IS NULL) AS ids),
     tokens AS (DELETE FROM tailwater.old_tokens WHERE stream_id = ANY ((SELECT ids FROM gone)::bigint[]))
DELETE FROM tailwater.work WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM tailwater.work WHERE id = ANY ((SELECT ids FROM gone)::bigint[]) AND task < 5 FOR UPDATE SKIP LOCKED))
