-- For each [stream, time] in $1, up to $2 segments that are in the database and no newer than that. $3 in all.
SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len
FROM json_each($1) AS due CROSS JOIN segments ON segments.rowid IN (
    SELECT rowid FROM segments INDEXED BY segments_unarchived
    WHERE stream_id = value ->> 0 AND object_id IS NULL AND newest_at <= value ->> 1 ORDER BY position LIMIT $2)
ORDER BY due.key, position LIMIT $3
