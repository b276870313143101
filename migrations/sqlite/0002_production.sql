-- From here on a plain append only inserts into `chunks`, as the PostgreSQL schema describes.

-- ALTER TABLE would check every row. These columns come last and need no value, so the stored rows fit as they are.
PRAGMA writable_schema = ON;
UPDATE sqlite_schema
SET sql = replace(sql, 'PRIMARY KEY', 'stream_seq BLOB, producers BLOB, producers_from INTEGER, PRIMARY KEY')
WHERE type = 'table' AND name = 'chunks';
UPDATE sqlite_schema SET sql = replace(sql, 'lineage          BLOB',
    'lineage BLOB, is_queued INTEGER DEFAULT 0, close_reason BLOB, idle_close INTEGER, appended_at INTEGER')
WHERE type = 'table' AND name = 'streams';
PRAGMA writable_schema = RESET;

DROP INDEX streams_due;

-- The old column is random, and so true. Dropping it would rewrite the table.
ALTER TABLE streams RENAME COLUMN terms TO has_producer_rows;

CREATE VIEW heads AS
SELECT s.id, s.version, s.tail, s.tail_tick, s.tail_messages, s.start, s.start_tick, s.start_messages, s.oldest_at,
       s.ephemeral_bytes, s.forks, s.boot, s.deadline, s.closed, s.closed_by, s.history, s.has_producer_rows,
       coalesce(last.stream_seq, s.stream_seq) AS stream_seq,
       CASE WHEN last.position IS NULL THEN s.producer
            WHEN last.producers_from IS NULL THEN last.producers
            ELSE (SELECT CAST(group_concat(producers, '') AS BLOB)
                  FROM (SELECT producers FROM chunks WHERE stream_id = s.id AND position >= last.producers_from
                        ORDER BY position) AS since_last_copy)
       END AS producer,
       s.is_queued, s.close_reason, s.appended_at,
       s.path, s.content_type, s.ephemeral, s.created_at, s.ttl_seconds, s.expires_at, s.lifetime_implied,
       s.source_id, s.source_path, s.fork_position, s.fork_anchor, s.fork_sub_offset, s.lineage, s.idle_close,
       last.position AS last_position, last.messages AS last_messages, last.committed_at AS last_committed_at,
       last.bounds AS last_bounds, last.producers_from,
       coalesce(last.producers_from, last.position, s.tail) AS packable_to
FROM streams s
LEFT JOIN chunks last ON last.rowid = (SELECT rowid FROM chunks WHERE stream_id = s.id AND position >= s.tail
                                       ORDER BY position DESC LIMIT 1);

CREATE TABLE keys (
    stream_id  INTEGER NOT NULL,
    name       BLOB NOT NULL,
    request    BLOB NOT NULL,
    tail       TEXT NOT NULL,
    closed     INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    PRIMARY KEY (stream_id, name)
) STRICT, WITHOUT ROWID;

CREATE INDEX keys_expiry ON keys (expires_at);

ALTER TABLE garbage ADD COLUMN freed_to INTEGER NOT NULL DEFAULT 0;
ALTER TABLE garbage ADD COLUMN path TEXT;
ALTER TABLE garbage ADD COLUMN created_at INTEGER;

DROP INDEX subscriptions_prefix;
ALTER TABLE subscriptions DROP COLUMN prefix;
CREATE INDEX subscriptions_pattern ON subscriptions (pattern) WHERE pattern IS NOT NULL;

-- Tokens that a head's `history` no longer has room for. Offsets that carry one are good up to its position.
CREATE TABLE old_tokens (
    stream_id INTEGER NOT NULL,
    token     INTEGER NOT NULL,
    upto      INTEGER NOT NULL,
    PRIMARY KEY (stream_id, token)
) STRICT, WITHOUT ROWID;

-- Here the server compresses `bounds` and `data`, each as one zstd frame.
CREATE TABLE segments (
    stream_id INTEGER NOT NULL,
    position  INTEGER NOT NULL,
    upto      INTEGER NOT NULL,
    oldest_at INTEGER NOT NULL,
    newest_at INTEGER NOT NULL,
    checksum  INTEGER NOT NULL,
    object_id INTEGER,
    frame_at  INTEGER,
    frame_len INTEGER,
    bounds    BLOB,
    data      BLOB,
    PRIMARY KEY (stream_id, position)
) STRICT;

CREATE INDEX segments_unarchived ON segments (stream_id, position) WHERE object_id IS NULL;
CREATE INDEX segments_object ON segments (object_id) WHERE object_id IS NOT NULL;

-- SQLite can tell a table's size only by reading it.
CREATE TABLE segment_bytes (total INTEGER NOT NULL) STRICT;
INSERT INTO segment_bytes VALUES (0);

CREATE TRIGGER segment_added AFTER INSERT ON segments BEGIN
    UPDATE segment_bytes SET total = total + coalesce(length(new.bounds) + length(new.data), 0);
END;
CREATE TRIGGER segment_archived AFTER UPDATE OF object_id ON segments BEGIN
    UPDATE segment_bytes SET total = total - coalesce(length(old.bounds) + length(old.data), 0);
END;
CREATE TRIGGER segment_freed AFTER DELETE ON segments BEGIN
    UPDATE segment_bytes SET total = total - coalesce(length(old.bounds) + length(old.data), 0);
END;

CREATE TABLE objects (
    id         INTEGER PRIMARY KEY,
    bytes      INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    boot       INTEGER NOT NULL,
    is_used    INTEGER NOT NULL DEFAULT 0,
    dead_at    INTEGER,
    must_rewrite INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE remains (object_id INTEGER NOT NULL, path TEXT NOT NULL, PRIMARY KEY (path, object_id)) STRICT, WITHOUT ROWID;
CREATE INDEX remains_object ON remains (object_id);

CREATE TABLE erasures (
    id           INTEGER PRIMARY KEY,
    requested_at INTEGER NOT NULL,
    with_forks   INTEGER NOT NULL,
    prefix       TEXT NOT NULL,
    resume_at    TEXT NOT NULL,
    UNIQUE (prefix, with_forks)
) STRICT;

CREATE TABLE archive (id INTEGER NOT NULL, boot INTEGER, hold_until INTEGER NOT NULL DEFAULT 0) STRICT;
INSERT INTO archive (id) VALUES (random() & 0x7FFFFFFFFFFFFFFF);

CREATE TABLE work (
    id     INTEGER NOT NULL,
    task   INTEGER NOT NULL,
    due_at INTEGER NOT NULL,
    lease  INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (id, task, due_at)
) STRICT, WITHOUT ROWID;

CREATE INDEX work_due ON work (task, due_at);

CREATE TABLE sweep (rules INTEGER NOT NULL DEFAULT -1, since INTEGER NOT NULL DEFAULT 0, after INTEGER) STRICT;
INSERT INTO sweep DEFAULT VALUES;
