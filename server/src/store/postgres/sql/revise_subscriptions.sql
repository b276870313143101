-- Saves the subscriptions in $2 and their links in $3, and returns those that it saved. One whose version has moved,
-- or whose row another statement holds, is skipped: nothing waits or deadlocks.
-- The receipt of writer $1 gives the commit something to flush even if nothing changed.
WITH new AS MATERIALIZED (
         SELECT * FROM json_to_recordset($2::json) AS new (id bigint, version bigint, was bigint, due_at bigint,
                                                           state text, name text, pattern text, spec text)),
     held AS MATERIALIZED (
         SELECT new.* FROM new, LATERAL (SELECT FROM tailwater.subscriptions WHERE id = new.id AND version = new.was
                                         FOR NO KEY UPDATE SKIP LOCKED) AS unchanged),
     updated AS (
         UPDATE tailwater.subscriptions s SET version = held.version, due_at = held.due_at, state = held.state
         FROM held WHERE s.id = ANY (ARRAY[held.id]) RETURNING s.id),
     created AS (
         INSERT INTO tailwater.subscriptions (id, version, due_at, state, name, pattern, spec)
         SELECT id, version, due_at, state, name, pattern, spec FROM new WHERE was IS NULL
         ON CONFLICT DO NOTHING RETURNING id),
     saved AS MATERIALIZED (SELECT id FROM updated UNION ALL SELECT id FROM created),
     links AS MATERIALIZED (
         SELECT * FROM json_populate_recordset(NULL::tailwater.links, $3::json)
         WHERE subscription_id = ANY (ARRAY(SELECT id FROM saved))),
     unlinked AS (
         DELETE FROM tailwater.links l USING links gone
         WHERE gone.explicit IS NULL AND l.subscription_id = ANY (ARRAY[gone.subscription_id]) AND l.path = ANY (ARRAY[gone.path])),
     linked AS (
         INSERT INTO tailwater.links SELECT * FROM links WHERE explicit IS NOT NULL
         ON CONFLICT (subscription_id, path) DO UPDATE
         SET pending_since = excluded.pending_since, stream_id = excluded.stream_id,
             explicit = excluded.explicit, acked = excluded.acked),
     receipt AS (INSERT INTO tailwater.receipts
                 SELECT tailwater.micros(clock_timestamp()), pg_backend_pid() WHERE tailwater.begin_write($1, true))
SELECT id FROM saved
