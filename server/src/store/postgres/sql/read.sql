-- The data of stream $1 from position $2 to $3. If a segment holds the start, up to $5 whole segments. Otherwise up to $4
-- rows, cut to the range, with only `position` and `data` set.
WITH packed AS (SELECT position FROM (SELECT position, upto FROM tailwater.segments WHERE stream_id = $1 AND position <= $2
                                      ORDER BY position DESC LIMIT 1) AS last WHERE upto > $2)
(SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len, data
 FROM tailwater.segments WHERE stream_id = $1 AND position >= (SELECT position FROM packed) AND position < $3
 ORDER BY position LIMIT $5)
UNION ALL
(SELECT NULL, position, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
        CASE WHEN position >= $2 AND position + length(data) <= $3 THEN data
             ELSE substring(data FROM least(greatest($2 - position, 0), length(data))::int + 1
                                 FOR ($3 - greatest($2, position))::int)
        END
 FROM tailwater.chunks
 WHERE NOT EXISTS (SELECT FROM packed) AND stream_id = $1 AND position < $3 AND position >= coalesce(
     (SELECT position FROM tailwater.chunks WHERE stream_id = $1 AND position <= $2 ORDER BY position DESC LIMIT 1), $2)
 ORDER BY position LIMIT $4)
