-- For each [stream, position] in $1, up to $3 rows from that position. A row that does not end within $2 bytes of it
-- comes without its data.
SELECT position, tick, messages, committed_at, bounds, iif(position + length(data) < (value ->> 1) + $2, data, NULL),
       s.id, s.version, chunks.stream_seq, producers, producers_from
FROM json_each($1) AS seen
CROSS JOIN streams s ON s.id = value ->> 0
LEFT JOIN chunks ON chunks.rowid IN (
    SELECT rowid FROM chunks WHERE stream_id = s.id AND position >= value ->> 1
    ORDER BY position LIMIT min($2, $3))
ORDER BY seen.key, position
