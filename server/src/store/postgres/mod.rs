//! The deployed store: PostgreSQL 15 or later, shared by any number of nodes.
//!
//! Statements of more than a line or two are in `sql/`. The view and the functions that they name are in
//! `migrations/postgres`. All that is needed only with shards is in `shards/`.

mod connect;
mod export;
mod hints;
mod import;
mod listener;
mod objects;
mod outbox;
mod peers;
#[cfg(test)]
mod plans;
mod pool;
mod queue;
mod reads;
mod safety;
mod segments;
mod shard;
mod shards;
mod shared;
mod start;
mod statements;
mod subscriptions;
mod tenants;
mod upkeep;
mod url;
mod watchdog;
mod writer;

pub(super) use export::Export;
pub(super) use import::Import;
pub use shards::distribute;
pub use shared::{Postgres, Settings};
