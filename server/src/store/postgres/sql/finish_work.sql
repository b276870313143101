-- Removes the entries ($1, $2, $3) that still have the lease $4. One that is locked is being scheduled again.
DELETE FROM tailwater.work WHERE ctid = ANY (ARRAY(
    SELECT found.ctid FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) AS done (id, task, due_at),
    LATERAL (SELECT ctid FROM tailwater.work WHERE id = done.id AND task = done.task AND due_at = done.due_at AND lease = $4
             FOR UPDATE SKIP LOCKED) AS found))
