-- When each kind of work is next due, from time $1 on, or for a task from its own time in $3. Receipts are kept for $2.
-- Each part is the first or last entry of an index.
-- Tasks are searched only 2 s ahead, since deleted streams leave dead entries there while a snapshot is held.
SELECT run.now,
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 0 AND due_at + 0 BETWEEN starts[1] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 1 AND due_at + 0 BETWEEN starts[2] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 2 AND due_at + 0 BETWEEN starts[3] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 3 AND due_at + 0 BETWEEN starts[4] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 4 AND due_at + 0 BETWEEN starts[5] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 5 AND due_at + 0 BETWEEN starts[6] AND soon),
       (SELECT min(due_at + 0) FROM tailwater.work WHERE task + 0 = 6 AND due_at + 0 BETWEEN starts[7] AND soon),
       (SELECT since FROM tailwater.sweep WHERE one AND after IS NOT NULL),
       (SELECT rules FROM tailwater.sweep WHERE one),
       (SELECT min(due_at) FROM tailwater.garbage WHERE due_at >= $1),
       (SELECT min(due_at) FROM tailwater.orphan_searches),
       (SELECT min(expires_at) FROM tailwater.ephemeral WHERE expires_at >= $1),
       least((SELECT min(save_by) + $2 FROM tailwater.receipts WHERE save_by >= $1 - $2),
             (SELECT min(expires_at) FROM tailwater.keys WHERE expires_at >= $1)),
       -- Changes with the last receipt, and once more when no batch can still be on its way whose receipt is earlier.
       (SELECT coalesce(max(save_by) + (max(save_by) < tailwater.micros(now()))::int, 0)
        FROM tailwater.receipts WHERE save_by >= $1 - $2),
       -- The crash of one back end leaves the boot as it is, but resets the statistics.
       boot # coalesce(tailwater.micros(pg_stat_get_bgwriter_stat_reset_time()), 0),
       current_setting('transaction_read_only')::boolean
FROM tailwater.run, (SELECT $3::bigint[] AS starts, tailwater.micros(now()) + 2000000 AS soon) AS searched
