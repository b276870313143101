-- Leases for $2 up to $1 entries that have been due for $3, from time $4 on. Also returns whether each stream has forks.
WITH due AS MATERIALIZED (SELECT * FROM tailwater.garbage WHERE due_at BETWEEN $4 AND tailwater.micros(now()) - $3
                          ORDER BY due_at LIMIT $1 FOR UPDATE SKIP LOCKED)
UPDATE tailwater.garbage g SET due_at = $2 + tailwater.micros(now())
FROM due WHERE g.stream_id = ANY (ARRAY[due.stream_id]) AND g.position = due.position
RETURNING g.stream_id, g.position, g.freed_to, g.due_at,
          coalesce((SELECT forks > 0 FROM tailwater.streams WHERE id = g.stream_id), false)
