//! The real processes of a run: clients -> lossy proxy -> nginx -> nodes -> a proxy each -> PostgreSQL and its
//! synchronous standby. The last node's proxy leads to PgBouncer. All data is packed and archived at once.

use futures_util::future::join_all;
use rustix::process::Signal;
use tailwater_conformance::{
    AT_ONCE, Bucket, Database, DatabaseProxy, LossyProxy, Nginx, Node, Pooler, Postgres, Process, Switch,
};

use crate::small_disk::SmallDisk;

/// Short times, so that faults outlast the wait for the database, and readers keep changing nodes.
pub const CONFIG: &str = r#"
database_wait = "2s"
long_poll_timeout = "1s"
sse_max_age = "3s"
"#;

/// A PostgreSQL whose commits wait for a standby once it is the primary, and whose WAL has a disk of its own.
pub struct Server {
    pub postgres: Postgres,
    pub wal_disk: SmallDisk,
}

impl Server {
    /// A standby of `primary`, or else a new primary.
    pub async fn start(primary: Option<&Self>) -> Self {
        let wal_disk = SmallDisk::mount(512, Process::unprivileged("disk", Signal::KILL)).await;
        let settings = Postgres::builder().synchronous().wal_dir(wal_disk.data_dir_from_outside());
        // Old files that wait to be used again would hide that the disk is full.
        let settings = settings.setting("max_wal_size", "128MB").setting("wal_recycle", "off");
        let settings = settings.setting("wal_retrieve_retry_interval", "200ms");
        let postgres = match primary {
            Some(primary) => settings.standby_of(&primary.postgres).await,
            None => settings.start().await,
        };
        Self { postgres, wal_disk }
    }
}

pub struct Cluster {
    pub front: LossyProxy,
    _balancer: Nginx,
    pub nodes: Vec<Node>,
    /// One for each node.
    pub links: Vec<DatabaseProxy>,
    pub pooler: Pooler,
    /// What the nodes and the pooler connect to. Faults lead it astray.
    pub address: Switch,
    /// Always leads to the primary.
    pub true_address: Switch,
    /// At the true address.
    pub database: Database,
    pub primary: Server,
    pub standby: Server,
    pub bucket: Bucket,
}

impl Cluster {
    pub async fn start(nodes: usize, seed: u64) -> Self {
        let (primary, bucket) = tokio::join!(Server::start(None), Bucket::start());
        let standby = Server::start(Some(&primary)).await;
        let address = Switch::start(primary.postgres.address()).await;
        let true_address = Switch::start(primary.postgres.address()).await;
        let database = primary.postgres.database().await.at(true_address.address());
        let direct = database.at(address.address());
        // The pooler would otherwise stay with a former primary for an hour.
        let pooler = Pooler::start(&direct, "pool_mode = transaction\nserver_lifetime = 2").await;

        let mut links = join_all((1..nodes).map(|_| DatabaseProxy::start(&direct))).await;
        // The worst default: a crash then loses whatever a node did not itself ask to have flushed.
        let mut urls: Vec<_> =
            links.iter().map(|link| format!("{}&options[synchronous_commit]=off", link.url())).collect();
        let pooled = DatabaseProxy::start(pooler.database()).await;
        urls.push(pooled.url().to_owned());
        links.push(pooled);

        let node = bucket.attach(Node::builder()).config(&format!("{AT_ONCE}{CONFIG}"));
        let start = |url| node.clone().flag("--database-url", url).start();
        let nodes = join_all(urls.iter().map(start)).await;
        let balancer = Nginx::start(nodes.iter().map(|node| node.address())).await;
        let front = LossyProxy::start(balancer.address(), seed).await;
        Self {
            front,
            _balancer: balancer,
            nodes,
            links,
            pooler,
            address,
            true_address,
            database,
            primary,
            standby,
            bucket,
        }
    }

    /// The number of the node behind the pooler. Those before it connect directly.
    pub fn pooled(&self) -> usize {
        self.nodes.len() - 1
    }

    /// How often the nodes have logged this.
    pub fn logged(&self, text: &str) -> usize {
        self.nodes.iter().map(|node| node.logs().matches(text).count()).sum()
    }
}
