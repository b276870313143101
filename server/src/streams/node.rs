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
    store::{Bucket, Due, Store, StoreError},
    telemetry::Metrics,
};

/// How often the store is asked what is due.
pub const POLL: Duration = Duration::from_secs(1);
/// A statement that takes longer counts as an outage.
const STALL: Duration = Duration::from_secs(2);

pub struct Node {
    pub store: Arc<dyn Store>,
    pub bucket: Option<Arc<Bucket>>,
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    /// As of the last poll.
    pub due: watch::Sender<Due>,
    /// When the node started, or last found that writes could not be stored.
    last_outage: Mutex<Instant>,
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
        let (due, tasks, stopping) = Default::default();
        let (bucket, last_outage) = (bucket.map(Arc::new), Mutex::new(Instant::now()));
        Arc::new(Self { store, bucket, config, metrics, due, last_outage, tasks, stopping })
    }

    /// Told how each call to the store ended that should have been quick.
    pub fn note_outage<T>(&self, started: Instant, result: &Result<T, StoreError>) {
        let is_away = matches!(
            result,
            Err(StoreError::Unavailable(_)
                | StoreError::ReadOnly(_)
                | StoreError::NoSlots(_)
                | StoreError::DiskFull(_))
        );
        if is_away || started.elapsed() > STALL {
            *self.last_outage.lock() = Instant::now();
        }
    }

    pub fn writable_for(&self) -> Micros {
        micros(self.last_outage.lock().elapsed())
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

    pub fn due(&self) -> Due {
        *self.due.borrow()
    }

    /// Returns when work is due. `how_soon` is shown each poll from the next one on.
    pub async fn until_due(&self, how_soon: impl Fn(&Due) -> Option<Micros>) {
        let mut polls = self.due.subscribe();
        while polls.changed().await.is_ok() {
            let wait = how_soon(&polls.borrow());
            if let Some(wait) = wait.filter(|wait| *wait < micros(POLL)) {
                return sleep(Duration::from_micros(wait.max(0) as u64)).await;
            }
        }
    }
}
