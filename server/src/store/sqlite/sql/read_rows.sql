-- The bytes that the rows of stream $1 have from position $2 to $3, joined.
SELECT CAST(group_concat(substr(data, max($2 - position, 0) + 1, $3 - max($2, position)), '') AS BLOB)
FROM (SELECT position, data FROM chunks
      WHERE stream_id = $1 AND position < $3 AND position >= coalesce(
          (SELECT max(position) FROM chunks WHERE stream_id = $1 AND position <= $2), $2)
      ORDER BY position)
