
-- Always empty: see server/src/store/postgres/shards/spanning.rs. Nodes take its presence to mean that Citus has the shards.
CREATE TABLE tailwater.two_phase_commit (id bigint PRIMARY KEY);
GRANT DELETE ON tailwater.two_phase_commit TO PUBLIC;
SELECT citus_add_local_table_to_metadata('tailwater.two_phase_commit');
