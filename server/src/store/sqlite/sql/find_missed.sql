-- The streams that are no longer as the writer saw them. $1 has [id, version, tail] for each that it saw, and $2 has
-- [id, path] for each that is new. Any append since has left a row past that tail.
SELECT value ->> 0 FROM jsonb_each($1)
WHERE NOT EXISTS (SELECT 1 FROM streams WHERE id = value ->> 0 AND version = value ->> 1)
   OR EXISTS (SELECT 1 FROM chunks WHERE stream_id = value ->> 0 AND position >= value ->> 2)
UNION ALL
SELECT value ->> 0 FROM jsonb_each($2) WHERE EXISTS (SELECT 1 FROM streams WHERE path = value ->> 1 OR id = value ->> 0)
