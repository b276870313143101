-- Up to $4 whole segments of stream $1, from the one that holds position $2 until position $3.
WITH packed AS (SELECT position FROM (SELECT position, upto FROM segments WHERE stream_id = $1 AND position <= $2
                                      ORDER BY position DESC LIMIT 1) WHERE upto > $2)
SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len, data
FROM segments WHERE stream_id = $1 AND position >= (SELECT position FROM packed) AND position < $3
ORDER BY position LIMIT $4
