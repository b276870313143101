-- For each stream in $1, up to $3 segments that are in the database and no newer than the time beside it in $2. $4 in all.
SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len
FROM unnest($1::bigint[], $2::bigint[]) AS due (id, cutoff),
     LATERAL (SELECT * FROM tailwater.segments WHERE stream_id = due.id AND object_id IS NULL AND newest_at <= due.cutoff
              ORDER BY position LIMIT $3) AS found
LIMIT $4
