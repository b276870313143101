-- Leases until $4 up to $3 entries of task $1 that are due at $5, with the task's other entries for their ids.
-- Passes over ids that are leased, and takes nothing unless the queue follows the rules $2.
-- +task: by the primary key, not by the index on the task.
UPDATE work SET lease = $4
WHERE +task = $1 AND id IN (
    SELECT id FROM work w
    WHERE task = $1 AND due_at <= $5 AND NOT EXISTS (SELECT 1 FROM work WHERE id = w.id AND +task = $1 AND lease >= $5)
      AND NOT EXISTS (SELECT 1 FROM sweep WHERE rules <> $2)
    ORDER BY due_at LIMIT $3)
RETURNING id, due_at, lease
