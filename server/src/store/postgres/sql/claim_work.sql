-- Leases for $4 up to $3 entries of task $1 that are due, with the task's other entries for their ids, all from time $5 on.
-- Passes over ids that another node is at, and takes nothing unless the queue follows the rules $2.
WITH clock AS (SELECT tailwater.micros(now()) AS now),
     due AS MATERIALIZED (
         SELECT id FROM tailwater.work w
         WHERE task + 0 = $1 AND due_at + 0 BETWEEN $5 AND (SELECT now FROM clock) AND lease < (SELECT now FROM clock)
           AND NOT EXISTS (SELECT FROM tailwater.work
                           WHERE id = w.id AND task = $1 AND due_at >= $5 AND lease >= (SELECT now FROM clock) OFFSET 0)
           AND NOT EXISTS (SELECT FROM tailwater.sweep WHERE one AND rules <> $2)
         ORDER BY due_at + 0 LIMIT $3 FOR UPDATE SKIP LOCKED)
UPDATE tailwater.work SET lease = (SELECT now FROM clock) + $4
WHERE ctid = ANY (ARRAY(SELECT ctid FROM tailwater.work
                        WHERE id = ANY (ARRAY(SELECT id FROM due)) AND task = $1 AND due_at >= $5
                          AND lease < (SELECT now FROM clock)
                        FOR UPDATE SKIP LOCKED))
RETURNING id, due_at, lease
