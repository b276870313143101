-- The idempotency keys that $1 and $2 name.
SELECT k.stream_id, k.name, k.request, k.tail, k.closed, k.expires_at
FROM unnest($1::bigint[], $2::bytea[]) AS wanted (stream_id, name),
     LATERAL (SELECT * FROM tailwater.keys WHERE stream_id = wanted.stream_id AND name = wanted.name LIMIT 1) AS k
