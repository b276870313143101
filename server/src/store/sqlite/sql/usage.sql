-- How many streams lie in the ranges of paths in $1, each [from, to], and how many bytes were appended to them that they
-- or their forks can still read.
WITH RECURSIVE own AS MATERIALIZED (
         SELECT s.id, s.forks, s.deadline, s.start, coalesce(s.fork_position, 0) AS own_from,
                coalesce((SELECT position + length(data) FROM chunks
                          WHERE stream_id = s.id AND position >= s.tail ORDER BY position DESC LIMIT 1), s.tail) AS tail
         FROM json_each($1) AS paths CROSS JOIN streams s ON s.path >= paths.value ->> 0 AND s.path < paths.value ->> 1),
     held (holder, own_from, reader, start, upto) AS (
         SELECT id, own_from, id, start, start FROM own WHERE forks > 0 AND start > own_from
         UNION ALL
         SELECT holder, own_from, fork.id, max(fork.start, own_from), min(upto, fork.fork_position)
         FROM held CROSS JOIN streams fork ON fork.source_id = held.reader),
     counted_once AS (
         SELECT upto - max(start, coalesce(max(upto) OVER (PARTITION BY holder ORDER BY start
                                                           ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0)) AS bytes
         FROM held WHERE start < upto)
SELECT count(*) FILTER (WHERE deadline IS NOT 0),
       coalesce(sum(tail - max(start, own_from)), 0) + (SELECT coalesce(sum(bytes), 0) FROM counted_once WHERE bytes > 0)
FROM own
