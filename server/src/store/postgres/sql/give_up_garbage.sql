-- Moves each entry ($1, $2) that still has the lease in $3 back by $4.
UPDATE tailwater.garbage g SET due_at = claim.lease - $4
FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS claim (id, position, lease)
WHERE g.stream_id = ANY (ARRAY[claim.id]) AND g.position = claim.position AND g.due_at + 0 = claim.lease
