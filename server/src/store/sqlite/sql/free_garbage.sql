-- For each [stream, position, lease, start, end] in $1 whose entry still has that lease, frees up to $2 rows and $3
-- segments between start and end, and producers and keys too if the whole stream goes. The new lease is $4. Objects that
-- lose segments are noted under the stream's path, and queued for $5. Deleted rows leave nothing behind to be passed
-- over, so producers and keys need no cursor here.
-- Task 5 is that of objects.
CREATE TEMP TABLE IF NOT EXISTS claims (stream INTEGER, at INTEGER, start INTEGER, stop INTEGER, path TEXT, PRIMARY KEY (stream, at));
DELETE FROM claims;
INSERT INTO claims SELECT stream_id, position, value ->> 3, value ->> 4, garbage.path FROM json_each($1)
CROSS JOIN garbage ON stream_id = value ->> 0 AND position = value ->> 1 AND +due_at = value ->> 2;

DELETE FROM chunks WHERE rowid IN (SELECT c.rowid FROM claims CROSS JOIN chunks c ON c.rowid IN (
    SELECT rowid FROM chunks WHERE stream_id = stream AND position >= start AND position < stop AND position + length(data) <= stop
    ORDER BY position LIMIT $2));

INSERT INTO work (id, task, due_at)
SELECT s.object_id, 5, $5 FROM claims CROSS JOIN segments s ON s.rowid IN (
    SELECT rowid FROM segments WHERE stream_id = stream AND position >= start AND position < stop AND upto <= stop
    ORDER BY position LIMIT $3)
WHERE s.object_id IS NOT NULL ON CONFLICT DO UPDATE SET lease = 0;

INSERT OR IGNORE INTO remains (object_id, path)
SELECT s.object_id, path FROM claims CROSS JOIN segments s ON s.rowid IN (
    SELECT rowid FROM segments WHERE stream_id = stream AND position >= start AND position < stop AND upto <= stop
    ORDER BY position LIMIT $3)
WHERE s.object_id IS NOT NULL AND path IS NOT NULL;

DELETE FROM segments WHERE rowid IN (SELECT s.rowid FROM claims CROSS JOIN segments s ON s.rowid IN (
    SELECT rowid FROM segments WHERE stream_id = stream AND position >= start AND position < stop AND upto <= stop
    ORDER BY position LIMIT $3));

DELETE FROM producers WHERE (stream_id, id) IN (SELECT p.stream_id, p.id FROM claims CROSS JOIN producers p
    ON at = 9223372036854775807 AND p.stream_id = stream AND p.id IN (SELECT id FROM producers WHERE stream_id = stream LIMIT $2));

DELETE FROM keys WHERE (stream_id, name) IN (SELECT k.stream_id, k.name FROM claims CROSS JOIN keys k
    ON at = 9223372036854775807 AND k.stream_id = stream AND k.name IN (SELECT name FROM keys WHERE stream_id = stream LIMIT $2));

UPDATE garbage SET due_at = $4, freed_to = (
    SELECT CASE WHEN at = 9223372036854775807 AND (EXISTS (SELECT 1 FROM producers WHERE stream_id = stream)
                                                   OR EXISTS (SELECT 1 FROM keys WHERE stream_id = stream)) THEN start
           ELSE min(coalesce((SELECT position FROM chunks WHERE stream_id = stream AND position >= start AND position < stop
                                                            AND position + length(data) <= stop ORDER BY position LIMIT 1), stop),
                    coalesce((SELECT position FROM segments WHERE stream_id = stream AND position >= start AND position < stop
                                                              AND upto <= stop ORDER BY position LIMIT 1), stop)) END
    FROM claims WHERE stream = garbage.stream_id AND at = garbage.position)
WHERE (stream_id, position) IN (SELECT stream, at FROM claims)
RETURNING stream_id, position, freed_to, due_at
