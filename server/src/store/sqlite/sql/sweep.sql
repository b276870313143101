-- Queues the next $1 streams of a sweep for packing (task 3) at $2, and for expiry (task 0) if they have a deadline.
WITH next AS (SELECT id, deadline FROM streams WHERE id > (SELECT after FROM sweep) ORDER BY id LIMIT $1)
INSERT OR IGNORE INTO work (id, task, due_at)
SELECT id, 3, $2 FROM next UNION ALL SELECT id, 0, max(deadline, $2) FROM next WHERE deadline IS NOT NULL;

UPDATE sweep SET after = (SELECT id FROM streams WHERE id > sweep.after ORDER BY id LIMIT 1 OFFSET $1 - 1)
WHERE after IS NOT NULL RETURNING 1
