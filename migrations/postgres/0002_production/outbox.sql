-- Finds the first message in the outbox. The arguments are what an earlier call returned: a message before
-- `last_first` can only have come from a transaction that had not ended by then. So the search does not begin among
-- deleted messages, which pile up while any session holds a snapshot.
CREATE FUNCTION tailwater.outbox_front(
    last_boot bigint, last_snapshot pg_snapshot, last_first bigint,
    OUT boot bigint, OUT snapshot text, OUT first bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    lowest bigint := 0;
BEGIN
    -- The crash of one back end restarts the others under the same start time. It can hand out transaction ids again,
    -- and it resets the statistics.
    boot := (SELECT run.boot FROM tailwater.run) # coalesce(tailwater.micros(pg_stat_get_bgwriter_stat_reset_time()), 0);
    snapshot := pg_current_snapshot();
    IF boot = last_boot THEN
        -- + 0: by the index on xid, not by the one on id.
        lowest := least(last_first,
                        (SELECT min(id + 0) FROM tailwater.outbox WHERE xid >= pg_snapshot_xmax(last_snapshot)),
                        (SELECT min(id + 0) FROM tailwater.outbox
                         WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(last_snapshot)))));
    END IF;
    first := (SELECT min(id) FROM tailwater.outbox WHERE id >= lowest);
END $$;

-- The shard of a path, as in server/src/model/sharding.rs.
CREATE FUNCTION tailwater.shard_of(path text, shards bigint) RETURNS bigint LANGUAGE sql STABLE AS
$$ SELECT ('x' || pg_catalog.encode(pg_catalog.sha256(pg_catalog.convert_to(path, 'UTF8')), 'hex'))::bit(32)::bigint % shards $$;

GRANT EXECUTE ON FUNCTION tailwater.outbox_front, tailwater.shard_of TO PUBLIC;
