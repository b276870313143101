-- Turns the home schema over to shards, once they all exist.

-- One row. Nodes take this table's presence to mean that there are shards.
CREATE TABLE tailwater.shards (count bigint PRIMARY KEY);
INSERT INTO tailwater.shards VALUES (:count);
GRANT SELECT ON tailwater.shards TO PUBLIC;

-- The tables of streams stay, empty. A node that knows nothing of the shards must not fill them.
ALTER TABLE tailwater.streams ADD CONSTRAINT streams_are_in_shards CHECK (false);

-- The functions of stored.sql now pass each call on to the shard of their first argument.
DO $$
DECLARE
    original record;
BEGIN
    FOR original IN
        SELECT oid, proname, CASE pronargs WHEN 1 THEN '$1' ELSE '$1, $2' END AS arguments,
               CASE proname WHEN 'stream_at' THEN 'tailwater.shard_of($1, :count)' ELSE '$1 % :count' END AS shard
        FROM pg_proc WHERE pronamespace = 'tailwater'::regnamespace
                       AND proname IN ('stream_at', 'stored_at', 'old_token_end', 'archived_to', 'knows_fork')
    LOOP
        EXECUTE format(
            $create$ CREATE OR REPLACE FUNCTION tailwater.%1$s(%2$s) RETURNS %3$s LANGUAGE plpgsql STABLE AS $body$ BEGIN
                RETURN QUERY EXECUTE 'SELECT * FROM tailwater_' || %4$s || '.%1$s(%5$s)' USING %5$s;
            END $body$ $create$,
            original.proname, pg_get_function_arguments(original.oid), pg_get_function_result(original.oid),
            original.shard, original.arguments);
    END LOOP;
END $$;
