-- Marks object $1 dead, if whether it has been used is still $2, and forgets whose freed data it holds.
WITH dead AS (UPDATE tailwater.objects SET dead_at = tailwater.micros(now())
              WHERE id = $1 AND is_used = $2 AND dead_at IS NULL RETURNING id)
DELETE FROM tailwater.remains WHERE object_id = (SELECT id FROM dead)
