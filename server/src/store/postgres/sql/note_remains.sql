-- Notes each object in $2 under the path beside it in $1.
INSERT INTO tailwater.remains (path, object_id)
SELECT * FROM unnest($1::text[], $2::bigint[]) AS freed (path, object_id) WHERE path IS NOT NULL
ORDER BY 2, 1 ON CONFLICT DO NOTHING
