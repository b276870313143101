-- Begins a write that may have to wait for a standby. Its settings last for the transaction.
CREATE FUNCTION tailwater.begin_write(writer bigint, must_flush boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    unused text := set_config('lock_timeout', '100ms', true);
BEGIN
    -- A flush is never weaker than `on`, and a stricter setting is left alone.
    IF NOT must_flush THEN
        unused := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        unused := set_config('synchronous_commit', 'on', true);
    END IF;
    -- While a standby is away, each writer so leaves at most one back end waiting for it.
    unused := pg_advisory_xact_lock(writer);
    RETURN true;
END $$;

-- Saves a batch that a node has decided. It knows nothing of the protocol: it checks that each stream is still as the
-- node saw it, and stores what it is given for those that are. Arrays with one prefix are the columns of one table,
-- and null if it gets nothing. They are unnested in the select list, which streams them; in FROM they would first be
-- copied, and spill to disk.
CREATE FUNCTION tailwater.save(
    writer bigint, batch bigint, decided_in_boot bigint, save_by bigint, must_flush boolean,

    -- Each existing stream of the batch, as the node saw it.
    seen_id bigint[], seen_version bigint[], seen_tail bigint[],

    new_heads json,

    head_id bigint[], head_version bigint[], head_tail bigint[], head_tail_tick bigint[], head_tail_messages bigint[],
    head_start bigint[], head_start_tick bigint[], head_start_messages bigint[], head_oldest_at bigint[],
    head_ephemeral_bytes bigint[], head_forks bigint[], head_boot bigint[], head_deadline bigint[],
    head_closed boolean[], head_closed_by bytea[], head_history bytea[], head_has_producer_rows boolean[],
    head_stream_seq bytea[], head_producer bytea[], head_is_queued boolean[], head_close_reason bytea[],
    head_appended_at bigint[],

    chunk_stream_id bigint[], chunk_position bigint[], chunk_tick bigint[], chunk_messages bigint[],
    chunk_bounds bytea[], chunk_data bytea[], chunk_stream_seq bytea[], chunk_producers bytea[],
    chunk_producers_from bigint[],

    ephemeral_stream_id bigint[], ephemeral_last_tick bigint[], ephemeral_position bigint[], ephemeral_tick bigint[],
    ephemeral_messages bigint[], ephemeral_safe_until bigint[], ephemeral_expires_at bigint[],
    ephemeral_kept_until_bytes bigint[], ephemeral_bounds bytea[], ephemeral_data bytea[],

    work_id bigint[], work_task bigint[], work_due_at bigint[],

    OUT now bigint,
    OUT missed bigint[]) -- the streams that were skipped; null if the whole batch was
LANGUAGE plpgsql AS $$
DECLARE
    begun constant boolean := tailwater.begin_write(writer, must_flush) AND tailwater.pin_shard();
    present_boot bigint;
    new_id bigint;
    created bigint[] := '{}';
BEGIN
    SELECT run.now, run.boot INTO now, present_boot FROM tailwater.run;
    -- After a restart or a restore, a stream may be shorter than the node saw it.
    IF now >= save_by OR present_boot <> decided_in_boot THEN
        RETURN;
    END IF;

    -- The guard against a stale node has two steps. First: lock each head, if it is free and has the same version.
    -- All but a plain append changes the version: a close, a trim, a delete, an ephemeral message.
    missed := ARRAY(
        SELECT seen.id FROM (SELECT unnest(seen_id) AS id, unnest(seen_version) AS version) AS seen
        WHERE NOT EXISTS (SELECT FROM tailwater.streams s WHERE s.id = seen.id AND s.version = seen.version
                          FOR NO KEY UPDATE SKIP LOCKED));
    -- Second: a plain append since then has left a row past the tail that the node saw, and packing leaves the last
    -- such row. This is a later statement, so that at READ COMMITTED it sees all that was committed before the locks
    -- were taken. OFFSET 0 keeps the planner to one index lookup for each stream.
    missed := missed || ARRAY(
        SELECT seen.id FROM (SELECT unnest(seen_id) AS id, unnest(seen_tail) AS tail) AS seen
        WHERE EXISTS (SELECT FROM tailwater.chunks c WHERE c.stream_id = seen.id AND c.position >= seen.tail OFFSET 0));

    IF new_heads IS NOT NULL THEN
        -- In one order everywhere, so that two nodes that create the same streams cannot deadlock.
        FOR new_id IN INSERT INTO tailwater.streams
                      SELECT * FROM json_populate_recordset(NULL::tailwater.streams, new_heads) ORDER BY path
                      ON CONFLICT (path) DO NOTHING RETURNING id LOOP
            created := created || new_id;
        END LOOP;
        IF cardinality(created) < json_array_length(new_heads) THEN
            missed := missed || ARRAY(SELECT (json_array_elements(new_heads) ->> 'id')::bigint EXCEPT SELECT unnest(created));
        END IF;
    END IF;

    IF head_id IS NOT NULL THEN
        UPDATE tailwater.streams s
        SET version = new.version, tail = new.tail, tail_tick = new.tail_tick, tail_messages = new.tail_messages,
            start = new.start, start_tick = new.start_tick, start_messages = new.start_messages,
            oldest_at = new.oldest_at, ephemeral_bytes = new.ephemeral_bytes, forks = new.forks, boot = new.boot,
            deadline = new.deadline, closed = new.closed, closed_by = new.closed_by, history = new.history,
            has_producer_rows = new.has_producer_rows, stream_seq = new.stream_seq, producer = new.producer,
            is_queued = new.is_queued, close_reason = new.close_reason, appended_at = new.appended_at
        FROM (SELECT unnest(head_id) AS id, unnest(head_version) AS version, unnest(head_tail) AS tail,
                     unnest(head_tail_tick) AS tail_tick, unnest(head_tail_messages) AS tail_messages,
                     unnest(head_start) AS start, unnest(head_start_tick) AS start_tick,
                     unnest(head_start_messages) AS start_messages, unnest(head_oldest_at) AS oldest_at,
                     unnest(head_ephemeral_bytes) AS ephemeral_bytes, unnest(head_forks) AS forks,
                     unnest(head_boot) AS boot, unnest(head_deadline) AS deadline, unnest(head_closed) AS closed,
                     unnest(head_closed_by) AS closed_by, unnest(head_history) AS history,
                     unnest(head_has_producer_rows) AS has_producer_rows, unnest(head_stream_seq) AS stream_seq,
                     unnest(head_producer) AS producer, unnest(head_is_queued) AS is_queued,
                     unnest(head_close_reason) AS close_reason, unnest(head_appended_at) AS appended_at) AS new
        -- ANY, so that the planner looks each head up, whatever its statistics say.
        WHERE s.id = ANY (ARRAY[new.id]) AND new.id <> ALL (missed);
    END IF;

    -- The time is the database's own, and not the node's estimate of it, so it lies between the request and its answer.
    IF chunk_stream_id IS NOT NULL THEN
        INSERT INTO tailwater.chunks
            (stream_id, position, tick, messages, committed_at, bounds, data, stream_seq, producers, producers_from)
        SELECT * FROM (SELECT unnest(chunk_stream_id) AS stream_id, unnest(chunk_position), unnest(chunk_tick),
                              unnest(chunk_messages), now, unnest(chunk_bounds), unnest(chunk_data),
                              unnest(chunk_stream_seq), unnest(chunk_producers), unnest(chunk_producers_from)) AS new
        WHERE stream_id <> ALL (missed);
    END IF;

    IF ephemeral_stream_id IS NOT NULL THEN
        INSERT INTO tailwater.ephemeral
            (stream_id, last_tick, position, tick, messages, safe_until, expires_at, kept_until_bytes, bounds, data)
        SELECT * FROM (SELECT unnest(ephemeral_stream_id) AS stream_id, unnest(ephemeral_last_tick),
                              unnest(ephemeral_position), unnest(ephemeral_tick), unnest(ephemeral_messages),
                              unnest(ephemeral_safe_until), unnest(ephemeral_expires_at),
                              unnest(ephemeral_kept_until_bytes), unnest(ephemeral_bounds), unnest(ephemeral_data)) AS new
        WHERE stream_id <> ALL (missed);
    END IF;

    IF work_id IS NOT NULL THEN
        INSERT INTO tailwater.work (id, task, due_at)
        SELECT * FROM (SELECT unnest(work_id) AS id, unnest(work_task), unnest(work_due_at)) AS new
        WHERE id <> ALL (missed) ON CONFLICT DO NOTHING;
    END IF;

    -- A batch that has been settled as not stored finds its key taken, and so fails whole.
    INSERT INTO tailwater.receipts VALUES (save_by, batch, missed);
END $$;

-- What only a batch that holds its locks may change, beside heads and data. The arrays are as for `save`.
CREATE FUNCTION tailwater.save_locked(
    now bigint, removed bigint[], released bigint[],
    -- Ranges of streams whose rows are to be freed.
    freed_id bigint[], freed_from bigint[], freed_upto bigint[],
    evicted_stream_id bigint[], evicted_id bytea[], evicted_epoch bigint[], evicted_seq bigint[], evicted_used_at bigint[],
    idle_stream_id bigint[], idle_id bytea[], idle_cutoff bigint[],
    token_stream_id bigint[], token_token bigint[], token_upto bigint[],
    key_stream_id bigint[], key_name bytea[], key_request bytea[], key_tail text[], key_closed boolean[], key_expires_at bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF released IS NOT NULL THEN
        -- Always to another time, which ends any claim that was made while forks still needed the rows.
        UPDATE tailwater.garbage SET due_at = least(due_at - 1, now), freed_to = 0 WHERE stream_id = ANY (released);
    END IF;

    IF freed_id IS NOT NULL THEN
        INSERT INTO tailwater.garbage (stream_id, freed_to, position, due_at, path, created_at)
        SELECT ranges.*, now, s.path, s.created_at FROM unnest(freed_id, freed_from, freed_upto) AS ranges (stream_id)
        LEFT JOIN LATERAL (SELECT path, created_at FROM tailwater.streams WHERE id = ranges.stream_id LIMIT 1) AS s ON true
        ON CONFLICT DO NOTHING;
    END IF;

    IF removed IS NOT NULL THEN
        DELETE FROM tailwater.streams WHERE id = ANY (removed);
    END IF;

    IF idle_stream_id IS NOT NULL THEN
        DELETE FROM tailwater.producers p USING unnest(idle_stream_id, idle_id, idle_cutoff) AS idle (stream_id, id, cutoff)
        WHERE p.stream_id = ANY (ARRAY[idle.stream_id]) AND p.id = idle.id AND p.used_at < idle.cutoff;
    END IF;

    IF evicted_stream_id IS NOT NULL THEN
        INSERT INTO tailwater.producers (stream_id, id, epoch, seq, used_at)
        SELECT * FROM unnest(evicted_stream_id, evicted_id, evicted_epoch, evicted_seq, evicted_used_at)
        ON CONFLICT (stream_id, id) DO UPDATE SET epoch = excluded.epoch, seq = excluded.seq, used_at = excluded.used_at;
    END IF;

    IF token_stream_id IS NOT NULL THEN
        INSERT INTO tailwater.old_tokens SELECT * FROM unnest(token_stream_id, token_token, token_upto) ON CONFLICT DO NOTHING;
    END IF;

    IF key_stream_id IS NOT NULL THEN
        -- One that has expired may not have been freed yet.
        INSERT INTO tailwater.keys (stream_id, name, request, tail, closed, expires_at)
        SELECT * FROM unnest(key_stream_id, key_name, key_request, key_tail, key_closed, key_expires_at)
        ON CONFLICT (stream_id, name) DO UPDATE
        SET request = excluded.request, tail = excluded.tail, closed = excluded.closed, expires_at = excluded.expires_at;
    END IF;
END $$;

-- Takes the key of a batch, so that it can no longer commit, or returns the receipt that it has left. Waits while the batch
-- holds the key, as it does while its commit waits for a standby. The update changes nothing, but gives the commit
-- something to flush. It goes by another id than the batch's writer, whose last save may not have ended.
CREATE FUNCTION tailwater.settle(writer bigint, key_save_by bigint, key_batch bigint, OUT now bigint, OUT was_missed bigint[])
LANGUAGE plpgsql AS $$
DECLARE
    begun constant boolean := tailwater.begin_write(~writer, true);
BEGIN
    INSERT INTO tailwater.receipts AS r VALUES (key_save_by, key_batch)
    ON CONFLICT (save_by, batch) DO UPDATE SET missed = r.missed RETURNING missed INTO was_missed;
    now := tailwater.micros(clock_timestamp());
END $$;

-- Where standbys are named, gives the writer something to commit. Its flush vouches for all that was committed before.
CREATE FUNCTION tailwater.wait_until_safe(writer bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        PERFORM tailwater.begin_write(writer, true);
        INSERT INTO tailwater.receipts VALUES (tailwater.micros(clock_timestamp()), pg_backend_pid());
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION tailwater.begin_write, tailwater.save, tailwater.save_locked, tailwater.settle, tailwater.wait_until_safe
    TO PUBLIC;
