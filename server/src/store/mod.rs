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
pub mod sqlite;
mod subscriptions;
mod tenants;
mod upkeep;
mod writer;

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
pub use bucket::{Bucket, BucketError};
pub use columns::{NewRows, Snapshot};
pub use copy::{Progress, copy};
pub use error::{OpenError, Result, StoreError};
pub use objects::Objects;
pub use outbox::{Outbox, PublishLimits, Published, Waiting};
pub use queue::{Claim, Queue};
pub use segments::{Located, Packed, Segments, Stored, StoredBytes};
pub use subscriptions::Subscriptions;
pub use tenants::{Erasure, Forks, Leftovers, Tenants};
pub use upkeep::{Due, Garbage, Upkeep};
pub use writer::{Loaded, Lock, Receipt, Writer};

use crate::model::{EphemeralRow, Head, Micros, Point, Position, StreamId, StreamPath};

/// Every method is one short statement or a few, and safe to repeat.
#[async_trait]
pub trait Store: Upkeep + Queue + Segments + Objects + Subscriptions + Tenants + Send + Sync {
    /// Where the data is, for people. Holds no secret.
    fn describe(&self) -> String;

    fn writer(&self) -> Box<dyn Writer>;

    /// Succeeds if the database answers and takes writes.
    async fn ping(&self) -> Result<()>;

    /// The present [`crate::model::Moment::boot`].
    async fn boot(&self) -> Result<i64>;

    /// Which of these streams once had the token in their history, each with the last position that it covered.
    async fn old_token(&self, token: u64, streams: &[StreamId]) -> Result<Vec<(StreamId, Position)>>;

    async fn heads(&self, paths: &[StreamPath]) -> Result<Snapshot>;

    async fn heads_by_id(&self, streams: &[StreamId]) -> Result<Snapshot>;

    /// Up to `limit` heads whose paths are `from` or later, in the order of their bytes.
    async fn scan(&self, from: &str, limit: usize) -> Result<Snapshot>;

    async fn path_of(&self, stream: StreamId) -> Result<Option<StreamPath>>;

    /// For each of these streams that exists, what follows the position beside it: a few rows that end within
    /// `max_bytes`. Also returns the database's time.
    async fn new_rows(
        &self,
        tails: &[(StreamId, Position)],
        max_bytes: i64,
    ) -> Result<(Micros, Vec<NewRows>)>;

    /// For each stream and position, the stream's own segment that holds it, or else its last own row that starts at or
    /// before it.
    async fn locate(&self, places: &[(StreamId, Position)]) -> Result<Vec<Option<Located>>>;

    /// The stream's own data from the start of `range`: some or all of the range, or nothing if it has been freed.
    async fn read(&self, stream: StreamId, range: Range<Position>) -> Result<Stored>;

    /// The ephemeral rows between `after` and the head's tail that are still in their window, oldest
    /// first. Stops at `max_rows`, or after the row that reaches `max_bytes`.
    async fn ephemeral(
        &self,
        head: &Head,
        after: Point,
        max_bytes: i64,
        max_rows: usize,
    ) -> Result<Vec<EphemeralRow>>;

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
