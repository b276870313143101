-- The functions in which a shard differs from the home schema.

-- Citus lets no move of a shard finish while a transaction that has written to it is open. Row locks do not count as
-- that, and would be left behind on the old server. So this writes, though it never finds a row.
CREATE OR REPLACE FUNCTION tailwater.pin_shard() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tailwater.receipts WHERE save_by = 0 AND batch = 0;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION tailwater.knows_fork(stream bigint, fork bigint) RETURNS SETOF boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT EXISTS (SELECT FROM tailwater.forks WHERE source_id = stream AND fork_id = fork);
END $$;
