//! What only a database with shards needs. Citus places the shards, moves them, and commits what spans several.
//!
//! A node asks the coordinator where each shard is, and then talks to the workers. Each shard's tables are distributed
//! tables, so a statement that reaches the wrong worker still finds the right rows.
//!
//! No statement for a shard may have an INSERT within WITH, or a WITH before an INSERT. Citus would run it in parts, and send
//! their results to every server.

mod distribute;
pub(super) mod forks;
pub(super) mod links;
mod placement;
pub(super) mod spanning;
mod workers;

pub use distribute::distribute;
pub(super) use placement::Placement;
pub(super) use workers::{Worker, Workers};

pub(super) fn schema_of(shard: usize) -> String {
    format!("tailwater_{shard}")
}

/// SQL that was written for the home schema, for a shard's instead.
pub(super) fn in_shard(sql: &str, shard: usize) -> String {
    sql.replace("tailwater.", &format!("{}.", schema_of(shard)))
}
