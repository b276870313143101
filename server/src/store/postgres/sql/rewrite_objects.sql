-- Marks the objects that hold freed data of the paths from $1 to $2, and queues them (task 5). One that
-- another statement holds is left for the next time.
WITH marked AS (UPDATE tailwater.objects SET must_rewrite = true WHERE id = ANY (ARRAY(
    SELECT id FROM tailwater.objects
    WHERE id = ANY (ARRAY(SELECT object_id FROM tailwater.remains WHERE path >= $1 AND path < $2)) AND NOT must_rewrite
    FOR UPDATE SKIP LOCKED)) RETURNING id)
SELECT id, 5::bigint, tailwater.micros(now()) FROM marked
