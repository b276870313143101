-- Adds the entries ($1, $2, $3), or ends their leases. In one order everywhere, so that two nodes cannot deadlock.
INSERT INTO tailwater.work AS w (id, task, due_at)
SELECT DISTINCT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) ORDER BY 1, 2, 3
ON CONFLICT (id, task, due_at) DO UPDATE SET lease = 0 WHERE w.lease <> 0
