-- For each stream in $1: its last segment, the rows after that, and what else packing and archiving go by.
-- Trimmed rows count only while a fork may read them. A row that a trim cuts through has at most 8,000 bytes.
SELECT s.stream_id, s.position, s.upto, s.oldest_at, s.newest_at, s.checksum, s.object_id, s.frame_at, s.frame_len,
       h.id, first.position, first.messages, first.committed_at,
       (SELECT committed_at FROM chunks WHERE stream_id = h.id ORDER BY position DESC LIMIT 1),
       h.packable_to, unarchived.position, unarchived.newest_at,
       EXISTS (SELECT 1 FROM producers WHERE stream_id = h.id)
FROM heads h
LEFT JOIN segments s ON s.rowid = (SELECT rowid FROM segments WHERE stream_id = h.id ORDER BY position DESC LIMIT 1)
LEFT JOIN segments unarchived ON unarchived.rowid = (
    SELECT rowid FROM segments INDEXED BY segments_unarchived WHERE stream_id = h.id AND object_id IS NULL ORDER BY position LIMIT 1)
LEFT JOIN chunks first ON first.rowid = (
    SELECT rowid FROM chunks
    WHERE stream_id = h.id AND position >= max(coalesce(s.upto, 0), iif(h.forks = 0, h.start - 8000, 0))
      AND (h.forks > 0 OR position + length(data) > h.start)
    ORDER BY position LIMIT 1)
WHERE h.id IN (SELECT value FROM json_each($1))
