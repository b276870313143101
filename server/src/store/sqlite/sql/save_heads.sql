-- Inserts or rewrites the heads in the JSON array $1.
INSERT INTO streams (
    id, version, tail, tail_tick, tail_messages, start, start_tick, start_messages, oldest_at, ephemeral_bytes, forks,
    boot, deadline, closed, closed_by, history, has_producer_rows, stream_seq, producer, is_queued, path, content_type,
    ephemeral, created_at, ttl_seconds, expires_at, lifetime_implied, source_id, source_path, fork_position,
    fork_anchor, fork_sub_offset, lineage, close_reason, appended_at, idle_close)
SELECT value ->> 'id', value ->> 'version', value ->> 'tail', value ->> 'tail_tick', value ->> 'tail_messages',
       value ->> 'start', value ->> 'start_tick', value ->> 'start_messages', value ->> 'oldest_at',
       value ->> 'ephemeral_bytes', value ->> 'forks', value ->> 'boot', value ->> 'deadline', value ->> 'closed',
       unhex(value ->> 'closed_by'), unhex(value ->> 'history'), value ->> 'has_producer_rows',
       unhex(value ->> 'stream_seq'), unhex(value ->> 'producer'), value ->> 'is_queued',
       value ->> 'path', value ->> 'content_type',
       value ->> 'ephemeral', value ->> 'created_at', value ->> 'ttl_seconds', value ->> 'expires_at',
       value ->> 'lifetime_implied', value ->> 'source_id', value ->> 'source_path', value ->> 'fork_position',
       value ->> 'fork_anchor', value ->> 'fork_sub_offset', unhex(value ->> 'lineage'),
       unhex(value ->> 'close_reason'), value ->> 'appended_at', value ->> 'idle_close'
FROM jsonb_each($1) WHERE true
ON CONFLICT (id) DO UPDATE SET
    version = excluded.version, tail = excluded.tail, tail_tick = excluded.tail_tick,
    tail_messages = excluded.tail_messages, start = excluded.start, start_tick = excluded.start_tick,
    start_messages = excluded.start_messages, oldest_at = excluded.oldest_at,
    ephemeral_bytes = excluded.ephemeral_bytes, forks = excluded.forks, boot = excluded.boot,
    deadline = excluded.deadline, closed = excluded.closed, closed_by = excluded.closed_by,
    history = excluded.history, has_producer_rows = excluded.has_producer_rows, stream_seq = excluded.stream_seq,
    producer = excluded.producer, is_queued = excluded.is_queued, close_reason = excluded.close_reason,
    appended_at = excluded.appended_at
