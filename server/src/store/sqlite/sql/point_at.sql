-- For each [stream, position, checksum, object, start, length] in $2, points the segment at those bytes of object $1, if it
-- still has that checksum and that object. If one has not, the object is marked and queued for time $3 (task 5) to be
-- rewritten, since that frame may hold erased data.
UPDATE segments SET object_id = $1, frame_at = value ->> 4, frame_len = value ->> 5, bounds = NULL, data = NULL
FROM json_each($2)
WHERE stream_id = value ->> 0 AND position = value ->> 1 AND checksum = value ->> 2 AND +object_id IS value ->> 3
  AND EXISTS (SELECT 1 FROM objects WHERE id = $1 AND NOT is_used AND dead_at IS NULL);

UPDATE objects SET is_used = 1, must_rewrite = (SELECT count(*) FROM segments WHERE object_id = $1) < json_array_length($2)
WHERE id = $1 AND NOT is_used AND dead_at IS NULL;

INSERT OR IGNORE INTO work (id, task, due_at) SELECT id, 5, $3 FROM objects WHERE id = $1 AND must_rewrite
