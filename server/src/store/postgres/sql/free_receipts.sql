-- Frees up to $1 receipts that have been kept for $3, and as many idempotency keys, if their time ran out since $2.
WITH receipts AS (DELETE FROM tailwater.receipts WHERE ctid = ANY (ARRAY(
         SELECT ctid FROM tailwater.receipts WHERE save_by BETWEEN $2::bigint - $3 AND tailwater.micros(now()) - $3
         ORDER BY save_by LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING 1),
     keys AS (DELETE FROM tailwater.keys WHERE ctid = ANY (ARRAY(
         SELECT ctid FROM tailwater.keys WHERE expires_at BETWEEN $2 AND tailwater.micros(now())
         ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING 1)
SELECT greatest((SELECT count(*) FROM receipts), (SELECT count(*) FROM keys))
