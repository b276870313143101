//! Streams as the HTTP layer sees them, over any store. This file only joins the parts.

mod budget;
mod failure;
mod list;
mod live;
mod node;
mod outbox;
mod read;
mod reader;
mod subscriptions;
mod tenants;
#[cfg(test)]
mod tests;
mod upkeep;
mod write;

use std::{sync::Arc, time::Duration};

pub use budget::{Budget, Permit, SMALL_BODY};
pub use failure::{Failure, off_thread};
pub use list::{Bookmark, Listings};
use live::Hub;
use node::{Node, POLL};
pub use read::{Data, Page, PageLimits, Slices};
pub use reader::{Delivery, Reader, Readers};
pub use subscriptions::Subscriptions;
pub use tenants::{Remaining, Tenants};
use tokio::time::{Instant, sleep, timeout};
pub use write::Writes;

use crate::{
    config::Config,
    model::{Changes, Rules},
    store::{Bucket, Store, StoreError, WorkerState},
    telemetry::Metrics,
};

const SLOW_WORKER: Duration = Duration::from_secs(1);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
/// The other metrics matter most when the database does not answer.
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Streams {
    node: Arc<Node>,
    pub writes: Arc<Writes>,
    /// Heads, and places in streams.
    pub data: Arc<Data>,
    pub readers: Readers,
    pub listings: Listings,
    pub tenants: Tenants,
    pub subscriptions: Arc<Subscriptions>,
}

impl Streams {
    /// Starts the writers and all background work.
    pub fn start(
        store: Arc<dyn Store>,
        bucket: Option<Bucket>,
        config: Arc<Config>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let node = Node::new(store, bucket, config, metrics);
        let (writes, queues) = Writes::new(&node);
        let data = Data::start(&node);
        let hub = Hub::start(&node, &data, &writes);
        let upkeep = upkeep::start(&node, &data, &writes);
        let subscriptions = Subscriptions::start(&node, &data, &writes);
        node.spawn(outbox::drain(node.clone(), writes.clone(), hub.clone()));
        for upkeep in &upkeep {
            node.spawn(poll_due_work(node.clone(), upkeep.clone(), subscriptions.clone()));
        }

        let (readers, listings) = (Readers::new(&data, &hub, &writes), Listings::new(&node));
        let streams = Self {
            tenants: Tenants::new(&node),
            node,
            writes: writes.clone(),
            data,
            readers,
            listings,
            subscriptions: subscriptions.clone(),
        };
        let after_commit = Arc::new(move |shard: usize, changes: &Changes, sent_at: Instant| {
            hub.committed(changes, sent_at);
            writes.committed(changes);
            upkeep[shard].note(changes);
            subscriptions.note(changes);
        });
        write::start_writers(&streams.node, queues, after_commit);
        Arc::new(streams)
    }

    /// Runs a task until the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.node.spawn(task);
    }

    /// To be called once requests have been answered.
    pub async fn stop(&self) {
        self.node.stop_tasks().await;
        timeout(READY_TIMEOUT, self.node.store.close()).await.ok();
    }

    pub fn rules(&self) -> &Rules {
        &self.node.config.rules
    }

    /// Returns a line about each worker that is in trouble. That leaves the node ready, since all nodes share the worker
    /// and the other shards are served. These lines and the error are for anyone to see. The log has more.
    pub async fn check_ready(&self) -> Result<Vec<String>, &'static str> {
        let workers = self.workers();
        let trouble = |WorkerState { id, shards, is_up, delay }: &WorkerState| {
            let state = if *is_up { (*delay >= SLOW_WORKER).then_some("slow")? } else { "down" };
            Some(format!(
                "worker {id} is {state}, with {shards} of {} shards",
                self.node.shards.sharding.count()
            ))
        };
        match timeout(READY_TIMEOUT, self.node.store.ping()).await {
            Ok(Ok(())) if !workers.is_empty() && workers.iter().all(|worker| !worker.is_up) => {
                Err("no worker answers")
            }
            Ok(Ok(())) => Ok(workers.iter().filter_map(trouble).collect()),
            Ok(Err(StoreError::ReadOnly(_))) => Err("the database is a standby, or read-only"),
            Ok(Err(StoreError::NoSlots(_))) => Err("the database takes no more connections"),
            _ => Err("the database does not answer"),
        }
    }

    pub fn workers(&self) -> Vec<WorkerState> {
        self.node.store.workers()
    }

    /// Brings up to date the gauges that cost nothing until they are looked at.
    pub async fn sample_gauges(&self) {
        let Node { store, shards, metrics, .. } = &*self.node;
        let pool = store.pool_use();
        metrics.pool_open.set(pool.open as f64);
        metrics.pool_busy.set(pool.open.saturating_sub(pool.idle) as f64);
        metrics.queue_depth.set(self.writes.depth() as f64);
        metrics.listener_up.set(f64::from(store.peers().is_none_or(|peers| peers.hints_arrive())));
        if let Ok(Ok(stored)) = timeout(SAMPLE_TIMEOUT, shards.stored_bytes()).await {
            metrics.row_bytes.set(stored.rows as f64);
            metrics.segment_bytes.set(stored.segments as f64);
            metrics.object_bytes.set(stored.objects as f64);
        }
    }
}

/// Asks one shard what is due, on behalf of all background work there. An idle node asks nothing else.
async fn poll_due_work(node: Arc<Node>, upkeep: Arc<upkeep::Upkeep>, subscriptions: Arc<Subscriptions>) {
    loop {
        let started = Instant::now();
        let due = failure::in_time(started + node.config.database_wait, upkeep.poll()).await;
        node.note_outage(upkeep.shard, started, &due);
        match due {
            Ok(due) => {
                if upkeep.shard == node.home() {
                    subscriptions.set_in_use(due.has_subscriptions);
                }
                node.due[upkeep.shard].send_replace(due);
                upkeep.report_lags();
            }
            Err(error) => {
                tracing::debug!(%error, "looking for background work failed and will be tried again");
                node.metrics.upkeep_failures.increment(1);
            }
        }
        sleep(POLL).await;
    }
}
