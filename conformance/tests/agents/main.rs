//! What chats and agents need of the server: on both stores, across two nodes, and over data of every age.

/// SQLite, and two nodes on PostgreSQL.
macro_rules! on_sqlite_and_cluster {
    ($($test:ident),+ $(,)?) => {
        $(tailwater_conformance::on_setups!($test: sqlite Sqlite, cluster Cluster);)+
    };
}

mod access;
mod clients;
mod closing;
mod compression;
mod creating;
mod identity;
mod idle;
mod keys;
mod kit;
mod matching;
mod producers;
mod samples;
mod seeking;
mod sql;
mod times;
mod trimming;
