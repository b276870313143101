-- The segments ($1, $2) that are in the database and have the checksums in $3.
SELECT stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len, bounds, data
FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS wanted (id, at, sum),
     LATERAL (SELECT * FROM tailwater.segments
              WHERE stream_id = wanted.id AND position = wanted.at AND checksum = wanted.sum AND object_id IS NULL LIMIT 1) AS found
