-- The links that $1 and $2 name, and for each subscription in $3 the $4 that have been pending longest.
-- A backlog in the stalled shards $5, of $6, must not hide the rest. So there are $4 more from the other shards.
SELECT subscription_id, path, pending_since, stream_id, explicit, acked
FROM unnest($1::bigint[], $2::text[]) AS named (id, at)
JOIN tailwater.links ON subscription_id = ANY (ARRAY[named.id]) AND path = ANY (ARRAY[named.at])
UNION ALL
SELECT subscription_id, path, pending_since, stream_id, explicit, acked
FROM unnest($3::bigint[]) AS listed (id),
     LATERAL (SELECT * FROM tailwater.links WHERE subscription_id = listed.id ORDER BY pending_since LIMIT $4) AS l
UNION ALL
SELECT subscription_id, path, pending_since, stream_id, explicit, acked
FROM unnest($3::bigint[]) AS listed (id),
     LATERAL (SELECT * FROM tailwater.links WHERE subscription_id = listed.id AND tailwater.shard_of(path, $6) <> ALL ($5)
              ORDER BY pending_since LIMIT $4) AS l
WHERE $5::bigint[] IS NOT NULL
