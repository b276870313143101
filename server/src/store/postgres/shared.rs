//! What the store's parts share. Each of the others adds its own statements.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    connect::Connector, hints::Hints, outbox::Front, pool::Pool, shard::PgShard, shards::Workers, start,
    upkeep::QueueStart, url::Target,
};
use crate::{
    model::Sharding,
    store::{OpenError, Outbox, Peers, PoolUse, Result, Shard, Shards, Store, WorkerState},
};

#[derive(Clone)]
pub struct Settings {
    pub url: String,
    /// A direct connection for LISTEN, where `url` leads to a transaction pooler.
    pub listen_url: Option<String>,
    pub pool_size: usize,
    pub writers: usize,
    pub connect_timeout: Duration,
}

/// The connections to the database, and what a node remembers of it.
pub(super) struct Database {
    /// To where the URL leads, which on Citus is the coordinator.
    pub pool: Arc<Pool>,
    pub sharding: Sharding,
    /// `None` without shards.
    pub workers: Option<Workers>,
    pub outbox_front: Mutex<Front>,
    /// By [`PgShard::index`].
    pub queue_starts: Vec<Mutex<QueueStart>>,
}

impl Database {
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let workers = self.workers.iter().flat_map(Workers::all);
        workers.map(|worker| worker.pool.clone()).chain([self.pool.clone()]).collect()
    }
}

pub struct Postgres {
    /// That of the home schema.
    pub(super) pool: Arc<Pool>,
    pub(super) home: PgShard,
    pub(super) hints: Arc<Hints>,
}

impl Postgres {
    /// Connects, and brings the schema up to date.
    pub async fn open(settings: &Settings) -> Result<Self, OpenError> {
        let target = Target::parse(&settings.url, "the database URL")?;
        let listen_target = match &settings.listen_url {
            Some(url) => Target::parse(url, "the database URL for LISTEN")?,
            None => target.clone(),
        };
        let connector = Connector::new(target);
        let placement = start::prepare(&connector, settings.connect_timeout).await?;
        let workers = placement.map(|it| Workers::new(it, &connector.target, settings)).transpose()?;
        let sharding = workers.as_ref().map_or(Sharding::ONE, |workers| workers.sharding);
        // Two more for writes that wait for locks, and for the hints.
        let pool = Pool::new(connector, settings.pool_size, settings.writers + 2);
        let schemas = sharding.count() + usize::from(workers.is_some());
        let database = Arc::new(Database {
            pool: pool.clone(),
            sharding,
            workers,
            outbox_front: Mutex::default(),
            queue_starts: (0..schemas).map(|_| Mutex::default()).collect(),
        });
        let hints = Arc::new(Hints::new(pool.clone(), listen_target));
        Ok(Self { pool, home: PgShard { database, index: schemas - 1 }, hints })
    }
}

#[async_trait]
impl Store for Postgres {
    fn describe(&self) -> String {
        let place = self.pool.connector.target.describe();
        match &self.home.database.workers {
            Some(workers) => format!("{place}, shards: {}", workers.sharding.count()),
            None => place,
        }
    }

    fn shards(self: Arc<Self>) -> Shards {
        let with_home = self.home.all_with_home().map(|shard| Arc::new(shard) as Arc<dyn Shard>).collect();
        Shards { sharding: self.home.database.sharding, with_home }
    }

    fn workers(&self) -> Vec<WorkerState> {
        self.home.database.workers.iter().flat_map(Workers::states).collect()
    }

    async fn ping(&self) -> Result<()> {
        self.pool.ping().await
    }

    fn peers(&self) -> Option<&dyn Peers> {
        Some(self)
    }

    fn outbox(&self) -> Option<&dyn Outbox> {
        Some(self)
    }

    fn pool_use(&self) -> PoolUse {
        let uses = self.home.database.pools().into_iter().map(|pool| pool.usage());
        uses.fold(PoolUse { open: 0, idle: 0 }, |a, b| PoolUse {
            open: a.open + b.open,
            idle: a.idle + b.idle,
        })
    }

    async fn close(&self) {
        self.pool.close().await;
        if let Some(workers) = &self.home.database.workers {
            workers.close().await;
        }
    }
}
