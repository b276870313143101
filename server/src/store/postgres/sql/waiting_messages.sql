-- The first messages in the outbox for paths other than those in $4: up to $5, and none after the one that reaches $6
-- bytes. The first three parameters are for `outbox_front`. There is always a row, which says where the front is.
-- It passes over the shards in $7, of $8.
SELECT front.*,
       (SELECT tailwater.micros(now()) - tailwater.micros(published_at) FROM tailwater.outbox WHERE id = front.first),
       id, path, content_type, data
FROM tailwater.outbox_front($1, $2::text::pg_snapshot, $3) AS front
LEFT JOIN LATERAL (
    SELECT *, sum(octet_length(data)) OVER (ORDER BY id) - octet_length(data) AS bytes_before
    FROM tailwater.outbox WHERE id >= front.first AND path <> ALL ($4)
                            AND ($7::bigint[] IS NULL OR tailwater.shard_of(path, $8) <> ALL ($7))
    ORDER BY id LIMIT $5) AS first
    ON bytes_before < $6
ORDER BY id
