-- Removes each [stream, position, lease] in $1 that still has that lease, and what else is kept about streams that have gone.
-- The tasks before 5 are those of streams.
DELETE FROM old_tokens
WHERE stream_id IN (SELECT value ->> 0 FROM json_each($1)) AND NOT EXISTS (SELECT 1 FROM streams WHERE id = stream_id);

DELETE FROM work
WHERE id IN (SELECT value ->> 0 FROM json_each($1)) AND task < 5 AND NOT EXISTS (SELECT 1 FROM streams WHERE id = work.id);

DELETE FROM garbage WHERE (stream_id, position, due_at) IN (SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1))
