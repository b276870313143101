//! The queue of background work, which all nodes share.

use async_trait::async_trait;

use super::{columns::Fields, error::Result};
use crate::model::{Micros, Task, Work};

/// Entries that one node has taken.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Claim {
    /// Other nodes may take them from then on.
    pub until: Micros,
    pub entries: Vec<Work>,
}

impl Claim {
    /// From `id, due_at, lease`.
    pub(super) fn from_rows(task: Task, rows: &[impl Fields]) -> Result<Self> {
        let entries = rows.iter().map(|row| Ok(Work { id: row.int(0)?, task, due_at: row.int(1)? }));
        Ok(Self {
            until: rows.first().map_or(Ok(0), |row| row.int(2))?,
            entries: entries.collect::<Result<_>>()?,
        })
    }
}

#[async_trait]
pub trait Queue {
    /// Takes up to `limit` of the entries that have been due longest, for `lease`, with all the task's other entries for
    /// the same ids. Takes none for an id that another node is at, and none at all unless the queue follows `rules`.
    async fn claim(&self, task: Task, rules: i64, limit: usize, lease: Micros) -> Result<Claim>;

    /// Adds entries. One that is there already ceases to be claimed, and so outlasts [`Queue::finish`].
    async fn schedule(&self, entries: &[Work]) -> Result<()>;

    /// Removes those entries that are still claimed.
    async fn finish(&self, claim: &Claim) -> Result<()>;

    /// Makes the queue follow `rules` and begins a sweep, if it has followed others for at least `turn`.
    async fn adopt_rules(&self, rules: i64, turn: Micros) -> Result<bool>;

    /// Queues the next `limit` streams of a sweep for packing, and for expiry if they have a deadline.
    /// Returns whether there was a sweep to go on with.
    async fn sweep(&self, limit: usize) -> Result<bool>;
}
