-- Records object $2 of $3 bytes, and queues it for $4 from now. $1 is the writer.
-- Task 5 is that of objects.
WITH recorded AS (INSERT INTO tailwater.objects (id, bytes, created_at, boot)
                  SELECT $2, $3, tailwater.micros(now()), tailwater.boot() WHERE tailwater.begin_write($1, true)
                  RETURNING id, created_at)
INSERT INTO tailwater.work (id, task, due_at) SELECT id, 5, created_at + $4 FROM recorded RETURNING id
