-- What the home schema adds to due.sql, from time $1 on. The rest is for `outbox_front`.
SELECT CASE WHEN front.first IS NOT NULL THEN tailwater.micros(now()) END,
       (SELECT min(due_at) FROM tailwater.subscriptions WHERE due_at >= $1),
       coalesce((SELECT min(id) FROM tailwater.subscriptions), (SELECT min(subscription_id) FROM tailwater.links)) IS NOT NULL,
       front.*
FROM tailwater.outbox_front($2, $3, $4) AS front
