-- For each [stream, position, checksum, object, start, length] in $2, points the segment at those bytes of object $1, if it
-- still has that checksum and that object.
UPDATE segments SET object_id = $1, frame_at = value ->> 4, frame_len = value ->> 5, bounds = NULL, data = NULL
FROM json_each($2)
WHERE stream_id = value ->> 0 AND position = value ->> 1 AND checksum = value ->> 2 AND +object_id IS value ->> 3
  AND EXISTS (SELECT 1 FROM objects WHERE id = $1 AND NOT is_used AND dead_at IS NULL);

UPDATE objects SET is_used = 1 WHERE id = $1 AND dead_at IS NULL
