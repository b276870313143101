-- Records the erasure of the prefix $1, with its forks if $2, and queues it (task 6). A new one gets the id $3. $4 is the time.
INSERT INTO erasures (id, requested_at, with_forks, prefix, resume_at) VALUES ($3, $4, $2, $1, $1)
ON CONFLICT (prefix, with_forks) DO UPDATE SET requested_at = max($4, requested_at + 1), resume_at = $1;

INSERT OR IGNORE INTO work (id, task, due_at) SELECT id, 6, requested_at FROM erasures WHERE prefix = $1 AND with_forks = $2
