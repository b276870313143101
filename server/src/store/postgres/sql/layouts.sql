-- For each stream in $1: its last segment, the rows after that, and what else packing and archiving go by.
-- Trimmed rows count only while a fork may read them. A row that a trim cuts through has at most 8,000 bytes.
SELECT s.stream_id, s.position, s.upto, s.oldest_at, s.newest_at, s.checksum, s.object_id, s.frame_at, s.frame_len,
       h.id, first.position, first.messages, first.committed_at,
       (SELECT committed_at FROM tailwater.chunks WHERE stream_id = h.id AND position >= first.position
        ORDER BY position DESC LIMIT 1),
       h.packable_to, unarchived.position, unarchived.newest_at,
       h.has_producer_rows AND EXISTS (SELECT FROM tailwater.producers WHERE stream_id = h.id OFFSET 0)
FROM tailwater.heads h
LEFT JOIN LATERAL (SELECT * FROM tailwater.segments WHERE stream_id = h.id ORDER BY position DESC LIMIT 1) AS s ON true
LEFT JOIN LATERAL (SELECT * FROM tailwater.segments WHERE stream_id = h.id AND object_id IS NULL
                   ORDER BY position LIMIT 1) AS unarchived ON true
LEFT JOIN LATERAL (SELECT * FROM tailwater.chunks
                   WHERE stream_id = h.id AND position >= greatest(0, s.upto, CASE WHEN h.forks = 0 THEN h.start - 8000 END)
                     AND (h.forks > 0 OR position + length(data) > h.start)
                   ORDER BY position LIMIT 1) AS first ON true
WHERE h.id = ANY ($1)
