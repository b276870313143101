//! One step of a task in the queue: claim the entries that are due, do the work, and queue the next look at each.

use std::time::Instant;

use foldhash::HashSet;

use super::steps::{HasMore, STEP_TIMEOUT, Upkeep};
use crate::{
    model::{Micros, SECOND, Task, Work, micros},
    store::Claim,
    streams::failure::Failure,
};

/// How long a killed node's streams wait for another, and a stream whose work has failed for the next try.
const LEASE: Micros = 10 * SECOND;

pub(super) struct Taken {
    /// How many entries were claimed.
    pub count: usize,
    pub has_more: HasMore,
}

/// An id that nothing is said of is done with, and leaves the queue.
pub(super) struct Turn {
    task: Task,
    /// The database's time at the claim.
    pub now: Micros,
    pub ids: Vec<i64>,
    claim: Claim,
    next: Vec<Work>,
    unfinished: HashSet<i64>,
    failed: HashSet<i64>,
}

impl Turn {
    /// Queues this task again, if there is a time.
    pub fn again(&mut self, id: i64, due_at: Option<Micros>) {
        self.also(id, self.task, due_at);
    }

    pub fn also(&mut self, id: i64, task: Task, due_at: Option<Micros>) {
        self.next.extend(due_at.map(|due_at| Work { id, task, due_at }));
    }

    /// Keeps its place in the queue, and so its lag. The next step follows at once.
    pub fn unfinished(&mut self, id: i64) {
        self.unfinished.insert(id);
    }

    /// Stays claimed until the lease ends, so that it holds up no other.
    pub fn failed(&mut self, id: i64, failure: &Failure) {
        tracing::debug!(id, %failure, task = ?self.task, "background work failed and will be tried again");
        self.failed.insert(id);
    }
}

impl Upkeep {
    /// Has `work` done for up to `limit` entries.
    pub(super) async fn take_turn(
        &self,
        task: Task,
        limit: usize,
        work: impl AsyncFnOnce(&Self, &mut Turn) -> Result<(), Failure>,
    ) -> Result<Taken, Failure> {
        let store = &*self.store;
        let lease =
            if matches!(task, Task::Archiving | Task::Objects) { micros(STEP_TIMEOUT) } else { LEASE };
        let claim = store.claim(task, self.rules, limit, lease).await?;
        if claim.entries.is_empty() {
            return Ok(Taken { count: 0, has_more: false });
        }
        let ids = HashSet::from_iter(claim.entries.iter().map(|entry| entry.id)).into_iter().collect();
        let (claimed_at, (next, unfinished, failed)) = (Instant::now(), Default::default());
        let mut turn = Turn { task, now: claim.until - lease, ids, claim, next, unfinished, failed };
        if let Err(failure) = work(self, &mut turn).await {
            // No entry is at fault, so none need wait.
            if matches!(failure, Failure::Archive(_)) {
                store.schedule(&turn.claim.entries).await?;
            }
            return Err(failure);
        }

        // Not in the past, where a search of the queue may no longer look.
        let now = turn.now + micros(claimed_at.elapsed());
        let Turn { mut claim, mut next, unfinished, failed, .. } = turn;
        next.iter_mut().for_each(|entry| entry.due_at = entry.due_at.max(now));
        let keeps_its_entries = |id| failed.contains(id) || unfinished.contains(id);
        next = Vec::from_iter(
            next.iter().filter(|entry| entry.task != task || !keeps_its_entries(&entry.id)).copied(),
        );
        let count = claim.entries.len();
        self.node.metrics.upkeep_failures.increment(failed.len() as u64);
        claim.entries.retain(|entry| !failed.contains(&entry.id));
        next.extend(claim.entries.iter().filter(|entry| unfinished.contains(&entry.id)));
        if !next.is_empty() {
            store.schedule(&next).await?;
        }
        store.finish(&claim).await?;
        Ok(Taken { count, has_more: count >= limit || unfinished.difference(&failed).next().is_some() })
    }
}
