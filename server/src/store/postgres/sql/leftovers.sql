-- For the paths from $1 to $2: whether they are being erased, how many of their streams have garbage, and how many objects
-- hold their freed data. Garbage that is more than $3 away has been put off, because a fork reads it.
SELECT EXISTS (SELECT FROM tailwater.erasures WHERE prefix = $1),
       (SELECT count(DISTINCT stream_id + 0) FROM tailwater.garbage
        WHERE due_at <= tailwater.micros(now()) + $3 AND path >= $1 AND path < $2),
       (SELECT count(DISTINCT object_id + 0) FROM tailwater.remains WHERE path >= $1 AND path < $2)
