-- Points each segment ($2, $3) at the $7 bytes from $6 of object $1, if it still has the checksum in $4 and the object in
-- $5. Locking the object's row keeps it from being marked dead at the same time.
-- A frame whose segment has gone may hold erased data, so its object is marked and queued (task 5) to be rewritten.
WITH object AS (SELECT id FROM tailwater.objects WHERE id = $1 AND NOT is_used AND dead_at IS NULL FOR UPDATE),
     pointed AS (
         UPDATE tailwater.segments s SET object_id = $1, frame_at = new.frame_at, frame_len = new.frame_len, bounds = NULL, data = NULL
         FROM unnest($2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bigint[])
              AS new (stream_id, position, checksum, was, frame_at, frame_len)
         WHERE EXISTS (SELECT FROM object) AND s.stream_id = ANY (ARRAY[new.stream_id]) AND s.position = new.position
           AND s.checksum = new.checksum AND s.object_id IS NOT DISTINCT FROM new.was
         RETURNING 1),
     used AS (UPDATE tailwater.objects SET is_used = true, must_rewrite = (SELECT count(*) FROM pointed) < coalesce(cardinality($2), 0)
              WHERE id = (SELECT id FROM object) RETURNING id, must_rewrite)
SELECT id, 5::bigint, tailwater.micros(now()) FROM used WHERE must_rewrite
