-- Notes each object in $2 under the path beside it in $1, and queues it (task 5) for the next multiple of $3.
WITH noted AS (INSERT INTO tailwater.remains (path, object_id)
               SELECT * FROM unnest($1::text[], $2::bigint[]) AS freed (path, object_id) WHERE path IS NOT NULL
               ORDER BY 2, 1 ON CONFLICT DO NOTHING)
INSERT INTO tailwater.work AS w (id, task, due_at)
SELECT DISTINCT unnest($2::bigint[]), 5, (tailwater.micros(now()) / $3 + 1) * $3 ORDER BY 1
ON CONFLICT (id, task, due_at) DO UPDATE SET lease = 0 WHERE w.lease <> 0
