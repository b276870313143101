//! The statements about all streams under a prefix, by which they are erased.

use async_trait::async_trait;

use super::{columns::Fields, error::Result};
use crate::model::{Micros, Prefix, StreamId, StreamPath, Usage};

/// An erasure that is under way.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Erasure {
    pub id: i64,
    /// Streams that were created later stay. A repeated request moves it.
    pub requested_at: Micros,
    pub with_forks: bool,
    pub prefix: Prefix,
    /// The path from which it looks for more streams.
    pub resume_at: String,
    /// With shards, `requested_at` on the clock of each.
    pub cutoffs: Vec<Micros>,
}

impl Erasure {
    /// By when a stream of the shard must have been created to count. Without an erasure, all do.
    pub(super) fn cutoff(erasure: Option<&Self>, shard: usize) -> Micros {
        erasure.map_or(Micros::MAX, |it| it.cutoffs.get(shard).copied().unwrap_or(it.requested_at))
    }
}

/// What is left under a prefix of streams that have been deleted or trimmed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Leftovers {
    pub is_being_erased: bool,
    /// Streams whose data is about to be freed.
    pub freeing: i64,
    /// Objects in use that still hold some of it.
    pub objects: i64,
}

/// Forks outside a prefix, at any depth, of the streams under it. Even one that reads none of their data keeps their heads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Forks {
    pub first: Vec<(StreamId, StreamPath)>,
    pub count: i64,
}

#[async_trait]
pub trait Tenants {
    /// Durable. Records and queues the erasure, and drops the messages that wait in the outbox for its streams.
    async fn begin_erasure(&self, prefix: &Prefix, with_forks: bool) -> Result<()>;

    async fn erasures(&self, ids: &[i64]) -> Result<Vec<Erasure>>;

    /// Its next streams in order, but for those that are kept only for their forks.
    async fn streams_to_erase(&self, erasure: &Erasure, limit: usize) -> Result<Vec<(StreamId, StreamPath)>>;

    /// With `None`, ends it. Does nothing if it has been requested again since it was read.
    async fn advance_erasure(&self, erasure: &Erasure, resume_at: Option<&str>) -> Result<()>;

    /// With an erasure, only of the streams that it is for.
    async fn forks_outside(&self, prefix: &Prefix, erasure: Option<&Erasure>, limit: usize) -> Result<Forks>;

    /// Drops up to `limit` published messages that its streams refused, if the store has any. Returns how many.
    async fn erase_failures(&self, _erasure: &Erasure, _limit: usize) -> Result<usize> {
        Ok(0)
    }

    /// With an erasure, counts only the garbage of the streams that it is for.
    async fn leftovers(&self, prefix: &Prefix, erasure: Option<&Erasure>) -> Result<Leftovers>;

    /// Marks and queues the objects that still hold freed data of the prefix.
    async fn rewrite_objects(&self, prefix: &Prefix) -> Result<()>;
}

pub(super) fn usage(row: &impl Fields) -> Result<Usage> {
    Ok(Usage { streams: row.int(0)?, bytes: row.int(1)? })
}

/// From the columns of `erasures`.
pub(super) fn erasure(row: &impl Fields) -> Result<Erasure> {
    Ok(Erasure {
        id: row.int(0)?,
        requested_at: row.int(1)?,
        with_forks: row.flag(2)?,
        prefix: Prefix::stored(row.text(3)?),
        resume_at: row.text(4)?.into(),
        cutoffs: Vec::new(),
    })
}

/// From `id, path`.
pub(super) fn stream(row: &impl Fields) -> Result<(StreamId, StreamPath)> {
    Ok((row.int(0)?, StreamPath::stored(row.text(1)?)))
}

/// From `id, path` and the count.
pub(super) fn forks(rows: &[impl Fields]) -> Result<Forks> {
    Ok(Forks {
        first: rows.iter().map(stream).collect::<Result<_>>()?,
        count: rows.first().map_or(Ok(0), |row| row.int(2))?,
    })
}
