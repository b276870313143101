-- For each stream in $1, in order, the segment that holds the position beside it in $2, or else the last row that begins
-- at or before it. Not both, since the search for a row would pass over all those that packing has deleted.
SELECT s.stream_id, s.position, s.upto, s.oldest_at, s.newest_at, s.checksum, s.object_id, s.frame_at, s.frame_len,
       s.bounds, c.position, c.tick, c.messages, c.committed_at, c.bounds
FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS place (id, at, number)
LEFT JOIN LATERAL (SELECT * FROM tailwater.segments WHERE stream_id = place.id AND position <= place.at
                   ORDER BY position DESC LIMIT 1) AS s ON s.upto > place.at
LEFT JOIN LATERAL (SELECT * FROM tailwater.chunks WHERE s.position IS NULL AND stream_id = place.id AND position <= place.at
                   ORDER BY position DESC LIMIT 1) AS c ON true
ORDER BY place.number
