-- The first $2 ranges of stream $1 that its forks, at any depth, can read.
WITH RECURSIVE forks (id, start, upto) AS (
    SELECT id, start, fork_position FROM tailwater.streams WHERE source_id = $1
    UNION ALL
    SELECT s.id, s.start, least(f.upto, s.fork_position)
    FROM forks f, LATERAL (SELECT * FROM tailwater.streams WHERE source_id = f.id OFFSET 0) AS s)
SELECT start, max(upto) FROM forks WHERE start < upto GROUP BY start ORDER BY start LIMIT $2
