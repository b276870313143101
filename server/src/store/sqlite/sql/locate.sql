-- For each [stream, position] in $1, in order, the segment that holds it, or else the last row that begins at or before it.
SELECT s.stream_id, s.position, s.upto, s.oldest_at, s.newest_at, s.checksum, s.object_id, s.frame_at, s.frame_len,
       s.bounds, c.position, c.tick, c.messages, c.committed_at, c.bounds
FROM json_each($1) AS place
LEFT JOIN segments s ON s.upto > value ->> 1 AND s.rowid = (
    SELECT rowid FROM segments WHERE stream_id = value ->> 0 AND position <= value ->> 1 ORDER BY position DESC LIMIT 1)
LEFT JOIN chunks c ON s.position IS NULL AND c.rowid = (
    SELECT rowid FROM chunks WHERE stream_id = value ->> 0 AND position <= value ->> 1 ORDER BY position DESC LIMIT 1)
ORDER BY place.key
