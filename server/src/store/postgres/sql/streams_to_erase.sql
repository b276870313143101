-- The first $4 streams with paths from $1 to $2 that were created by time $3, but for those kept only for their forks.
SELECT id, path FROM tailwater.streams
WHERE path >= $1 AND path < $2 AND created_at <= $3 AND (forks = 0 OR deadline IS DISTINCT FROM 0)
ORDER BY path LIMIT $4
