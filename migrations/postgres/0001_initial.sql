-- Times are microseconds since 1970 on the database's clock. A position counts stored durable bytes.
-- There are no foreign keys: a stream's rows are freed in the background, after its head has gone.

-- The head of each stream.
CREATE TABLE tailwater.streams (
    id               bigint PRIMARY KEY,
    version          bigint NOT NULL,  -- random, replaced by every change to the head or its producers
    terms            bigint NOT NULL,  -- the same, but kept by appends that add only durable data
    tail             bigint NOT NULL,
    tail_tick        bigint NOT NULL,  -- of the last ephemeral message; 0 if there was none
    tail_messages    bigint NOT NULL,
    start            bigint NOT NULL,  -- the first position that retention has kept
    start_tick       bigint NOT NULL,
    start_messages   bigint NOT NULL,
    oldest_at        bigint NOT NULL,  -- no kept data is older
    ephemeral_bytes  bigint NOT NULL,  -- ever appended
    forks            bigint NOT NULL,
    boot             bigint NOT NULL,  -- the run of the database in which the last era of history began
    deadline         bigint,           -- when the stream ends; 0 once it is kept only for its forks
    closed           boolean NOT NULL,
    closed_by        bytea,            -- the producer whose last batch closed the stream
    stream_seq       bytea,
    producer         bytea,            -- one that has no row in `producers`: 8 bytes each of epoch, seq and last use, then its id
    history          bytea NOT NULL,   -- 17 bytes an era: start, token, whether a restart began it
    -- The rest is fixed at creation.
    path             text COLLATE "C" NOT NULL UNIQUE,
    content_type     text NOT NULL,
    ephemeral        boolean NOT NULL,
    created_at       bigint NOT NULL,
    ttl_seconds      bigint,
    expires_at       bigint,
    lifetime_implied boolean NOT NULL, -- the request named no TTL or expiry
    source_id        bigint,
    source_path      text,
    fork_position    bigint,
    fork_anchor      bigint,           -- the position and sub-offset that the request named
    fork_sub_offset  bigint,
    lineage          bytea             -- 16 bytes an ancestor: its id, and where its part ends
) WITH (fillfactor = 50); -- room for heap-only updates, since every append rewrites its head

CREATE INDEX streams_due ON tailwater.streams (deadline) WHERE deadline > 0 OR (deadline = 0 AND forks = 0);
CREATE INDEX streams_forks ON tailwater.streams (source_id) WHERE source_id IS NOT NULL;

-- Durable data. A JSON message is stored as sent, followed by a comma, and never spans rows.
CREATE TABLE tailwater.chunks (
    stream_id    bigint NOT NULL,
    position     bigint NOT NULL,
    tick         bigint NOT NULL, -- the stream's tick when the row was appended
    messages     bigint NOT NULL, -- how many come before the row
    committed_at bigint NOT NULL,
    bounds       bytea NOT NULL,  -- where messages and appends end
    data         bytea NOT NULL,
    PRIMARY KEY (stream_id, position)
) WITH (toast_tuple_target = 8160); -- rows are cut to fit a page, which is cheaper than TOAST

-- Uncompressed, so that a slice of a large message is read without the rest.
ALTER TABLE tailwater.chunks ALTER data SET STORAGE EXTERNAL, ALTER bounds SET STORAGE EXTERNAL;

-- No query filters on data, and samples of it in pg_statistic would outlive a trim or a delete.
ALTER TABLE tailwater.chunks ALTER data SET STATISTICS 0;

-- Ephemeral data. Unlogged, so that it reaches neither the WAL nor a replica.
CREATE UNLOGGED TABLE tailwater.ephemeral (
    stream_id        bigint NOT NULL,
    last_tick        bigint NOT NULL, -- the row's messages have consecutive ticks that end here
    position         bigint NOT NULL, -- these three: the stream's tail before the row
    tick             bigint NOT NULL,
    messages         bigint NOT NULL,
    safe_until       bigint NOT NULL, -- kept until then, whatever the window's size
    expires_at       bigint NOT NULL,
    kept_until_bytes bigint NOT NULL, -- dropped once the head's ephemeral_bytes has passed this
    bounds           bytea NOT NULL,
    data             bytea NOT NULL,
    PRIMARY KEY (stream_id, last_tick)
) WITH (toast_tuple_target = 8160, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_cost_delay = 0);

ALTER TABLE tailwater.ephemeral ALTER data SET STORAGE EXTERNAL, ALTER bounds SET STORAGE EXTERNAL;
-- ANALYZE would copy samples of the data into pg_statistic, which is logged.
ALTER TABLE tailwater.ephemeral ALTER data SET STATISTICS 0;
CREATE INDEX ephemeral_expiry ON tailwater.ephemeral (expires_at);

-- A stream's producers, apart from the one in its head.
CREATE TABLE tailwater.producers (
    stream_id bigint NOT NULL,
    epoch     bigint NOT NULL,
    seq       bigint NOT NULL,
    used_at   bigint NOT NULL,
    id        bytea NOT NULL,
    PRIMARY KEY (stream_id, id)
) WITH (fillfactor = 50);

-- Data waiting to be freed: all of a stream that ends at or before `position`.
CREATE TABLE tailwater.garbage (
    stream_id bigint NOT NULL,
    position  bigint NOT NULL,
    due_at    bigint NOT NULL,
    PRIMARY KEY (stream_id, position)
);

CREATE INDEX garbage_due ON tailwater.garbage (due_at);

-- Each writer's last batch, saved with that batch, so that a cut COMMIT can be settled.
CREATE TABLE tailwater.writers (
    id      bigint PRIMARY KEY,
    batch   bigint NOT NULL,
    settled bigint NOT NULL,   -- batches up to this one can no longer commit
    seen_at bigint NOT NULL,
    missed  bigint[] NOT NULL, -- streams of the batch whose heads had moved, and which it left alone
    tails   bigint[]           -- if the batch took tails as it found them: the others' new ones, then their messages
) WITH (fillfactor = 10, toast_tuple_target = 8160);

ALTER TABLE tailwater.writers ALTER missed SET STORAGE EXTERNAL, ALTER tails SET STORAGE EXTERNAL;

-- Messages that applications have published, until a node moves them to their streams.
CREATE TABLE tailwater.outbox (
    -- With a cache, one session's later message could get a lower id than another's earlier one.
    id           bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) PRIMARY KEY,
    published_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    path         text COLLATE "C" NOT NULL,
    content_type text NOT NULL,
    data         bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0,
        vacuum_truncate = false); -- truncation would lock publishers out

ALTER TABLE tailwater.outbox ALTER data SET STORAGE EXTERNAL, ALTER data SET STATISTICS 0;

-- Published messages that their streams refused. They stay until someone deletes them.
CREATE TABLE tailwater.outbox_failures (
    id           bigint NOT NULL,
    published_at timestamptz NOT NULL,
    failed_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    path         text COLLATE "C" NOT NULL,
    content_type text NOT NULL,
    reason       text NOT NULL,
    data         bytea NOT NULL,
    PRIMARY KEY (id, failed_at)
);

ALTER TABLE tailwater.outbox_failures ALTER data SET STATISTICS 0;

-- One row: the limits of the node that started last, and before that the defaults.
CREATE TABLE tailwater.outbox_limits (
    one              boolean PRIMARY KEY DEFAULT true CHECK (one),
    max_append_bytes bigint NOT NULL DEFAULT 16777216,
    max_path_bytes   bigint NOT NULL DEFAULT 1024,
    max_header_bytes bigint NOT NULL DEFAULT 1024
);

INSERT INTO tailwater.outbox_limits DEFAULT VALUES;

-- When nodes were last woken, in milliseconds. A sequence, since it is read and set without a lock.
CREATE SEQUENCE tailwater.outbox_woken_at;

-- Transactions that NOTIFY commit one at a time, so at most one in 20 ms does. Nodes look for the others
-- by polling quickly after each wake-up. A prepared transaction may not NOTIFY at all.
CREATE FUNCTION tailwater.outbox_wake() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    now_ms constant bigint := date_part('epoch', clock_timestamp()) * 1000;
BEGIN
    IF abs(now_ms - (SELECT last_value FROM tailwater.outbox_woken_at)) >= 20 THEN
        IF coalesce(current_query(), '') !~* 'prepare\s+transaction' THEN
            PERFORM setval('tailwater.outbox_woken_at', now_ms), pg_notify('tailwater', 'published');
        END IF;
    END IF;
    RETURN NULL;
END $$;

-- Deferred, so that the 20 ms count from the commit and not from the call.
CREATE CONSTRAINT TRIGGER wake AFTER INSERT ON tailwater.outbox DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION tailwater.outbox_wake();

-- The others all end here. It refuses only what a caller should hear of at once; a node decides the rest.
CREATE FUNCTION tailwater.publish_bytes(path text, message bytea, content_type text DEFAULT 'application/octet-stream')
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    limits tailwater.outbox_limits;
    new_id bigint;
BEGIN
    SELECT * INTO STRICT limits FROM tailwater.outbox_limits;
    IF num_nulls(path, message, content_type) > 0 THEN
        RAISE null_value_not_allowed USING MESSAGE = 'tailwater: the path, message and content type cannot be null';
    ELSIF octet_length(message) > limits.max_append_bytes THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'tailwater: the message has %s bytes, and the limit is %s', octet_length(message), limits.max_append_bytes);
    ELSIF octet_length(message) = 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'tailwater: the message is empty';
    -- In a SQL_ASCII database, the conversions also refuse text that a node could not read.
    ELSIF octet_length(convert_to(path, 'UTF8')) > limits.max_path_bytes THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'tailwater: the path is longer than %s bytes', limits.max_path_bytes);
    ELSIF octet_length(convert_to(content_type, 'UTF8')) > limits.max_header_bytes THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'tailwater: the content type is longer than %s bytes', limits.max_header_bytes);
    ELSIF ('/' || path || '/') COLLATE "C" ~ '/\.{0,2}/|^/__ds/' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('tailwater: %L is not a valid path', path),
            HINT = 'A path is like orders/42. It has no empty, . or .. segment, and is not under __ds.';
    END IF;
    INSERT INTO tailwater.outbox (path, content_type, data) VALUES (path, content_type, message)
    RETURNING id INTO new_id;
    RETURN new_id;
END $$;

CREATE FUNCTION tailwater.publish_text(path text, message text, content_type text DEFAULT 'text/plain')
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN tailwater.publish_bytes(path, convert_to(message, 'UTF8'), content_type); END $$;

CREATE FUNCTION tailwater.publish(path text, message json)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN tailwater.publish_bytes(path, convert_to(message::text, 'UTF8'), 'application/json'); END $$;

CREATE FUNCTION tailwater.publish(path text, message jsonb)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN tailwater.publish_bytes(path, convert_to(message::text, 'UTF8'), 'application/json'); END $$;

-- Takes an untyped literal or parameter, which would fit the other two equally well.
CREATE FUNCTION tailwater.publish(path text, message text)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN RETURN tailwater.publish_bytes(path, convert_to(message::json::text, 'UTF8'), 'application/json'); END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA tailwater FROM PUBLIC;

CREATE TABLE tailwater.subscriptions (
    id      bigint PRIMARY KEY,               -- random: a name that is deleted and used again gets a new one
    version bigint NOT NULL,                  -- random, replaced by every change to the row or its links
    due_at  bigint,                           -- when a wake, a retry or the end of a lease is next due
    state   text NOT NULL,                    -- JSON: the generation, the wake and its holder
    name    text COLLATE "C" NOT NULL UNIQUE,
    pattern text,
    prefix  text COLLATE "C",                 -- the pattern's segments before its first wildcard
    spec    text NOT NULL                     -- JSON: all that is fixed at creation
) WITH (fillfactor = 50);

CREATE INDEX subscriptions_due ON tailwater.subscriptions (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX subscriptions_prefix ON tailwater.subscriptions (prefix) WHERE prefix IS NOT NULL;

-- A subscription's cursor in one stream.
CREATE TABLE tailwater.links (
    subscription_id bigint NOT NULL,
    pending_since   bigint NOT NULL, -- the largest bigint while no work is known to be pending
    stream_id       bigint,          -- this and `acked` are null while an explicit link has no stream
    explicit        boolean NOT NULL,
    acked           text,
    path            text COLLATE "C" NOT NULL,
    PRIMARY KEY (subscription_id, path)
);

CREATE INDEX links_path ON tailwater.links (path);
CREATE INDEX links_turn ON tailwater.links (subscription_id, pending_since);
CREATE INDEX links_explicit ON tailwater.links (subscription_id) WHERE explicit;

-- The private keys that sign webhooks.
CREATE TABLE tailwater.signing_keys (
    number     bigint PRIMARY KEY,
    signs_from bigint NOT NULL,
    seed       bytea NOT NULL
);
