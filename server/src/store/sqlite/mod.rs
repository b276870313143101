//! The embedded store: one node, and one SQLite file in a locked directory.

mod export;
mod objects;
mod open;
mod queue;
mod reads;
mod segments;
mod shared;
mod subscriptions;
mod tenants;
mod upkeep;
mod windows;
mod writer;

pub(super) use export::Export;
pub use shared::Sqlite;
