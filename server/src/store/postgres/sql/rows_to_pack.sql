-- For each stream in $1, up to $4 rows that begin between the positions beside it in $2 and $3.
SELECT stream_id, position, tick, messages, committed_at, bounds, data
FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS run (id, start, upto),
     LATERAL (SELECT * FROM tailwater.chunks WHERE stream_id = run.id AND position >= run.start AND position < run.upto
              ORDER BY position LIMIT $4) AS found
