-- The room that a shard's rows, segments and objects take. It must run on the shard's worker.
WITH sizes AS (SELECT logicalrelid, pg_total_relation_size(to_regclass(logicalrelid || '_' || shardid)) AS bytes FROM pg_dist_shard
               WHERE logicalrelid IN ('tailwater.chunks'::regclass, 'tailwater.segments'::regclass))
SELECT (SELECT bytes FROM sizes WHERE logicalrelid = 'tailwater.chunks'::regclass),
       (SELECT bytes FROM sizes WHERE logicalrelid = 'tailwater.segments'::regclass),
       (SELECT coalesce(sum(bytes), 0)::bigint FROM tailwater.objects WHERE is_used)
