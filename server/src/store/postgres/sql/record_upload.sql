-- Records object $1 of $2 bytes as made at time $3 in boot $4, and queues it (task 5) for $5 later.
WITH recorded AS (INSERT INTO tailwater.objects (id, bytes, created_at, boot) VALUES ($1, $2, $3, $4))
INSERT INTO tailwater.work (id, task, due_at) VALUES ($1, 5, $3 + $5)
