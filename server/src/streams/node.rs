//! What all the parts of [`super::Streams`] share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Config,
    model::{Micros, micros},
    store::{Bucket, Due, Shards, Store, StoreError},
    telemetry::Metrics,
};

/// How often the store is asked what is due.
pub const POLL: Duration = Duration::from_secs(1);
/// A statement that takes longer counts as an outage.
const STALL: Duration = Duration::from_secs(2);

pub struct Node {
    pub store: Arc<dyn Store>,
    pub shards: Shards,
    pub bucket: Option<Arc<Bucket>>,
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    /// As of the last poll of each of [`Shards::with_home`].
    pub due: Vec<watch::Sender<Due>>,
    /// When the node started, or last found that a shard's writes could not be stored.
    last_outage: Vec<Mutex<Instant>>,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Node {
    pub fn new(
        store: Arc<dyn Store>,
        bucket: Option<Bucket>,
        config: Arc<Config>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let (shards, bucket, (tasks, stopping)) =
            (store.clone().shards(), bucket.map(Arc::new), Default::default());
        let (due, last_outage) =
            shards.with_home.iter().map(|_| (watch::Sender::default(), Mutex::new(Instant::now()))).unzip();
        Arc::new(Self { store, shards, bucket, config, metrics, due, last_outage, tasks, stopping })
    }

    /// Told how each call to the store ended that should have been quick.
    pub fn note_outage<T>(&self, shard: usize, started: Instant, result: &Result<T, StoreError>) {
        let is_away = matches!(
            result,
            Err(StoreError::Unavailable(_)
                | StoreError::ReadOnly(_)
                | StoreError::NoSlots(_)
                | StoreError::DiskFull(_))
        );
        if is_away || started.elapsed() > STALL {
            *self.last_outage[shard].lock() = Instant::now();
        }
    }

    pub fn writable_for(&self, shard: usize) -> Micros {
        micros(self.last_outage[shard].lock().elapsed())
    }

    /// Runs a task until the node stops. Every task is safe to cut short at any point, as a crash would.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or the wrappers would hold three copies of it, for each stream that has readers.
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(Box::pin(task)));
    }

    pub async fn stop_tasks(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// The index of the schema that has the subscriptions and the outbox.
    pub fn home(&self) -> usize {
        self.due.len() - 1
    }

    pub fn due(&self, shard: usize) -> Due {
        *self.due[shard].borrow()
    }

    /// Changes whenever any node has changed a stream or a subscription, and when a worker comes back.
    pub fn writes(&self) -> i64 {
        let of_shard = |shard| if self.shards.is_stalled(shard) { 0 } else { self.due(shard).writes };
        (0..self.due.len()).map(of_shard).fold(0, i64::wrapping_add)
    }

    /// Returns when work is due. `how_soon` is shown each poll from the next one on.
    pub async fn until_due(&self, shard: usize, how_soon: impl Fn(&Due) -> Option<Micros>) {
        let mut polls = self.due[shard].subscribe();
        while polls.changed().await.is_ok() {
            let due = *polls.borrow();
            let wait = how_soon(&due);
            if let Some(wait) = wait.filter(|wait| *wait < micros(POLL)) {
                return sleep(Duration::from_micros(wait.max(0) as u64)).await;
            }
        }
    }
}
