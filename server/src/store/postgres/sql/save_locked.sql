-- What only a batch that holds its locks may change, beside heads and data. $1 is its time.
WITH removed AS (DELETE FROM tailwater.streams WHERE id = ANY ($2)),
     -- Ranges of streams whose rows are to be freed.
     queued AS (INSERT INTO tailwater.garbage (stream_id, freed_to, position, due_at, path, created_at)
                SELECT ranges.*, $1, s.path, s.created_at
                FROM unnest($3::bigint[], $4::bigint[], $5::bigint[]) AS ranges (stream_id)
                LEFT JOIN tailwater.streams s ON s.id = ANY (ARRAY[ranges.stream_id]) ON CONFLICT DO NOTHING),
     -- Always to another time, which ends any claim that was made while forks still needed the rows.
     released AS (UPDATE tailwater.garbage SET due_at = least(due_at - 1, $1), freed_to = 0 WHERE stream_id = ANY ($6)),
     evicted AS (INSERT INTO tailwater.producers (stream_id, id, epoch, seq, used_at)
                 SELECT * FROM unnest($7::bigint[], $8::bytea[], $9::bigint[], $10::bigint[], $11::bigint[])
                 ON CONFLICT (stream_id, id)
                 DO UPDATE SET epoch = excluded.epoch, seq = excluded.seq, used_at = excluded.used_at),
     forgotten AS (DELETE FROM tailwater.producers p
                   USING unnest($12::bigint[], $13::bytea[], $14::bigint[]) AS idle (stream_id, id, cutoff)
                   WHERE p.stream_id = ANY (ARRAY[idle.stream_id]) AND p.id = idle.id AND p.used_at < idle.cutoff),
     -- One that has expired may not have been freed yet.
     keyed AS (INSERT INTO tailwater.keys (stream_id, name, request, tail, closed, expires_at)
               SELECT * FROM unnest($18::bigint[], $19::bytea[], $20::bytea[], $21::text[], $22::boolean[], $23::bigint[])
               ON CONFLICT (stream_id, name) DO UPDATE
               SET request = excluded.request, tail = excluded.tail, closed = excluded.closed, expires_at = excluded.expires_at)
INSERT INTO tailwater.old_tokens SELECT * FROM unnest($15::bigint[], $16::bigint[], $17::bigint[]) ON CONFLICT DO NOTHING
