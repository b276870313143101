-- What nodes read with. None of it is for applications, and all of it runs with the caller's rights.
-- Each shard has its own copy of this file, of save.sql and of stored.sql.

-- A time in microseconds. A float is quicker than the numeric of `extract`, and exact until 2106.
CREATE FUNCTION tailwater.micros(t timestamptz) RETURNS bigint LANGUAGE sql STABLE AS
$$ SELECT (pg_catalog.date_part('epoch', t) * 1000000)::bigint $$;

-- One row about this run of the database. `boot` changes with a restart or a failover, and also with a restore into a
-- running server, which gives the table another file or else inserts the marker again. So does the move of a shard.
-- It is a view, because Citus evaluates that on the server which has the tables, and a function where it is called.
CREATE VIEW tailwater.run WITH (security_invoker) AS
SELECT tailwater.micros(clock_timestamp()) AS now,
       hashtextextended(pg_relation_filepath('tailwater.streams'), tailwater.micros(pg_postmaster_start_time()))
           # coalesce(sum(xmin::text::bigint - inserted_by)::bigint, -1) AS boot,
       current_setting('synchronous_standby_names') <> '' AS has_standby,
       tailwater.micros(pg_postmaster_start_time()) AS started_at
FROM tailwater.restore_marker;

-- Keeps these tables on their server until the transaction ends. Only a shard can move: see shards/functions.sql.
CREATE FUNCTION tailwater.pin_shard() RETURNS boolean LANGUAGE sql AS 'SELECT true';

-- The row of `run`, for a transaction that goes on to write.
CREATE FUNCTION tailwater.pinned_run() RETURNS SETOF tailwater.run LANGUAGE plpgsql AS $$
DECLARE
    pinned constant boolean := tailwater.pin_shard();
BEGIN
    RETURN QUERY SELECT * FROM tailwater.run;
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
    pinned constant boolean := tailwater.pin_shard();
    locked bigint[];
BEGIN
    IF skip_busy THEN
        locked := ARRAY(SELECT id FROM tailwater.streams WHERE path = ANY (paths) FOR NO KEY UPDATE SKIP LOCKED);
    ELSE
        locked := ARRAY(SELECT id FROM tailwater.streams WHERE path = ANY (paths) ORDER BY id FOR NO KEY UPDATE);
    END IF;
    RETURN QUERY SELECT * FROM tailwater.heads WHERE id = ANY (locked);
END $$;

GRANT SELECT ON tailwater.heads, tailwater.run TO PUBLIC;
GRANT EXECUTE ON FUNCTION tailwater.micros, tailwater.pin_shard, tailwater.pinned_run, tailwater.lock_heads TO PUBLIC;
