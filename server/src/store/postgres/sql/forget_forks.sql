-- Removes the records of the forks in $2, whose sources are beside them in $1. The batch has taken each off its source's
-- count. A shard that was restored to before a fork never counted it, so that is put right.
WITH known AS (DELETE FROM tailwater.forks f USING unnest($1::bigint[], $2::bigint[]) AS gone (source_id, fork_id)
               WHERE f.source_id = ANY (ARRAY[gone.source_id]) AND f.fork_id = gone.fork_id RETURNING f.fork_id),
     unknown AS (SELECT source_id, count(*) FROM unnest($1::bigint[], $2::bigint[]) AS gone (source_id, fork_id)
                 WHERE fork_id NOT IN (SELECT fork_id FROM known) GROUP BY source_id)
UPDATE tailwater.streams s SET forks = forks + unknown.count FROM unknown WHERE s.id = ANY (ARRAY[unknown.source_id])
