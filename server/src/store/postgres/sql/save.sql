-- The function is in migrations/postgres/0002_production/save.sql.
SELECT * FROM tailwater.save(
    $1, $2, $3, $4, $5, $6, -- the batch
    $7, $8, $9, -- each stream as it was loaded
    $10::text::json, -- new heads
    $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, -- rewritten heads
    $31, $32, $33, $34, $35, $36, $37, $38, $39, -- chunks
    $40, $41, $42, $43, $44, $45, $46, $47, $48, $49, -- ephemeral rows
    $50, $51, $52) -- background work
