-- Records the erasure of the paths from $1 to $2, with their forks if $3, and queues it (task 6). A new one gets the id $4.
-- $5 is the writer, $6 to $8 are for `outbox_front`, and $9 has the shards' times.
--
-- Waiting messages go first, and the time is read after that. So none of them can create a stream that is too new to go.
WITH dropped AS (DELETE FROM tailwater.outbox
                 WHERE id >= (SELECT first FROM tailwater.outbox_front($6, $7::text::pg_snapshot, $8)
                              WHERE tailwater.begin_write($5, true))
                   AND path >= $1 AND path < $2 RETURNING 1),
     recorded AS (INSERT INTO tailwater.erasures (id, requested_at, with_forks, prefix, resume_at, cutoffs)
                  SELECT $4, tailwater.micros(clock_timestamp()), $3, $1, $1, $9
                  FROM (SELECT count(*) FROM dropped) AS after_dropping WHERE tailwater.begin_write($5, true)
                  ON CONFLICT (prefix, with_forks) DO UPDATE
                  SET requested_at = greatest(excluded.requested_at, erasures.requested_at + 1),
                      resume_at = excluded.resume_at, cutoffs = excluded.cutoffs
                  RETURNING id, requested_at)
INSERT INTO tailwater.work (id, task, due_at) SELECT id, 6, requested_at FROM recorded ON CONFLICT DO NOTHING RETURNING id
