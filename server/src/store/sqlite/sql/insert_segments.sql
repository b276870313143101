-- $1 has the bounds and the data of them all, and $2 has for each: [stream_id, position, upto, oldest_at, newest_at,
-- checksum, where its part of $1 begins, the length of its bounds, the length of its data].
INSERT INTO segments (stream_id, position, upto, oldest_at, newest_at, checksum, bounds, data)
SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3, value ->> 4, value ->> 5,
       substr($1, (value ->> 6) + 1, value ->> 7), substr($1, (value ->> 6) + 1 + (value ->> 7), value ->> 8)
FROM jsonb_each($2)
