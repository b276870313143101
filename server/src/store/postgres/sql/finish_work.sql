-- Removes the entries for the ids in $1 that still have the task $2 and the lease $3. One that is locked is being
-- scheduled again.
DELETE FROM tailwater.work WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM tailwater.work WHERE id = ANY ($1) AND task + 0 = $2 AND lease = $3 FOR UPDATE SKIP LOCKED))
