//! Durable and ephemeral messages, windows, retention and rules, tested from outside.

/// SQLite, and two nodes on PostgreSQL. For tests that wait for a window or for upkeep.
macro_rules! on_sqlite_and_cluster {
    ($($test:ident),+ $(,)?) => {
        $(tailwater_conformance::on_setups!($test: sqlite Sqlite, cluster Cluster);)+
    };
}

mod check_config;
mod crash;
mod ephemeral;
mod forks;
mod kit;
mod precedence;
mod retention;
mod soak;
mod storage;
mod windows;
