//! What the requests and the loops of subscriptions share.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep_until, timeout},
};

use super::{keys::seal_of, webhook::Courier};
use crate::{
    model::{
        Changes, StreamPath,
        subscription::{Ack, Proof, Seal, SubscriptionId},
    },
    streams::{failure::Failure, node::Node, read::Data, write::Writes},
};

/// Subscriptions that one round loads and saves together.
pub const BATCH: usize = 128;
pub const PATHS_PER_ROUND: usize = 256;
/// The least time between two rounds of a loop, in which work for the next one gathers.
pub const COALESCE: Duration = Duration::from_millis(10);
/// Past this, appends are left to the sweep.
const MAX_CHANGED: usize = 100_000;

pub struct Subscriptions {
    pub(super) node: Arc<Node>,
    pub(super) data: Arc<Data>,
    pub(super) writes: Arc<Writes>,
    /// Whether the store held any subscription when it was last asked. Until it does, nothing else runs.
    pub(super) in_use: AtomicBool,
    pub(super) changed: Changed,
    /// Rung when this node has made a subscription due.
    pub(super) due: Notify,
    /// Rung when subscriptions come into use, since appends just before that were not noted.
    pub(super) sweep: Notify,
    pub(super) pace: Pace,
    pub(super) courier: Courier,
    pub(super) seal: RwLock<Arc<Seal>>,
    pub(super) reports: mpsc::Sender<Report>,
}

impl Subscriptions {
    pub(super) fn new(
        node: &Arc<Node>,
        data: &Arc<Data>,
        writes: &Arc<Writes>,
    ) -> (Arc<Self>, mpsc::Receiver<Report>) {
        let (reports, receiver) = mpsc::channel(BATCH);
        let subscriptions = Self {
            node: node.clone(),
            data: data.clone(),
            writes: writes.clone(),
            in_use: AtomicBool::new(false),
            changed: Changed::default(),
            due: Notify::new(),
            sweep: Notify::new(),
            pace: Pace::new(node.config.limits.wakes_per_second),
            courier: Courier::new(node.config.allow_loopback_webhooks),
            seal: RwLock::new(seal_of(&node.config)),
            reports,
        };
        (Arc::new(subscriptions), receiver)
    }

    pub fn note(&self, changes: &Changes) {
        if self.in_use.load(Relaxed) {
            let appended = changes.streams.iter().filter(|change| !change.chunks.is_empty());
            self.changed.add(appended.map(|change| &change.head.spec.path));
        }
    }

    pub fn set_in_use(&self, in_use: bool) {
        if !self.in_use.swap(in_use, Relaxed) && in_use {
            self.sweep.notify_one();
        }
    }
}

/// What became of a wake that was sent.
pub struct Report {
    pub id: SubscriptionId,
    pub wake_id: String,
    pub outcome: Result<(), String>,
    /// If the receiver of a webhook answered `done`.
    pub finished: Option<(Proof, Vec<Ack>)>,
}

/// Streams to look at, each once and oldest first.
#[derive(Default)]
pub struct Changed {
    queue: Mutex<(VecDeque<StreamPath>, HashSet<StreamPath>)>,
    pub filled: Notify,
}

impl Changed {
    pub fn add<'a>(&self, paths: impl Iterator<Item = &'a StreamPath>) {
        let (order, members) = &mut *self.queue.lock();
        let was_empty = order.is_empty();
        for path in paths {
            if order.len() < MAX_CHANGED && !members.contains(path) {
                members.insert(path.clone());
                order.push_back(path.clone());
            }
        }
        if was_empty && !order.is_empty() {
            self.filled.notify_one();
        }
    }

    pub fn take(&self) -> Vec<StreamPath> {
        let (order, members) = &mut *self.queue.lock();
        order.drain(..order.len().min(PATHS_PER_ROUND)).inspect(|path| _ = members.remove(path)).collect()
    }
}

/// Keeps background work to a rate, so that it takes a bounded share from appends. Work is done first and
/// paid for afterwards, so a quiet server wakes at once and a busy one in larger, cheaper steps.
pub struct Pace {
    per_wake: Duration,
    free_at: Mutex<Instant>,
}

/// The costs of work, in wakes.
pub mod cost {
    pub const WAKE: f64 = 1.0;
    /// Reading a link or a head.
    pub const ROW: f64 = 0.1;
    /// Looking a path up in an index.
    pub const PATH: f64 = 0.02;
}

impl Pace {
    pub fn new(wakes_per_second: usize) -> Self {
        Self {
            per_wake: Duration::from_secs(1) / wakes_per_second as u32,
            free_at: Mutex::new(Instant::now()),
        }
    }

    pub async fn pay(&self, wakes: f64) {
        let (now, until);
        {
            let mut free_at = self.free_at.lock();
            now = Instant::now();
            *free_at = now.max(*free_at) + self.per_wake.mul_f64(wakes);
            until = *free_at;
        }
        sleep_until(until.max(now + COALESCE)).await;
    }
}

/// Runs one step of a loop. If it fails, what it left undone is still stored, and is found again.
pub async fn step<T>(
    subscriptions: &Subscriptions,
    what: &str,
    work: impl Future<Output = Result<T, Failure>>,
) -> Option<T> {
    let result =
        timeout(subscriptions.node.config.database_wait, work).await.unwrap_or(Err(Failure::Unavailable));
    if let Err(failure) = &result {
        tracing::debug!(%failure, "{what} failed and will be tried again");
        subscriptions.node.metrics.upkeep_failures.increment(1);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    result.ok()
}
