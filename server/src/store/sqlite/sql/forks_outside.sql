-- The first $4 forks, at any depth and outside the paths from $1 to $2, of the streams within them that were created by
-- time $3. Each row also says how many there are. Left out are those that are kept only for forks of their own.
WITH RECURSIVE family (id, path, forks, deadline) AS (
    SELECT id, path, forks, deadline FROM streams WHERE path >= $1 AND path < $2 AND forks > 0 AND created_at <= $3
    UNION
    SELECT fork.id, fork.path, fork.forks, fork.deadline FROM family CROSS JOIN streams fork ON fork.source_id = family.id)
SELECT id, path, count(*) OVER () FROM family
WHERE NOT (path >= $1 AND path < $2) AND (forks = 0 OR deadline IS NOT 0) ORDER BY path LIMIT $4
