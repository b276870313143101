-- Marks object $2 dead, if whether it has been used is still $3, and forgets whose freed data it holds. $1 is the writer.
WITH dead AS (UPDATE tailwater.objects SET dead_at = tailwater.micros(now())
              WHERE id = $2 AND is_used = $3 AND dead_at IS NULL AND (SELECT tailwater.begin_write($1, true)) RETURNING id),
     forgotten AS (DELETE FROM tailwater.remains WHERE object_id = (SELECT id FROM dead))
SELECT id FROM dead
