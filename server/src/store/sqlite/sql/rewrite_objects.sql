-- Queues for time $3 (task 5) the objects that hold freed data of the paths from $1 to $2, and marks them.
INSERT OR IGNORE INTO work (id, task, due_at) SELECT id, 5, $3 FROM objects
WHERE id IN (SELECT object_id FROM remains WHERE path >= $1 AND path < $2) AND NOT must_rewrite;

UPDATE objects SET must_rewrite = true
WHERE id IN (SELECT object_id FROM remains WHERE path >= $1 AND path < $2) AND NOT must_rewrite
