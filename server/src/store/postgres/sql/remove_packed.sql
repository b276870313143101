-- Removes the rows of each stream in $1 between the positions beside it in $2 and $3, unless its head needs them, and the
-- segment at $4 if it still has the checksum $5. Counts what each stream lost.
WITH runs AS MATERIALIZED (
         SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bigint[])
                       AS run (id, start, upto, extended, checksum)
         WHERE upto <= (SELECT packable_to FROM tailwater.heads WHERE id = run.id)),
     chunks AS (DELETE FROM tailwater.chunks WHERE ctid = ANY (ARRAY(
         SELECT found.ctid FROM runs, LATERAL (SELECT ctid FROM tailwater.chunks
                                               WHERE stream_id = runs.id AND position >= runs.start AND position < runs.upto
                                               OFFSET 0) AS found)) RETURNING stream_id),
     segments AS (DELETE FROM tailwater.segments WHERE ctid = ANY (ARRAY(
         SELECT found.ctid FROM runs, LATERAL (SELECT ctid FROM tailwater.segments
                                               WHERE stream_id = runs.id AND position = runs.extended
                                                 AND checksum = runs.checksum AND object_id IS NULL
                                               OFFSET 0) AS found)) RETURNING stream_id)
SELECT stream_id, count(*) FROM (SELECT * FROM chunks UNION ALL SELECT * FROM segments) AS removed GROUP BY stream_id
