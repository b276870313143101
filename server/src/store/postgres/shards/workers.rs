//! The servers that hold shards. Each has a pool of its own, so one that stalls takes no connection from the others.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::placement::{Address, Placement};
use crate::{
    model::Sharding,
    store::{
        OpenError, StoreError, WorkerState,
        postgres::{Settings, connect::Connector, hints::in_time, pool::Pool, url::Target},
    },
};

const INTERVAL: Duration = Duration::from_millis(500);
/// A worker that takes longer over a probe counts as down.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// A worker counts as stalled while it has had a call in hand for this long.
const STALL: Duration = Duration::from_secs(2);
/// How long the slowest call to a worker is remembered.
const LATELY: Duration = Duration::from_secs(10);
/// A worker's shards each have a cache of statements on its connections.
const PREPARED_STATEMENTS: usize = 1024;

pub struct Worker {
    address: Address,
    pub is_citus: bool,
    pub pool: Arc<Pool>,
    /// One connection, so that a worker does not seem down only because the node is busy with it.
    probe: Arc<Pool>,
    is_down: watch::Sender<bool>,
    /// When each call that is being timed began.
    running: Mutex<Vec<Instant>>,
    /// How long the slowest call has lately taken, and when it ended.
    slowest: Mutex<(Duration, Instant)>,
}

/// Times a call until it is dropped, so also one that is given up.
pub struct Timer(Arc<Worker>, Instant);

impl Drop for Timer {
    fn drop(&mut self) {
        let mut running = self.0.running.lock();
        if let Some(index) = running.iter().position(|since| *since == self.1) {
            running.swap_remove(index);
        }
        let (took, mut slowest) = (self.1.elapsed(), self.0.slowest.lock());
        if took > slowest.0 || slowest.1.elapsed() > LATELY {
            *slowest = (took, Instant::now());
        }
    }
}

impl Worker {
    pub fn time(self: Arc<Self>, since: Instant) -> Timer {
        self.running.lock().push(since);
        Timer(self, since)
    }

    fn longest_running(&self) -> Duration {
        self.running.lock().iter().min().map_or(Duration::ZERO, Instant::elapsed)
    }

    pub fn is_stalled(&self) -> bool {
        *self.is_down.borrow() || self.longest_running() > STALL
    }

    pub async fn until_stalled(&self) {
        while !self.is_stalled() {
            sleep(INTERVAL).await;
        }
    }

    fn delay(&self) -> Duration {
        self.longest_running().max(self.slowest.lock().0)
    }

    pub async fn until_down(&self) {
        self.is_down.subscribe().wait_for(|is_down| *is_down).await.ok();
    }

    async fn probe(self: Arc<Self>) {
        let _timer = self.clone().time(Instant::now());
        let answer =
            timeout(PROBE_TIMEOUT, self.probe.ping()).await.unwrap_or_else(|_| Err(StoreError::timed_out()));
        let (worker, place) = (self.address.id, self.pool.connector.target.describe());
        match (self.is_down.send_replace(answer.is_err()), answer) {
            (false, Err(error)) => {
                tracing::warn!(worker, cause = error.cause(), "the shards on {place} are down")
            }
            (true, Ok(())) => tracing::info!(worker, "the shards on {place} are up again"),
            _ => {}
        }
    }
}

pub struct Workers {
    pub sharding: Sharding,
    pub is_citus: bool,
    /// Workers are reached with its user, password, database and TLS settings.
    coordinator: Target,
    settings: Settings,
    by_shard: RwLock<Vec<Arc<Worker>>>,
}

impl Workers {
    pub fn new(placement: Placement, coordinator: &Target, settings: &Settings) -> Result<Self, OpenError> {
        let Placement { sharding, is_citus, addresses } = placement;
        let first = &coordinator.hosts[0];
        if is_citus && (first.get_socket().is_some() || first.get_host().starts_with('/')) {
            return Err(OpenError(
                "the database URL names a Unix socket, and its settings must serve for the workers too; name a host".into(),
            ));
        }
        let (coordinator, settings) = (coordinator.clone(), settings.clone());
        let workers = Self { sharding, is_citus, coordinator, settings, by_shard: RwLock::default() };
        workers.place(addresses);
        Ok(workers)
    }

    fn worker_at(&self, address: Address) -> Worker {
        let mut target = self.coordinator.clone();
        if let Some((host, port)) = &address.host {
            (target.hosts, target.is_pooler) = (vec![target.hosts[0].clone().host(host).port(*port)], false);
        }
        target.hosts =
            target.hosts.into_iter().map(|it| it.statement_cache_capacity(PREPARED_STATEMENTS)).collect();
        let pool = |readers, writers| Pool::new(Connector::for_shards(target.clone()), readers, writers);
        Worker {
            address,
            is_citus: self.is_citus,
            // Two more for writes that wait for locks.
            pool: pool(self.settings.pool_size, self.sharding.writers(self.settings.writers) + 2),
            probe: pool(1, 0),
            is_down: watch::Sender::new(false),
            running: Mutex::default(),
            slowest: Mutex::new((Duration::ZERO, Instant::now())),
        }
    }

    /// A worker that loses its last shard is dropped, with its connections.
    fn place(&self, addresses: Vec<Address>) {
        let mut known = self.all();
        let worker = |address| {
            known.iter().find(|worker| worker.address == address).cloned().unwrap_or_else(|| {
                let worker = Arc::new(self.worker_at(address));
                known.push(worker.clone());
                worker
            })
        };
        *self.by_shard.write() = addresses.into_iter().map(worker).collect();
    }

    pub fn of(&self, shard: usize) -> Option<Arc<Worker>> {
        self.by_shard.read().get(shard).cloned()
    }

    /// The first shard that is on the same worker as this one.
    pub fn first_beside(&self, shard: usize) -> Option<usize> {
        let by_shard = self.by_shard.read();
        let own = by_shard.get(shard)?;
        by_shard.iter().position(|worker| Arc::ptr_eq(worker, own))
    }

    pub fn all(&self) -> Vec<Arc<Worker>> {
        let mut all = self.by_shard.read().clone();
        all.sort_by_key(|worker| worker.address.id);
        all.dedup_by_key(|worker| worker.address.id);
        all
    }

    pub fn states(&self) -> Vec<WorkerState> {
        let state = |worker: Arc<Worker>| WorkerState {
            id: worker.address.id,
            shards: self.by_shard.read().iter().filter(|other| Arc::ptr_eq(other, &worker)).count(),
            is_up: !*worker.is_down.borrow(),
            delay: worker.delay(),
        };
        self.all().into_iter().map(state).collect()
    }

    /// Follows the shards as they move, and probes each worker. The two run apart, so that a silent server delays only one.
    pub async fn watch(&self, coordinator: &Arc<Pool>) {
        let follow = async {
            loop {
                sleep(INTERVAL).await;
                if self.is_citus
                    && let Ok(rows) = in_time(coordinator.fetch(Placement::query(self.sharding))).await
                    && let Ok(addresses) = Placement::addresses(self.sharding, &rows)
                {
                    self.place(addresses);
                }
            }
        };
        let probe = async {
            loop {
                join_all(self.all().into_iter().map(Worker::probe)).await;
                sleep(INTERVAL).await;
            }
        };
        tokio::join!(follow, probe);
    }

    pub async fn close(&self) {
        let workers = self.all();
        join_all(Vec::from_iter(
            workers.iter().flat_map(|worker| [worker.pool.close(), worker.probe.close()]),
        ))
        .await;
    }
}
