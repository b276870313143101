//! The part of a store that loads heads for a batch and saves what was decided.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::error::Result;
use crate::model::{Changes, Digest, Head, Micros, Moment, ProducerState, StreamId, StreamPath, UsedKey};

/// Whether a load begins a transaction that holds the heads, and what it does about one that another holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    None,
    /// Fails with [`super::StoreError::Contended`] after this long.
    Wait(Duration),
    SkipBusy,
}

#[derive(Debug)]
pub struct Loaded {
    pub moment: Moment,
    /// See [`crate::model::Batch::other_clocks`].
    pub other_clocks: Vec<(usize, Micros)>,
    pub heads: Vec<Head>,
    /// Paths that exist but were skipped. A path in neither list is free.
    pub busy: Vec<StreamPath>,
    /// Whether commits wait for a standby. What was read may then not have reached it yet: PostgreSQL shows
    /// a commit whose wait was cut short, as by a restart. A later commit that is flushed vouches for it.
    pub has_standby: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The database's time, if the save read it.
    pub now: Option<Micros>,
    /// Streams of which nothing was saved, because they were no longer as they had been loaded.
    pub missed: Vec<StreamId>,
}

/// Saves batches, one at a time. A call that fails or is dropped ends the open transaction, unless it leaves the
/// writer in doubt.
#[async_trait]
pub trait Writer: Send {
    /// A lock lasts until [`Writer::save`].
    async fn load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded>;

    /// The rows in the table of producers that have these keys. Their streams must be locked.
    async fn producers(
        &mut self,
        keys: &[(StreamId, Bytes)],
    ) -> Result<Vec<(StreamId, Bytes, ProducerState)>>;

    /// Those of these idempotency keys that are stored, expired or not. Their streams must be locked.
    async fn keys(&mut self, names: &[(StreamId, Digest)]) -> Result<Vec<(StreamId, UsedKey)>>;

    /// Commits. Without a lock, it skips each stream that has moved on or is busy, and saves only heads and data.
    /// Under lock it saves everything or fails.
    ///
    /// Even without changes, `must_flush` makes it wait until all earlier commits are as safe as the database is set
    /// to make them.
    async fn save(&mut self, changes: &Changes) -> Result<Receipt>;

    /// Whether the last save was cut, so that it may have taken effect.
    fn in_doubt(&self) -> bool;

    /// Makes sure that the batch in doubt can no longer commit, and returns its receipt if it had, and is as
    /// safe as any other commit.
    async fn settle(&mut self) -> Result<Option<Receipt>>;
}
