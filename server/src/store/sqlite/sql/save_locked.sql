-- What only a batch that holds its locks may change, beside heads and data. $1 is its time, and the rest are JSON arrays.

-- Always to another time, which ends any claim that was made while forks still needed the rows.
UPDATE garbage SET due_at = min(due_at - 1, $1), freed_to = 0 WHERE stream_id IN (SELECT value FROM json_each($3));

INSERT OR IGNORE INTO garbage (stream_id, freed_to, position, due_at, path, created_at)
SELECT value ->> 0, value ->> 1, value ->> 2, $1, s.path, s.created_at
FROM json_each($4) LEFT JOIN streams s ON s.id = value ->> 0;

DELETE FROM streams WHERE id IN (SELECT value FROM json_each($2));

DELETE FROM producers WHERE (stream_id, id) IN (
    SELECT p.stream_id, p.id FROM json_each($5) CROSS JOIN producers p
    ON p.stream_id = value ->> 0 AND p.id = unhex(value ->> 1) AND p.used_at < value ->> 2);

INSERT OR REPLACE INTO producers (stream_id, id, epoch, seq, used_at)
SELECT value ->> 0, unhex(value ->> 1), value ->> 2, value ->> 3, value ->> 4 FROM json_each($6);

INSERT OR REPLACE INTO keys (stream_id, name, request, tail, closed, expires_at)
SELECT value ->> 0, unhex(value ->> 1), unhex(value ->> 2), value ->> 3, value ->> 4, value ->> 5 FROM json_each($8);

INSERT OR IGNORE INTO old_tokens (stream_id, token, upto) SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($7)
