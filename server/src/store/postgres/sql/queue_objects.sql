-- Queues the objects in $1 (task 5) for the next multiple of $2.
INSERT INTO tailwater.work AS w (id, task, due_at)
SELECT DISTINCT id, 5, (tailwater.micros(now()) / $2 + 1) * $2 FROM unnest($1::bigint[]) AS id ORDER BY 1
ON CONFLICT (id, task, due_at) DO UPDATE SET lease = 0 WHERE w.lease <> 0
