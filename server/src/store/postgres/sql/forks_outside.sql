-- The first $4 forks, at any depth and outside the paths from $1 to $2, that can read bytes which were appended to a
-- stream within them that was created by time $3. Each row also says how many such forks there are.
WITH RECURSIVE forks (id, path, deadline, own_from, start, upto) AS (
    SELECT id, path, deadline, coalesce(fork_position, 0), start, 9223372036854775807 FROM tailwater.streams
    WHERE path >= $1 AND path < $2 AND forks > 0 AND created_at <= $3
    UNION ALL
    SELECT fork.id, fork.path, fork.deadline, own_from, fork.start, least(upto, fork.fork_position)
    FROM forks, LATERAL (SELECT * FROM tailwater.streams WHERE source_id = forks.id OFFSET 0) AS fork)
SELECT id, path, count(*) OVER () FROM forks
WHERE NOT (path >= $1 AND path < $2) AND deadline IS DISTINCT FROM 0 AND greatest(start, own_from) < upto
GROUP BY path, id ORDER BY path LIMIT $4
