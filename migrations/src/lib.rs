//! The database schemas of the Tailwater server, embedded so that its package builds on its own.
//!
//! This crate is a part of the server and has no stable interface. A released script is never edited:
//! databases record its checksum.

/// One step of a schema.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Script {
    /// Steps run in ascending order, each once.
    pub version: i64,
    pub description: &'static str,
    pub sql: &'static str,
}

pub const POSTGRES: &[Script] = &[
    Script { version: 1, description: "initial", sql: include_str!("../postgres/0001_initial.sql") },
    Script {
        version: 2,
        description: "production",
        sql: concat!(
            include_str!("../postgres/0002_production/tables.sql"),
            include_str!("../postgres/0002_production/load.sql"),
            include_str!("../postgres/0002_production/save.sql"),
            include_str!("../postgres/0002_production/outbox.sql"),
            include_str!("../postgres/0002_production/stored.sql"),
            include_str!("../postgres/0002_production/read.sql")
        ),
    },
];

/// Makes the schema `:shard`, with tables like those that [`POSTGRES`] has left. A later migration that changes those
/// tables, or the functions below, must change them in each shard too.
pub const SHARD_TABLES: &str = include_str!("../postgres/shards/tables.sql");

pub const SHARD_FUNCTIONS: &str = concat!(
    include_str!("../postgres/0002_production/load.sql"),
    include_str!("../postgres/0002_production/save.sql"),
    include_str!("../postgres/0002_production/stored.sql"),
    include_str!("../postgres/shards/functions.sql")
);

/// Puts `:count` shards to use.
pub const SHARDED_HOME: &str = include_str!("../postgres/shards/home.sql");

pub const SQLITE: &[Script] = &[
    Script { version: 1, description: "initial", sql: include_str!("../sqlite/0001_initial.sql") },
    Script { version: 2, description: "production", sql: include_str!("../sqlite/0002_production.sql") },
];
pub const SHARDED_HOME_ON_CITUS: &str = include_str!("../postgres/shards/home_on_citus.sql");
