-- The function is in migrations/postgres/0002_production/save.sql.
SELECT * FROM tailwater.save(
    $1, $2, $3, $4, $5, -- the batch
    $6, $7, $8, -- each stream as it was loaded
    $9::text::json, -- new heads
    $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, -- rewritten heads
    $32, $33, $34, $35, $36, $37, $38, $39, $40, -- chunks
    $41, $42, $43, $44, $45, $46, $47, $48, $49, $50, -- ephemeral rows
    $51, $52, $53) -- background work
