-- For each of the first $1 shards, in order, the server that Citus has put it on, and whether that is the coordinator.
SELECT nodeid::bigint, nodename, nodeport::bigint, groupid = 0
FROM generate_series(0, $1::bigint - 1) AS shard,
     LATERAL (SELECT groupid FROM pg_dist_shard JOIN pg_dist_placement USING (shardid)
              WHERE logicalrelid = to_regclass('tailwater_' || shard || '.streams') LIMIT 1) AS placed
     JOIN pg_dist_node USING (groupid)
WHERE noderole = 'primary' ORDER BY shard
