-- No step here reads or rewrites stored streams. Each needs its table alone for a moment, and all other use of the
-- table waits behind that request, so it is soon given up. It outlasts deadlock_timeout, at which autovacuum gives way.
DO $$
BEGIN
    SET LOCAL lock_timeout = '1500ms';
    FOR attempt IN 1..4 LOOP
        BEGIN
            LOCK tailwater.outbox, tailwater.streams, tailwater.chunks, tailwater.garbage, tailwater.writers,
                 tailwater.subscriptions, tailwater.outbox_failures;
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(0.5);
        END;
    END LOOP;
    RAISE 'a long transaction, such as that of pg_dump, is using the tables; try again when it has ended';
END $$;

-- From here on a plain append only inserts into `chunks`. A row of `streams` is as of its last rewrite, and the view
-- `heads` brings it up to date. Nodes of format 1 would not, so they lose what their every read and save names.
ALTER TABLE tailwater.streams
    DROP COLUMN terms,
    -- Whether `producers` may have rows for the stream. The column `producer` is now a list of the recent ones.
    ADD COLUMN has_producer_rows boolean NOT NULL DEFAULT true,
    -- Whether `work` has an entry that will pack new rows. A row past `tail` also means that it has.
    ADD COLUMN is_queued boolean NOT NULL DEFAULT false,
    ADD COLUMN close_reason bytea, -- UTF-8, whatever the database's encoding
    ADD COLUMN idle_close   bigint, -- it is closed after so many seconds without an append
    ADD COLUMN appended_at  bigint; -- the last append, if it has an idle close
DROP TABLE tailwater.writers;
DROP INDEX tailwater.streams_due;

-- Set in the last row of a save that left the head alone.
ALTER TABLE tailwater.chunks
    ADD COLUMN stream_seq     bytea,
    ADD COLUMN producers      bytea,  -- the list of recent producers, or what changed in it
    ADD COLUMN producers_from bigint, -- for changes, the position of the row with the last whole list
    ALTER producers SET STORAGE EXTERNAL,
    ALTER producers SET STATISTICS 0;

-- One row for each batch, saved with it, so that a commit whose reply was lost can be settled. Kept for some minutes.
CREATE TABLE tailwater.receipts (
    save_by bigint NOT NULL, -- the batch could begin only before this time
    batch   bigint NOT NULL, -- random
    missed  bigint[],        -- the streams that it skipped; null if it was settled as not stored
    PRIMARY KEY (save_by, batch)
);

-- Each Idempotency-Key that has been used, with the answer that it got.
CREATE TABLE tailwater.keys (
    stream_id  bigint NOT NULL,
    expires_at bigint NOT NULL,
    closed     boolean NOT NULL,
    name       bytea NOT NULL, -- these two: the SHA-256 of the key, and of the request
    request    bytea NOT NULL,
    tail       text NOT NULL,
    PRIMARY KEY (stream_id, name)
);

CREATE INDEX keys_expiry ON tailwater.keys (expires_at);

-- The publishing transaction, by which nodes find new messages without passing over those that have been deleted.
ALTER TABLE tailwater.outbox ADD COLUMN xid xid8, ALTER xid SET DEFAULT pg_current_xact_id();
CREATE INDEX outbox_xid ON tailwater.outbox (xid);

CREATE INDEX outbox_failures_path ON tailwater.outbox_failures (path);

ALTER TABLE tailwater.garbage
    ADD COLUMN freed_to       bigint NOT NULL DEFAULT 0, -- these three: how far the freeing of an entry has come
    ADD COLUMN freed_producer bytea NOT NULL DEFAULT '',
    ADD COLUMN freed_key      bytea NOT NULL DEFAULT '',
    ADD COLUMN path           text COLLATE "C",          -- these two: of its stream, by which an erasure finds it
    ADD COLUMN created_at     bigint;

-- Patterns are found a segment at a time: see server/src/model/subscription/search.rs.
ALTER TABLE tailwater.subscriptions DROP COLUMN prefix, ALTER pattern TYPE text COLLATE "C";
CREATE INDEX subscriptions_pattern ON tailwater.subscriptions (pattern) WHERE pattern IS NOT NULL;

-- Searches for rows that nodes of format 1 left behind when two of them freed the same stream.
CREATE TABLE tailwater.orphan_searches (
    due_at bigint PRIMARY KEY,
    after  bigint NOT NULL DEFAULT 0 -- the last stream that was looked at
);

-- One now, and one in a day, when the last of those nodes will have been replaced.
INSERT INTO tailwater.orphan_searches (due_at)
SELECT (extract(epoch FROM now() + wait) * 1000000)::bigint FROM unnest('{0, 1 day}'::interval[]) AS wait
WHERE (SELECT min(stream_id) FROM tailwater.chunks) IS NOT NULL
   OR (SELECT min(stream_id) FROM tailwater.producers) IS NOT NULL;

-- Tokens that a head's `history` no longer has room for. Offsets that carry one are good up to its position.
CREATE TABLE tailwater.old_tokens (
    stream_id bigint NOT NULL,
    token     bigint NOT NULL,
    upto      bigint NOT NULL,
    PRIMARY KEY (stream_id, token)
);

-- One row that names the transaction which inserted it. A restore inserts it again, in another one.
CREATE TABLE tailwater.restore_marker (inserted_by bigint NOT NULL);
INSERT INTO tailwater.restore_marker VALUES (0);
UPDATE tailwater.restore_marker SET inserted_by = xmin::text::bigint;

-- Rows that have been packed: the bytes from `position` up to `upto`. A stream's segments and rows never overlap.
CREATE TABLE tailwater.segments (
    stream_id bigint NOT NULL,
    position  bigint NOT NULL,
    upto      bigint NOT NULL,
    oldest_at bigint NOT NULL, -- these two: when its rows were committed
    newest_at bigint NOT NULL,
    checksum  bigint NOT NULL, -- the CRC-32 of `bounds` in the high half, and of `data` in the low one
    object_id bigint,          -- once it is archived, these three say where, and the last two are null
    frame_at  bigint,
    frame_len bigint,
    bounds    bytea,           -- all else that the rows held: see server/src/model/segment/index.rs
    data      bytea,
    PRIMARY KEY (stream_id, position)
);

CREATE INDEX segments_unarchived ON tailwater.segments (stream_id, position) WHERE object_id IS NULL;
CREATE INDEX segments_object ON tailwater.segments (object_id) WHERE object_id IS NOT NULL;
ALTER TABLE tailwater.segments ALTER data SET STATISTICS 0, ALTER bounds SET STATISTICS 0;

DO $$
BEGIN
    ALTER TABLE tailwater.segments ALTER data SET COMPRESSION lz4, ALTER bounds SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL; -- a server that was built without it uses pglz, which is slower
END $$;

-- Objects in the bucket. Each is recorded before its upload begins.
CREATE TABLE tailwater.objects (
    id         bigint PRIMARY KEY, -- random
    bytes      bigint NOT NULL,    -- 0 in a shard that only borrows it: see server/src/model/object.rs
    created_at bigint NOT NULL,
    boot       bigint NOT NULL,    -- the run of the database that made it
    is_used    boolean NOT NULL DEFAULT false, -- segments have been pointed at it, which happens once
    dead_at    bigint,             -- since when none points at it
    must_rewrite boolean NOT NULL DEFAULT false -- however little of it is dead
);

-- The paths of which an object that is in use still holds freed data.
CREATE TABLE tailwater.remains (
    object_id bigint NOT NULL,
    path      text COLLATE "C" NOT NULL,
    PRIMARY KEY (path, object_id)
);

CREATE INDEX remains_object ON tailwater.remains (object_id);

-- Erasures that are under way. Nothing is kept of one that has ended, since its prefix may name a person.
CREATE TABLE tailwater.erasures (
    id           bigint PRIMARY KEY,  -- random
    requested_at bigint NOT NULL,     -- streams that were created later stay
    with_forks   boolean NOT NULL,
    prefix       text COLLATE "C" NOT NULL,
    resume_at    text NOT NULL,       -- the path from which it looks for more streams
    cutoffs      bigint[],            -- with shards, `requested_at` on the clock of each
    UNIQUE (prefix, with_forks)
);

-- One row, by which the database and a copy of it notice that they share a bucket.
CREATE TABLE tailwater.archive (
    one        boolean PRIMARY KEY DEFAULT true CHECK (one),
    id         bigint NOT NULL, -- random, and the same in a copy
    boot       bigint,          -- the last that it wrote to its marker in the bucket
    hold_until bigint NOT NULL DEFAULT 0 -- objects of earlier runs are not deleted before then
);
INSERT INTO tailwater.archive (id) VALUES (random() * 9e18);

-- The queue of background work. An entry only says when to look at something, and there may be several.
CREATE TABLE tailwater.work (
    id     bigint NOT NULL,
    task   bigint NOT NULL, -- see server/src/model/work.rs
    due_at bigint NOT NULL,
    lease  bigint NOT NULL DEFAULT 0, -- a node has it until then
    PRIMARY KEY (id, task, due_at)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);

-- + 0: so that only a search that says so can use it, and one for an id takes the primary key.
CREATE INDEX work_due ON tailwater.work ((task + 0), (due_at + 0));

-- One row: the rules that the queue follows. When they change, every stream is queued once.
CREATE TABLE tailwater.sweep (
    one   boolean PRIMARY KEY DEFAULT true CHECK (one),
    rules bigint NOT NULL DEFAULT -1, -- a fingerprint
    since bigint NOT NULL DEFAULT 0,
    after bigint                      -- the last stream that was queued; null once all have been
);
INSERT INTO tailwater.sweep DEFAULT VALUES;

-- Whoever may use the heads may use the new tables in the same way.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl) WHERE oid = 'tailwater.streams'::regclass
        UNION SELECT 'ALL', relowner::regrole::text FROM pg_class WHERE oid = 'tailwater.streams'::regclass
    LOOP
        EXECUTE format('GRANT %s ON tailwater.receipts, tailwater.orphan_searches, tailwater.old_tokens, '
                       'tailwater.restore_marker, tailwater.segments, tailwater.objects, tailwater.archive, '
                       'tailwater.work, tailwater.sweep, tailwater.keys, tailwater.remains, tailwater.erasures TO %s',
                       granted.privilege_type, granted.role);
    END LOOP;
END $$;
