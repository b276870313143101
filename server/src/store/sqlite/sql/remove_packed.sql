-- For each [stream, start, end, position, checksum] in $1, removes the rows between start and end, unless the head needs
-- them, and the segment at that position if it still has the checksum. Returns the stream of each thing removed.
DELETE FROM chunks WHERE rowid IN (
    SELECT c.rowid FROM json_each($1) CROSS JOIN chunks c
    ON stream_id = value ->> 0 AND position >= value ->> 1 AND position < value ->> 2
    WHERE value ->> 2 <= (SELECT packable_to FROM heads WHERE id = value ->> 0))
RETURNING stream_id, 1;

DELETE FROM segments WHERE rowid IN (
    SELECT s.rowid FROM json_each($1) CROSS JOIN segments s ON stream_id = value ->> 0 AND position = value ->> 3
    WHERE checksum = value ->> 4 AND object_id IS NULL
      AND value ->> 2 <= (SELECT packable_to FROM heads WHERE id = value ->> 0))
RETURNING stream_id, 1
