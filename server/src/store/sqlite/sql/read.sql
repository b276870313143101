-- The data of stream $1 from position $2 to $3. If a segment holds the start, up to $4 whole segments. Otherwise one row
-- with only `data` set, which joins the rows' bytes in that range.
WITH packed AS (SELECT position FROM (SELECT position, upto FROM segments WHERE stream_id = $1 AND position <= $2
                                      ORDER BY position DESC LIMIT 1) WHERE upto > $2)
SELECT * FROM (SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len, data
               FROM segments WHERE stream_id = $1 AND position >= (SELECT position FROM packed) AND position < $3
               ORDER BY position LIMIT $4)
UNION ALL
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
       (SELECT CAST(group_concat(substr(data, max($2 - position, 0) + 1, $3 - max($2, position)), '') AS BLOB)
        FROM (SELECT position, data FROM chunks
              WHERE stream_id = $1 AND position < $3 AND position >= coalesce(
                  (SELECT max(position) FROM chunks WHERE stream_id = $1 AND position <= $2), $2)
              ORDER BY position))
WHERE NOT EXISTS (SELECT 1 FROM packed)
