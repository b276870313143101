-- For each text in $1: the subscriptions whose pattern it is, and a row without an id if a longer pattern goes on from it.
-- `0` is the character after `/`.
SELECT pattern, id FROM tailwater.subscriptions WHERE pattern = ANY ($1)
UNION ALL
SELECT start, NULL FROM unnest($1::text[]) AS start
WHERE (SELECT min(pattern) FROM tailwater.subscriptions WHERE pattern >= start || '/' AND pattern < start || '0') IS NOT NULL
