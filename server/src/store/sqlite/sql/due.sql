-- When each kind of work is next due. $1 is the time, $2 the first expiry of an ephemeral row, and $3 the boot.
SELECT $1,
       (SELECT min(due_at) FROM work WHERE task = 0),
       (SELECT min(due_at) FROM work WHERE task = 1),
       (SELECT min(due_at) FROM work WHERE task = 2),
       (SELECT min(due_at) FROM work WHERE task = 3),
       (SELECT min(due_at) FROM work WHERE task = 4),
       (SELECT min(due_at) FROM work WHERE task = 5),
       (SELECT min(due_at) FROM work WHERE task = 6),
       (SELECT since FROM sweep WHERE after IS NOT NULL), (SELECT rules FROM sweep),
       (SELECT min(due_at) FROM garbage), NULL, $2, (SELECT min(expires_at) FROM keys), total_changes(), $3, NULL,
       (SELECT min(due_at) FROM subscriptions WHERE due_at IS NOT NULL),
       EXISTS (SELECT 1 FROM subscriptions) OR EXISTS (SELECT 1 FROM links)
