-- The tables of one shard. In all that is run for a shard, its schema takes the place of the unquoted name before a table or
-- function. So the quoted name is still the home schema, whose tables this copies.
CREATE SCHEMA :shard;

DO $$
DECLARE
    original record;
    unsampled name;
BEGIN
    FOR original IN
        SELECT oid, relname, relpersistence, reloptions FROM pg_class
        WHERE relnamespace = '"tailwater"'::regnamespace AND relname = ANY (
            '{streams, chunks, ephemeral, segments, producers, keys, old_tokens, receipts, restore_marker,
              garbage, orphan_searches, work, sweep, objects, remains, archive}')
    LOOP
        EXECUTE format('CREATE %s TABLE tailwater.%2$I (LIKE "tailwater".%2$I INCLUDING ALL) %3$s',
                       CASE original.relpersistence WHEN 'u' THEN 'UNLOGGED' END, original.relname,
                       'WITH (' || array_to_string(original.reloptions, ', ') || ')');
        FOR unsampled IN SELECT attname FROM pg_attribute WHERE attrelid = original.oid AND attnum > 0
                                                            AND attstattarget = 0 AND NOT attisdropped LOOP
            EXECUTE format('ALTER TABLE tailwater.%I ALTER %I SET STATISTICS 0', original.relname, unsampled);
        END LOOP;
    END LOOP;
END $$;

-- Logical replication, by which Citus can move a shard, needs this of a table without a key.
ALTER TABLE tailwater.restore_marker REPLICA IDENTITY FULL;
INSERT INTO tailwater.restore_marker VALUES (0);
INSERT INTO tailwater.archive (id) VALUES (random() * 9e18);
INSERT INTO tailwater.sweep DEFAULT VALUES;

-- The forks of this shard's streams, whichever shards hold them. A row is saved with its fork. A shard that is restored
-- to a time before that loses the row too, which tells the fork that its source may now hold other data.
CREATE TABLE tailwater.forks (
    source_id     bigint NOT NULL,
    fork_id       bigint NOT NULL,
    fork_position bigint NOT NULL,
    PRIMARY KEY (source_id, fork_id)
);

-- Whoever may use the home's heads may use the shard in the same way.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT privilege_type, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl) WHERE oid = '"tailwater".streams'::regclass
        UNION SELECT 'ALL', relowner::regrole::text FROM pg_class WHERE oid = '"tailwater".streams'::regclass
    LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA :shard TO %2$s; GRANT %1$s ON ALL TABLES IN SCHEMA :shard TO %2$s',
                       granted.privilege_type, granted.role);
    END LOOP;
END $$;
