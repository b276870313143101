//! The statements of background work.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::{columns::Fields, error::Result};
use crate::model::{Change, Changes, Micros, Position, SECOND, StreamId, Task};

/// How long it is until each kind of work is due: not above zero if it is, and `None` if there is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Due {
    /// In the order of [`Task::ALL`]. Work that is more than 2 s away may be left out.
    pub tasks: [Option<Micros>; Task::ALL.len()],
    /// Due from when it began until it has ended.
    pub sweep: Option<Micros>,
    /// The fingerprint of the rules that the queue follows.
    pub rules: Option<i64>,
    pub garbage: Option<Micros>,
    pub orphans: Option<Micros>,
    pub ephemeral: Option<Micros>,
    pub receipts_and_keys: Option<Micros>,
    /// Changes whenever any node has changed a stream or a subscription.
    pub writes: i64,
    /// Changes whenever the database may have lost commits.
    pub boot: i64,
    pub published: Option<Micros>,
    pub subscription: Option<Micros>,
    /// Or links of deleted ones.
    pub has_subscriptions: bool,
}

fn until(row: &impl Fields, index: usize) -> Result<Option<Micros>> {
    let now = row.int(0)?;
    Ok(row.maybe_int(index)?.map(|time| time.saturating_sub(now)))
}

impl Due {
    /// The index of the column after those of [`Self::from_row`].
    pub(super) const AFTER: usize = 16;

    /// From the time, and then the fields in their order, with times in place of spans. It leaves out those of
    /// [`Self::with_home`].
    pub(super) fn from_row(row: &impl Fields) -> Result<Self> {
        let until = |index| until(row, index);
        Ok(Self {
            tasks: [until(1)?, until(2)?, until(3)?, until(4)?, until(5)?, until(6)?, until(7)?],
            sweep: until(8)?,
            rules: row.maybe_int(9)?,
            garbage: until(10)?,
            orphans: until(11)?,
            ephemeral: until(12)?,
            receipts_and_keys: until(13)?,
            writes: row.int(14)?,
            boot: row.int(15)?,
            ..Self::default()
        })
    }

    /// Adds the three fields about the outbox and subscriptions, from the columns that begin at `first`.
    pub(super) fn with_home(self, row: &impl Fields, first: usize) -> Result<Self> {
        let (published, subscription) = (until(row, first)?, until(row, first + 1)?);
        Ok(Self { published, subscription, has_subscriptions: row.flag(first + 2)?, ..self })
    }

    pub fn of(&self, task: Task) -> Option<Micros> {
        self.tasks[task as usize]
    }
}

/// A claim on data that waits to be freed: the rows and segments of `stream` that end at or before `position`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Garbage {
    pub stream: StreamId,
    pub position: Position,
    /// Those before this have been dealt with.
    pub freed_to: Position,
    /// The end of the lease. Each step replaces it, and does nothing unless it finds the one before. So a
    /// step fails once another node has the entry, or a crash or a restore has undone an earlier step.
    pub lease: Micros,
}

impl Garbage {
    /// The position of an entry for a stream whose head is gone.
    pub const WHOLE_STREAM: Position = Position::MAX;
    /// How long a claim, or a step, keeps others from an entry.
    pub(super) const LEASE: Micros = 5 * SECOND;
    /// How long an entry whose rows a fork still reads is put off, unless a change to the forks wakes it.
    pub(super) const PUT_OFF: Micros = 86_400 * SECOND;

    /// A segment takes about as long to free as so many rows.
    pub(super) const ROWS_PER_SEGMENT: usize = 32;

    /// The entries that a batch adds: each a stream, and the range in which it has rows to free.
    pub(super) fn left_by(changes: &Changes) -> Vec<(StreamId, Range<Position>)> {
        let removed = changes.removed.iter().map(|stream| (*stream, 0..Self::WHOLE_STREAM));
        removed.chain(changes.rows(Change::trimmed)).collect()
    }

    /// From `stream_id, position, freed_to, due_at`.
    pub(super) fn from_row(row: &impl Fields) -> Result<Self> {
        Ok(Self { stream: row.int(0)?, position: row.int(1)?, freed_to: row.int(2)?, lease: row.int(3)? })
    }
}

/// Background work, in steps of at most `limit` rows. Every node may run any of it at any time.
#[async_trait]
pub trait Upkeep {
    /// One cheap statement, which is all that an idle node asks.
    async fn due(&self) -> Result<Due>;

    /// Entries that have been due for `grace`, each with whether its stream has forks.
    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, bool)>>;

    /// For each claim, frees up to `each` rows that lie wholly within the range beside it, and some such segments, and
    /// producers and keys too if the whole stream goes. The objects of freed segments are noted under the stream's
    /// path, and queued for the next multiple of `look_every`. Returns the claims that were not lost, renewed: `freed_to` is the end of the range once nothing is left.
    async fn free(
        &self,
        claims: &[(Garbage, Range<Position>)],
        each: usize,
        look_every: Micros,
    ) -> Result<Vec<Garbage>>;

    /// Ends the leases, so that the entries can be claimed at once with this `grace`.
    async fn give_up_garbage(&self, claims: &[Garbage], grace: Micros) -> Result<()>;

    /// Removes the entries, and all else that is kept about those of their streams that have gone.
    async fn finish_garbage(&self, claims: &[Garbage]) -> Result<()>;

    /// Keeps the entry for a later pass from the stream's beginning, in place of earlier ones that were put off.
    async fn put_off_garbage(&self, claim: &Garbage) -> Result<()>;

    /// Goes on with a search, if one is due, for rows that should have been freed, and queues them as garbage.
    /// Returns how many of the next `limit` streams had any.
    async fn find_orphans(&self, _limit: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Frees receipts that are too old to be asked for, and idempotency keys that have expired. Returns the larger count.
    async fn free_receipts_and_keys(&self, limit: usize) -> Result<usize>;

    /// The stream's bytes that its forks, at any depth, can read: the `limit` ranges that start first, in
    /// order. They may overlap.
    async fn inherited_ranges(&self, stream: StreamId, limit: usize) -> Result<Vec<Range<Position>>>;

    /// Producers of each stream that were last used before the time paired with it, in the order of the streams
    /// and then of their ids. Those of the first stream begin past the id `after`.
    async fn idle_producers(
        &self,
        cutoffs: &[(StreamId, Micros)],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(StreamId, Bytes)>>;

    /// Frees ephemeral rows that are too old, and rows of `streams` that are past the size of their window or
    /// whose stream is gone. Returns how many.
    async fn free_ephemeral(&self, streams: &[StreamId], limit: usize) -> Result<usize>;
}

/// From `stream_id, id`.
pub(super) fn producer_key(row: &impl Fields) -> Result<(StreamId, Bytes)> {
    Ok((row.int(0)?, Bytes::copy_from_slice(row.blob(1)?)))
}
