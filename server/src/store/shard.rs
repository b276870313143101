//! The interface to one shard: its streams, and the background work on them. A store without shards is one shard.

use std::{ops::Range, time::Duration};

use async_trait::async_trait;

use super::{Located, NewRows, Objects, Queue, Result, Segments, Snapshot, Stored, Upkeep, Writer};
use crate::model::{EphemeralRow, Head, Micros, Point, Position, StreamId, StreamPath, Usage};

/// Paths and ids must be those of this shard. Its clock and its boot are its own.
#[async_trait]
pub trait Shard: Upkeep + Queue + Segments + Objects + Send + Sync {
    fn writer(&self) -> Box<dyn Writer>;

    /// One that locks, and whose batches may also change the outbox and the streams of other shards.
    /// `None` if [`Self::writer`] can do that.
    fn spanning_writer(&self) -> Option<Box<dyn Writer>> {
        None
    }

    /// The same for all shards that are on one server at present: the number of the first of them.
    fn server(&self) -> usize {
        0
    }

    /// Returns once the shard's worker is found not to answer, or at once if it has been.
    async fn until_down(&self) {
        std::future::pending().await
    }

    /// Whether its worker is down, or has had a save in hand for seconds.
    fn is_stalled(&self) -> bool {
        false
    }

    async fn until_stalled(&self) {
        std::future::pending().await
    }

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

    /// The paths of streams, in order, those that have ended included.
    async fn paths(&self, range: Range<&str>, limit: usize) -> Result<Vec<StreamPath>>;

    /// Of the streams in these ranges of paths. Each byte counts for the stream that it was appended to, for as long as
    /// that stream or a fork can read it.
    async fn usage(&self, ranges: &[Range<String>]) -> Result<Usage>;

    /// Whether the source is still as its fork knew it. It is not if its shard was restored to a time before the fork.
    /// Asked only about a fork in another shard.
    async fn knows_fork(&self, _source: StreamId, _fork: StreamId) -> Result<bool> {
        Ok(true)
    }
}

/// What a node knows of a server that holds shards.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkerState {
    /// Its `nodeid` in Citus.
    pub id: i64,
    pub shards: usize,
    pub is_up: bool,
    /// The longest that it has lately taken over a save or a probe.
    pub delay: Duration,
}
