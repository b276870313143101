-- For the paths from $1 to $2: how many of their streams that were created by time $3 have
-- garbage, and how many objects hold their freed data. Garbage that is further away than a lease, $4, waits for a fork.
SELECT (SELECT count(DISTINCT stream_id + 0) FROM tailwater.garbage
        WHERE due_at <= (SELECT tailwater.micros(clock_timestamp())) + $4 AND path >= $1 AND path < $2 AND created_at <= $3),
       (SELECT count(DISTINCT object_id + 0) FROM tailwater.remains WHERE path >= $1 AND path < $2)
