-- As load.sql, but locks the heads, and skips those that are busy if $2. `run` is read when the first row needs it, and so
-- after any wait.
WITH run AS MATERIALIZED (SELECT * FROM tailwater.pinned_run())
SELECT heads.*, (SELECT now FROM run), (SELECT boot FROM run), (SELECT has_standby FROM run), (SELECT started_at FROM run)
FROM (SELECT) AS one LEFT JOIN tailwater.lock_heads($1, $2) AS heads ON true
