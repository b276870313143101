-- Frees each link [subscription, path] in $1 if its subscription or stream is gone. An explicit link outlives its stream,
-- and loses only its cursor.
DELETE FROM links AS l WHERE (subscription_id, path) IN (SELECT value ->> 0, value ->> 1 FROM json_each($1))
  AND (NOT EXISTS (SELECT 1 FROM subscriptions WHERE id = l.subscription_id)
       OR NOT explicit AND NOT EXISTS (SELECT 1 FROM streams WHERE id = l.stream_id AND deadline IS NOT 0));

UPDATE links AS l SET stream_id = NULL, acked = NULL, pending_since = 9223372036854775807
WHERE (subscription_id, path) IN (SELECT value ->> 0, value ->> 1 FROM json_each($1))
  AND NOT EXISTS (SELECT 1 FROM streams WHERE id = l.stream_id AND deadline IS NOT 0)
