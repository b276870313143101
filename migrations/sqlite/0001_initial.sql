-- The columns mean what they do in the PostgreSQL schema, which describes them.
-- Ephemeral data has no table: it stays in the server's memory.

CREATE TABLE streams (
    id               INTEGER PRIMARY KEY,
    version          INTEGER NOT NULL,
    terms            INTEGER NOT NULL,
    tail             INTEGER NOT NULL,
    tail_tick        INTEGER NOT NULL,
    tail_messages    INTEGER NOT NULL,
    start            INTEGER NOT NULL,
    start_tick       INTEGER NOT NULL,
    start_messages   INTEGER NOT NULL,
    oldest_at        INTEGER NOT NULL,
    ephemeral_bytes  INTEGER NOT NULL,
    forks            INTEGER NOT NULL,
    boot             INTEGER NOT NULL,
    deadline         INTEGER,
    closed           INTEGER NOT NULL,
    closed_by        BLOB,
    stream_seq       BLOB,
    producer         BLOB,
    history          BLOB NOT NULL,
    path             TEXT NOT NULL UNIQUE,
    content_type     TEXT NOT NULL,
    ephemeral        INTEGER NOT NULL,
    created_at       INTEGER NOT NULL,
    ttl_seconds      INTEGER,
    expires_at       INTEGER,
    lifetime_implied INTEGER NOT NULL,
    source_id        INTEGER,
    source_path      TEXT,
    fork_position    INTEGER,
    fork_anchor      INTEGER,
    fork_sub_offset  INTEGER,
    lineage          BLOB
) STRICT;

CREATE INDEX streams_due ON streams (deadline) WHERE deadline > 0 OR (deadline = 0 AND forks = 0);
CREATE INDEX streams_forks ON streams (source_id) WHERE source_id IS NOT NULL;

CREATE TABLE chunks (
    stream_id    INTEGER NOT NULL,
    position     INTEGER NOT NULL,
    tick         INTEGER NOT NULL,
    messages     INTEGER NOT NULL,
    committed_at INTEGER NOT NULL,
    bounds       BLOB NOT NULL,
    data         BLOB NOT NULL,
    PRIMARY KEY (stream_id, position)
) STRICT;

CREATE TABLE producers (
    stream_id INTEGER NOT NULL,
    id        BLOB NOT NULL,
    epoch     INTEGER NOT NULL,
    seq       INTEGER NOT NULL,
    used_at   INTEGER NOT NULL,
    PRIMARY KEY (stream_id, id)
) STRICT, WITHOUT ROWID;

CREATE TABLE garbage (
    stream_id INTEGER NOT NULL,
    position  INTEGER NOT NULL,
    due_at    INTEGER NOT NULL,
    PRIMARY KEY (stream_id, position)
) STRICT, WITHOUT ROWID;

CREATE INDEX garbage_due ON garbage (due_at);

CREATE TABLE subscriptions (
    id      INTEGER PRIMARY KEY,
    version INTEGER NOT NULL,
    due_at  INTEGER,
    state   TEXT NOT NULL,
    name    TEXT NOT NULL UNIQUE,
    pattern TEXT,
    prefix  TEXT,
    spec    TEXT NOT NULL
) STRICT;

CREATE INDEX subscriptions_due ON subscriptions (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX subscriptions_prefix ON subscriptions (prefix) WHERE prefix IS NOT NULL;

CREATE TABLE links (
    subscription_id INTEGER NOT NULL,
    path            TEXT NOT NULL,
    pending_since   INTEGER NOT NULL,
    stream_id       INTEGER,
    explicit        INTEGER NOT NULL,
    acked           TEXT,
    PRIMARY KEY (subscription_id, path)
) STRICT, WITHOUT ROWID;

CREATE INDEX links_path ON links (path);
CREATE INDEX links_turn ON links (subscription_id, pending_since);
CREATE INDEX links_explicit ON links (subscription_id) WHERE explicit;

CREATE TABLE signing_keys (
    number     INTEGER PRIMARY KEY,
    signs_from INTEGER NOT NULL,
    seed       BLOB NOT NULL
) STRICT;
