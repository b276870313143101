-- All that read.sql asks of the tables. With shards, each function here passes its call on to the right shard's copy of
-- itself (shards/home.sql). Each is one statement, since only that has one snapshot on another server. Citus cannot
-- plan such statements in functions of the language `sql`.

-- The stream at a path, unless it has ended.
CREATE FUNCTION tailwater.stream_at(stream text)
RETURNS TABLE (id bigint, start bigint, start_tick bigint, tail bigint, history bytea, lineage bytea, content_type text)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT id, start, start_tick,
           coalesce((SELECT position + length(data) FROM tailwater.chunks WHERE stream_id = h.id AND position = h.last_position), tail),
           history, lineage, content_type
    FROM tailwater.heads h
    WHERE path = stream
      AND coalesce(greatest(deadline, last_committed_at + ttl_seconds * 1000000 + least(ttl_seconds * 10000, 1000000))
                   > tailwater.micros(statement_timestamp()), true);
END $$;

-- The stream's own segment or row that holds the byte at `place`. Only a row has the last three columns.
CREATE FUNCTION tailwater.stored_at(stream bigint, place bigint)
RETURNS TABLE (start bigint, upto bigint, bounds bytea, data bytea, messages bigint, committed_at bigint, tick bigint)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT position, upto, bounds, data || '', NULL::bigint, NULL::bigint, NULL::bigint
    FROM (SELECT * FROM tailwater.segments WHERE stream_id = stream AND position <= place ORDER BY position DESC LIMIT 1) AS s
    WHERE upto > place
    UNION ALL
    SELECT position, position + length(data), bounds, data || '', messages, committed_at, tick
    FROM (SELECT * FROM tailwater.chunks WHERE stream_id = stream AND position <= place ORDER BY position DESC LIMIT 1) AS c
    WHERE position + length(data) > place
    LIMIT 1;
END $$;

-- The last position that an old token of the stream covers.
CREATE FUNCTION tailwater.old_token_end(stream bigint, sent bigint) RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT upto FROM tailwater.old_tokens WHERE stream_id = stream AND token = sent;
END $$;

-- The end of the stream's last archived segment that begins before `place`.
CREATE FUNCTION tailwater.archived_to(stream bigint, place bigint) RETURNS SETOF bigint LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT upto FROM tailwater.segments WHERE stream_id = stream AND position < place AND object_id IS NOT NULL
    ORDER BY position DESC LIMIT 1;
END $$;

-- Whether the stream still holds what its fork inherited. Only a restore of one shard alone can part the two.
CREATE FUNCTION tailwater.knows_fork(stream bigint, fork bigint) RETURNS SETOF boolean LANGUAGE sql STABLE AS 'SELECT true';

REVOKE ALL ON FUNCTION tailwater.stream_at, tailwater.stored_at, tailwater.old_token_end, tailwater.archived_to,
    tailwater.knows_fork FROM PUBLIC;
