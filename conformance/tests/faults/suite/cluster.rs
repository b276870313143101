//! The real processes of a run: clients -> lossy proxy -> nginx -> nodes -> a proxy each -> PostgreSQL.

use futures_util::future::join_all;
use tailwater_conformance::{Database, DatabaseProxy, LossyProxy, Nginx, Node, Postgres};

/// Short times, so that faults outlast the wait for the database, and readers keep changing nodes.
const CONFIG: &str = r#"
database_wait = "2s"
long_poll_timeout = "1s"
sse_max_age = "3s"
"#;

pub struct Cluster {
    pub front: LossyProxy,
    _balancer: Nginx,
    pub nodes: Vec<Node>,
    /// One for each node.
    pub links: Vec<DatabaseProxy>,
    pub database: Database,
    pub postgres: Postgres,
}

impl Cluster {
    pub async fn start(nodes: usize, seed: u64) -> Self {
        let postgres = Postgres::start().await;
        let database = postgres.database().await;
        let links = join_all((0..nodes).map(|_| DatabaseProxy::start(&database))).await;
        let start = |link: &DatabaseProxy| {
            // The worst default: a crash then loses whatever a node did not itself ask to have flushed.
            let url = format!("{}&options[synchronous_commit]=off", link.url());
            Node::builder().flag("--database-url", url).config(CONFIG).start()
        };
        let nodes = join_all(links.iter().map(start)).await;
        let balancer = Nginx::start(nodes.iter().map(|node| node.address())).await;
        let front = LossyProxy::start(balancer.address(), seed).await;
        Self { front, _balancer: balancer, nodes, links, database, postgres }
    }

    /// How often the nodes have logged this.
    pub fn logged(&self, text: &str) -> usize {
        self.nodes.iter().map(|node| node.logs().matches(text).count()).sum()
    }
}
