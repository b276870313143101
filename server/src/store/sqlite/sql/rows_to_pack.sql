-- For each [stream, start, end] in $1, up to $2 rows that begin between the two positions.
SELECT stream_id, position, tick, messages, committed_at, bounds, data
FROM json_each($1) AS run CROSS JOIN chunks ON chunks.rowid IN (
    SELECT rowid FROM chunks WHERE stream_id = value ->> 0 AND position >= value ->> 1 AND position < value ->> 2
    ORDER BY position LIMIT $2)
ORDER BY run.key, position
