//! The narrow interface to a database. A store loads and saves; it decides nothing.

mod bucket;
mod columns;
#[cfg(test)]
mod contract;
mod copy;
mod error;
mod objects;
mod outbox;
pub mod postgres;
mod queue;
mod schema;
mod segments;
mod shard;
mod shards;
pub mod sqlite;
mod subscriptions;
mod tenants;
mod upkeep;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
pub use bucket::{Bucket, BucketError};
pub use columns::{NewRows, Snapshot};
pub use copy::{Progress, copy};
pub use error::{OpenError, Result, StoreError};
pub use objects::Objects;
pub use outbox::{Outbox, PublishLimits, Published, Waiting};
pub use queue::{Claim, Queue};
pub use segments::{Located, Packed, Segments, Stored, StoredBytes};
pub use shard::{Shard, WorkerState};
pub use shards::{LiveHeads, Reach, Shards};
pub use subscriptions::Subscriptions;
pub use tenants::{Erasure, Forks, Leftovers, Tenants};
pub use upkeep::{Due, Garbage, Upkeep};
pub use writer::{Loaded, Lock, Receipt, Writer};

use crate::model::StreamId;

/// What belongs to no one stream, and the way to the shards, which have the rest.
///
/// Every method is one short statement or a few, and safe to repeat.
#[async_trait]
pub trait Store: Subscriptions + Tenants + Send + Sync {
    /// Where the data is, for people. Holds no secret.
    fn describe(&self) -> String;

    fn shards(self: Arc<Self>) -> Shards;

    /// The servers that hold the shards, if the store has shards.
    fn workers(&self) -> Vec<WorkerState> {
        Vec::new()
    }

    /// Succeeds if the database answers and takes writes.
    async fn ping(&self) -> Result<()>;

    /// The way to other nodes, if the store can have any.
    fn peers(&self) -> Option<&dyn Peers>;

    /// The messages published from SQL, if the store takes any.
    fn outbox(&self) -> Option<&dyn Outbox> {
        None
    }

    fn pool_use(&self) -> PoolUse;

    async fn close(&self);
}

#[derive(Debug, Clone, Copy)]
pub struct PoolUse {
    pub open: usize,
    pub idle: usize,
}

/// Hints between nodes. Any of them may be lost.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Tells other nodes, soon, that these streams have changed.
    fn announce(&self, streams: &mut dyn Iterator<Item = StreamId>);

    /// Tells other nodes that this one now has live readers, and wants hints.
    fn ask_for_hints(&self);

    fn hints_arrive(&self) -> bool;

    /// Tells other nodes, soon, that a tenant has grown. Tenants go by a hash, which several may share.
    fn announce_growth(&self, tenant: u16);

    /// A number that changes whenever another node announces that, or may have. `None` while no hints arrive.
    fn growth_heard(&self, tenant: u16) -> Option<u32>;

    /// Sends and receives hints, and frees heads that a frozen node holds. Never returns.
    async fn run(&self, watcher: Arc<dyn Watcher>);
}

/// The receiver of hints.
pub trait Watcher: Send + Sync {
    fn has_readers(&self) -> bool;
    fn changed(&self, stream: StreamId);
    /// Hints may have been missed.
    fn check_all(&self);
}
