-- Goes on with a search that is due, for $1 streams, and queues the rows that should have been freed. It hops from each
-- stream that has rows to the next, and so reads no more than the first row of each.
WITH RECURSIVE search AS MATERIALIZED (
         SELECT due_at, after FROM tailwater.orphan_searches WHERE due_at <= tailwater.micros(now()) ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED),
     owners (id, number) AS (
         SELECT after, 0 FROM search
         UNION ALL
         SELECT least((SELECT min(stream_id) FROM tailwater.chunks WHERE stream_id > owners.id),
                      (SELECT min(stream_id) FROM tailwater.segments WHERE stream_id > owners.id),
                      (SELECT min(stream_id) FROM tailwater.producers WHERE stream_id > owners.id)), number + 1
         FROM owners WHERE id IS NOT NULL AND number < $1),
     went_on AS (
         UPDATE tailwater.orphan_searches SET after = (SELECT max(id) FROM owners)
         WHERE due_at = (SELECT due_at FROM search) AND NOT EXISTS (SELECT FROM owners WHERE id IS NULL)),
     finished AS (
         DELETE FROM tailwater.orphan_searches
         WHERE due_at = (SELECT due_at FROM search) AND EXISTS (SELECT FROM owners WHERE id IS NULL)),
     queued AS (
         INSERT INTO tailwater.garbage (stream_id, position, due_at)
         SELECT owners.id, coalesce(s.start, 9223372036854775807), tailwater.micros(now())
         FROM owners LEFT JOIN tailwater.streams s ON s.id = ANY (ARRAY[owners.id])
         WHERE number > 0 AND owners.id IS NOT NULL
           AND (s.id IS NULL OR s.start >= least(
                   (SELECT position + length(data) FROM tailwater.chunks WHERE stream_id = s.id ORDER BY position LIMIT 1),
                   (SELECT upto FROM tailwater.segments WHERE stream_id = s.id ORDER BY position LIMIT 1)))
         ON CONFLICT DO NOTHING RETURNING 1)
     SELECT (SELECT count(*) FROM queued) FROM search
