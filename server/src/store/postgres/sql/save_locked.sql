-- The function is in migrations/postgres/0002_production/save.sql.
SELECT tailwater.save_locked(
    $1, $2, $3, -- the time, and the streams that are removed or released
    $4, $5, $6, -- garbage
    $7, $8, $9, $10, $11, -- evicted producers
    $12, $13, $14, -- forgotten producers
    $15, $16, $17, -- old tokens
    $18, $19, $20, $21, $22, $23) -- idempotency keys
