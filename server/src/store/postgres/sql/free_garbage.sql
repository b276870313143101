-- For each entry ($1, $2) that still has the lease in $3, frees up to $6 rows and $7 segments between the positions in $4
-- and $5, and producers and keys too if the whole stream goes. Renews the lease for $8. Returns the renewed entries,
-- and then the path and id of each object that lost segments.
--
-- The cursor moves only to the first thing that was picked, since packing or archiving may have replaced it meanwhile.
-- So an entry is done when a step finds nothing.
WITH picked AS MATERIALIZED (
         SELECT g.ctid AS entry, claim.lease, chunks.ctids AS chunks, segments.ctids AS segments, producers.ctids AS producers,
                keys.ctids AS keys, claim.id, g.path,
                CASE WHEN producers.last IS NULL AND keys.last IS NULL THEN least(chunks.first, segments.first, claim.upto)
                     ELSE claim.start END AS freed_to,
                coalesce(producers.last, g.freed_producer) AS freed_producer, coalesce(keys.last, g.freed_key) AS freed_key
         FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[]) AS claim (id, position, lease, start, upto),
         LATERAL (SELECT ctid, freed_producer, freed_key, path, position = 9223372036854775807 AS is_whole FROM tailwater.garbage
                  WHERE stream_id = claim.id AND position = claim.position AND due_at + 0 = claim.lease
                    AND (position < 9223372036854775807 OR (SELECT id FROM tailwater.streams WHERE id = claim.id) IS NULL)
                  OFFSET 0) AS g,
         LATERAL (SELECT array_agg(ctid) AS ctids, min(position) AS first FROM (
                      SELECT ctid, position FROM tailwater.chunks
                      WHERE stream_id = claim.id AND position >= claim.start AND position < claim.upto
                        AND position + length(data) <= claim.upto
                      ORDER BY position LIMIT $6) AS found) AS chunks,
         LATERAL (SELECT array_agg(ctid) AS ctids, min(position) AS first FROM (
                      SELECT ctid, position FROM tailwater.segments
                      WHERE stream_id = claim.id AND position >= claim.start AND position < claim.upto AND upto <= claim.upto
                      ORDER BY position LIMIT $7) AS found) AS segments,
         LATERAL (SELECT array_agg(ctid) AS ctids, (array_agg(id))[count(*)::int] AS last FROM (
                      SELECT ctid, id FROM tailwater.producers
                      WHERE g.is_whole AND stream_id = claim.id AND id >= g.freed_producer
                      ORDER BY id LIMIT $6) AS found) AS producers,
         LATERAL (SELECT array_agg(ctid) AS ctids, (array_agg(name))[count(*)::int] AS last FROM (
                      SELECT ctid, name FROM tailwater.keys
                      WHERE g.is_whole AND stream_id = claim.id AND name >= g.freed_key
                      ORDER BY name LIMIT $6) AS found) AS keys),
     freed_chunks AS (DELETE FROM tailwater.chunks WHERE ctid = ANY (ARRAY(SELECT unnest(chunks) FROM picked))),
     freed_producers AS (DELETE FROM tailwater.producers WHERE ctid = ANY (ARRAY(SELECT unnest(producers) FROM picked))),
     freed_keys AS (DELETE FROM tailwater.keys WHERE ctid = ANY (ARRAY(SELECT unnest(keys) FROM picked))),
     freed_segments AS (DELETE FROM tailwater.segments WHERE ctid = ANY (ARRAY(SELECT unnest(segments) FROM picked))
                        RETURNING stream_id, object_id),
     renewed AS (UPDATE tailwater.garbage g
                 SET freed_to = picked.freed_to, freed_producer = picked.freed_producer, freed_key = picked.freed_key,
                     due_at = $8 + tailwater.micros(now())
                 FROM picked WHERE g.ctid = picked.entry AND g.due_at + 0 = picked.lease
                 RETURNING g.stream_id, g.position, g.freed_to, g.due_at)
SELECT stream_id, position, freed_to, due_at, NULL, NULL::bigint FROM renewed
UNION ALL
SELECT DISTINCT NULL::bigint, NULL::bigint, NULL::bigint, NULL::bigint, path, object_id
FROM freed_segments JOIN picked ON id = stream_id WHERE object_id IS NOT NULL
