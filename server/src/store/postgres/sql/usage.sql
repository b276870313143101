-- How many streams lie in the ranges of paths from $1 to $2, and how many bytes were appended to them that they or their
-- forks can still read. A deadline of 0 marks a stream that is kept only for its forks.
-- Forks are followed only if $3. The last column says whether there are any to follow.
WITH RECURSIVE own AS MATERIALIZED (
         SELECT s.id, s.forks, s.deadline, s.start, coalesce(s.fork_position, 0) AS own_from,
                CASE WHEN s.closed THEN s.tail
                     ELSE coalesce((SELECT position + length(data) FROM tailwater.chunks
                                    WHERE stream_id = s.id AND position >= s.tail ORDER BY position DESC LIMIT 1), s.tail)
                END AS tail
         FROM unnest($1::text[], $2::text[]) AS paths (start, upto),
              LATERAL (SELECT * FROM tailwater.streams WHERE path >= paths.start AND path < paths.upto OFFSET 0) AS s),
     -- What each stream no longer reads itself, and the part of that which each of its forks, at any depth, does.
     held (holder, own_from, reader, start, upto) AS (
         SELECT id, own_from, id, start, start FROM own WHERE $3 AND forks > 0 AND start > own_from
         UNION ALL
         SELECT holder, own_from, fork.id, greatest(fork.start, own_from), least(upto, fork.fork_position)
         FROM held, LATERAL (SELECT * FROM tailwater.streams WHERE source_id = held.reader OFFSET 0) AS fork),
     counted_once AS (
         SELECT upto - greatest(start, max(upto) OVER (PARTITION BY holder ORDER BY start
                                                       ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) AS bytes
         FROM held WHERE start < upto)
SELECT count(*) FILTER (WHERE deadline IS DISTINCT FROM 0),
       (coalesce(sum(tail - greatest(start, own_from)), 0)
        + (SELECT coalesce(sum(bytes), 0) FROM counted_once WHERE bytes > 0))::bigint,
       count(*) FILTER (WHERE forks > 0 AND start > own_from) > 0
FROM own
