-- Marks object $1 and queues it (task 5), so that this schema's frames leave it.
WITH marked AS (UPDATE tailwater.objects SET must_rewrite = true WHERE id = $1 AND NOT must_rewrite RETURNING id)
INSERT INTO tailwater.work (id, task, due_at) SELECT id, 5, tailwater.micros(now()) FROM marked ON CONFLICT DO NOTHING
