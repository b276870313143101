-- Times are microseconds since 1970 on the database's clock. A position counts stored durable bytes.
-- There are no foreign keys: a stream's rows are freed in the background, after its head has gone.

-- The head of each stream.
CREATE TABLE tailwater.streams (
    id               bigint PRIMARY KEY,
    version          bigint NOT NULL,  -- random, replaced by every change to the head or its producers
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
CREATE INDEX ephemeral_expiry ON tailwater.ephemeral (expires_at);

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
    settled bigint NOT NULL,  -- batches up to this one can no longer commit
    seen_at bigint NOT NULL,
    missed  bigint[] NOT NULL -- streams of the batch whose heads had moved, and which it left alone
) WITH (fillfactor = 10);
