-- The first $4 forks, at any depth and outside the paths from $1 to $2, that can read bytes which were appended to a
-- stream within them that was created by time $3. Each row also says how many such forks there are.
WITH RECURSIVE family (id, path, deadline, own_from, start, upto) AS (
    SELECT id, path, deadline, coalesce(fork_position, 0), start, 9223372036854775807 FROM streams
    WHERE path >= $1 AND path < $2 AND forks > 0 AND created_at <= $3
    UNION ALL
    SELECT fork.id, fork.path, fork.deadline, own_from, fork.start, min(upto, fork.fork_position)
    FROM family CROSS JOIN streams fork ON fork.source_id = family.id)
SELECT id, path, count(*) OVER () FROM family
WHERE NOT (path >= $1 AND path < $2) AND deadline IS NOT 0 AND max(start, own_from) < upto
GROUP BY path, id ORDER BY path LIMIT $4
