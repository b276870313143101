-- The links that $1 and $2 name, and for each subscription in $3 the $4 that have been pending longest.
SELECT subscription_id, path, pending_since, stream_id, explicit, acked
FROM unnest($1::bigint[], $2::text[]) AS named (id, at)
JOIN tailwater.links ON subscription_id = ANY (ARRAY[named.id]) AND path = ANY (ARRAY[named.at])
UNION ALL
SELECT subscription_id, path, pending_since, stream_id, explicit, acked
FROM unnest($3::bigint[]) AS listed (id),
     LATERAL (SELECT * FROM tailwater.links WHERE subscription_id = listed.id ORDER BY pending_since LIMIT $4) AS l
