//! The smaller kinds of background work, and what all kinds share.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use foldhash::HashSet;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{retention::PutOff, turn::Turn};
use crate::{
    model::{Changes, Head, Op, Policy, StreamId, Window},
    store::{Due, Shard},
    streams::{failure::Failure, node::Node, read::Data, write::Writes},
};

pub(super) const STREAMS_PER_STEP: usize = 512;
pub(super) const ROWS_PER_STEP: usize = 2000;
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// Past this many streams, ephemeral rows that overflow their window are freed only when they are too old.
const MAX_OVERFLOWING: usize = 100_000;

/// Whether a step has left work, so that another should follow at once.
pub(super) type HasMore = bool;

/// The work on one shard, or on the home schema.
pub struct Upkeep {
    pub shard: usize,
    pub(super) store: Arc<dyn Shard>,
    pub(super) node: Arc<Node>,
    pub(super) data: Arc<Data>,
    pub(super) writes: Arc<Writes>,
    /// The fingerprint of this node's rules.
    pub(super) rules: i64,
    pub(super) polls_under_other_rules: AtomicU64,
    /// Whether this node has written the database's marker in the bucket.
    pub(super) has_marked: AtomicBool,
    pub(super) trims_put_off: Arc<PutOff>,
    /// Streams to which this node has just written ephemeral data, whose windows may be over their size.
    written: Mutex<HashSet<StreamId>>,
    /// Earlier groups of those, each with the time when its rows stop being safe from the size of the window.
    waiting: Mutex<VecDeque<(Instant, Vec<StreamId>)>>,
}

pub(super) async fn reap(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let mut reaping = Vec::new();
    for head in upkeep.store.heads_by_id(&turn.ids).await?.heads {
        match head.expiry_due(turn.now) {
            Some(due_at) if due_at <= turn.now => {
                // A stream that is only closed still has its deadline, whose entry may be among those claimed.
                turn.again(head.id(), head.deadline.filter(|deadline| *deadline > turn.now));
                reaping
                    .push(async move { (head.id(), upkeep.writes.submit(&head.spec.path, Op::Reap).await) });
            }
            later => turn.again(head.id(), later),
        }
    }
    for (stream, result) in join_all(reaping).await {
        result.inspect_err(|failure| turn.failed(stream, failure)).ok();
    }
    Ok(())
}

impl Upkeep {
    pub(super) fn new(
        shard: usize,
        node: &Arc<Node>,
        data: &Arc<Data>,
        writes: &Arc<Writes>,
        trims_put_off: Arc<PutOff>,
    ) -> Self {
        let (polls_under_other_rules, has_marked, written, waiting) = Default::default();
        let (rules, node, data, writes) = (
            node.config.rules.fingerprint(node.bucket.is_some()),
            node.clone(),
            data.clone(),
            writes.clone(),
        );
        Self {
            shard,
            store: node.shards.with_home[shard].clone(),
            node,
            data,
            writes,
            rules,
            polls_under_other_rules,
            has_marked,
            trims_put_off,
            written,
            waiting,
        }
    }

    pub(super) fn due(&self) -> Due {
        self.node.due(self.shard)
    }

    pub(super) fn policy(&self, head: &Head) -> &Policy {
        self.node.config.rules.policy(&head.spec.path)
    }

    pub(super) async fn free_receipts_and_keys(&self) -> Result<HasMore, Failure> {
        Ok(self.store.free_receipts_and_keys(ROWS_PER_STEP).await? == ROWS_PER_STEP)
    }

    pub fn note(&self, changes: &Changes) {
        let mut written = changes.streams.iter().filter(|change| !change.ephemeral.is_empty()).peekable();
        if written.peek().is_some() {
            let mut streams = self.written.lock();
            let room = MAX_OVERFLOWING.saturating_sub(streams.len());
            streams.extend(written.map(|change| change.head.id()).take(room));
        }
    }

    pub(super) fn has_full_windows(&self) -> bool {
        !self.written.lock().is_empty() || !self.waiting.lock().is_empty()
    }

    fn take_full_windows(&self) -> Vec<StreamId> {
        let written: Vec<_> = self.written.lock().drain().collect();
        let (mut waiting, now) = (self.waiting.lock(), Instant::now());
        waiting.extend((!written.is_empty()).then_some((now + Window::MIN_AGE, written)));
        std::iter::from_fn(|| waiting.pop_front_if(|(at, _)| *at <= now)).flat_map(|(_, due)| due).collect()
    }

    pub(super) async fn free_ephemeral(&self) -> Result<HasMore, Failure> {
        let due = self.take_full_windows();
        for group in due.chunks(STREAMS_PER_STEP).chain(due.is_empty().then_some(&[][..])) {
            while self.store.free_ephemeral(group, ROWS_PER_STEP).await? >= ROWS_PER_STEP {
                tokio::task::yield_now().await;
            }
        }
        Ok(false)
    }
}
