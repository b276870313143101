-- What nodes read with. None of it is for applications, and all of it runs with the caller's rights.

-- A time in microseconds. A float is quicker than the numeric of `extract`, and exact until 2106.
CREATE FUNCTION tailwater.micros(t timestamptz) RETURNS bigint LANGUAGE sql STABLE AS
$$ SELECT (pg_catalog.date_part('epoch', t) * 1000000)::bigint $$;

-- Names this run of the database. It changes with a restart or a failover, and also with a restore into a running
-- server, which gives the table another file or else inserts the marker again.
CREATE FUNCTION tailwater.boot() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT hashtextextended(pg_relation_filepath('tailwater.streams'), tailwater.micros(pg_postmaster_start_time()))
                   # coalesce(sum(xmin::text::bigint - inserted_by)::bigint, -1)
            FROM tailwater.restore_marker);
END $$;

-- Each stream with the last row that was appended since its own row was written, if there is one. That row gives
-- the present tail, and its time renews a TTL and puts off an idle close.
CREATE VIEW tailwater.heads WITH (security_invoker) AS
SELECT s.id, s.version, s.tail, s.tail_tick, s.tail_messages, s.start, s.start_tick, s.start_messages, s.oldest_at,
       s.ephemeral_bytes, s.forks, s.boot, s.deadline, s.closed, s.closed_by, s.history, s.has_producer_rows,
       coalesce(last.stream_seq, s.stream_seq) AS stream_seq,
       CASE WHEN last.position IS NULL THEN s.producer
            WHEN last.producers_from IS NULL THEN last.producers
            ELSE (SELECT string_agg(producers, '')
                  FROM (SELECT producers FROM tailwater.chunks WHERE stream_id = s.id AND position >= last.producers_from
                        ORDER BY position) AS since_last_copy)
       END AS producer,
       s.is_queued, s.close_reason, s.appended_at,
       s.path, s.content_type, s.ephemeral, s.created_at, s.ttl_seconds, s.expires_at, s.lifetime_implied,
       s.source_id, s.source_path, s.fork_position, s.fork_anchor, s.fork_sub_offset, s.lineage, s.idle_close,
       last.position AS last_position, last.messages AS last_messages, last.committed_at AS last_committed_at,
       last.bounds AS last_bounds, last.producers_from,
       -- Neither this view nor the guard in `tailwater.save` needs the rows before this.
       coalesce(last.producers_from, last.position, s.tail) AS packable_to
FROM tailwater.streams s
LEFT JOIN LATERAL (SELECT * FROM tailwater.chunks WHERE stream_id = s.id AND position >= s.tail
                   ORDER BY position DESC LIMIT 1) AS last ON true;

-- Locks heads until the end of the transaction, and returns them. It takes two statements, because a statement does
-- not see the rows that were committed while it waited for a lock.
CREATE FUNCTION tailwater.lock_heads(paths text[], skip_busy boolean) RETURNS SETOF tailwater.heads
LANGUAGE plpgsql AS $$
DECLARE
    locked bigint[];
BEGIN
    IF skip_busy THEN
        locked := ARRAY(SELECT id FROM tailwater.streams WHERE path = ANY (paths) FOR NO KEY UPDATE SKIP LOCKED);
    ELSE
        locked := ARRAY(SELECT id FROM tailwater.streams WHERE path = ANY (paths) ORDER BY id FOR NO KEY UPDATE);
    END IF;
    RETURN QUERY SELECT * FROM tailwater.heads WHERE id = ANY (locked);
END $$;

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
    boot := tailwater.boot() # coalesce(tailwater.micros(pg_stat_get_bgwriter_stat_reset_time()), 0);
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

GRANT SELECT ON tailwater.heads TO PUBLIC;
GRANT EXECUTE ON FUNCTION tailwater.micros, tailwater.boot, tailwater.lock_heads, tailwater.outbox_front TO PUBLIC;
