-- Queues the next $1 streams of a sweep for packing (task 3), and for expiry (task 0) if they have a deadline or an
-- idle close. A row of nulls says that there was a sweep.
WITH sweep AS MATERIALIZED (SELECT after FROM tailwater.sweep WHERE one AND after IS NOT NULL FOR UPDATE SKIP LOCKED),
     next AS MATERIALIZED (SELECT id, CASE WHEN idle_close IS NULL OR closed THEN deadline ELSE 0 END AS deadline
                           FROM tailwater.streams WHERE id > (SELECT after FROM sweep) ORDER BY id LIMIT $1),
     moved AS (UPDATE tailwater.sweep SET after = (SELECT max(id) FROM next HAVING count(*) = $1)
               WHERE one AND EXISTS (SELECT FROM sweep) RETURNING one)
SELECT id, 3::bigint, tailwater.micros(now()) FROM next
UNION ALL
SELECT id, 0, greatest(deadline, tailwater.micros(now())) FROM next WHERE deadline IS NOT NULL
UNION ALL
SELECT NULL, NULL, NULL FROM moved
