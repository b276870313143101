-- For each stream in $1, up to $4 rows from the position beside it in $2. A row that does not end within $3 bytes of
-- that position comes with its numbers alone.
SELECT position, tick, messages, committed_at, CASE WHEN fits THEN bounds END, CASE WHEN fits THEN data END, s.id, s.version,
       CASE WHEN fits THEN stream_seq END, CASE WHEN fits THEN producers END, producers_from, (SELECT tailwater.micros(now()))
FROM (SELECT unnest($1::bigint[]) AS id, unnest($2::bigint[]) AS tail) AS seen
CROSS JOIN LATERAL (SELECT id, version FROM tailwater.streams WHERE id = seen.id OFFSET 0) AS s
LEFT JOIN LATERAL (
    SELECT *, position + length(data) < seen.tail + $3 AS fits
    FROM tailwater.chunks WHERE stream_id = seen.id AND position >= seen.tail
    ORDER BY position LIMIT least($3, $4)) AS new ON true
