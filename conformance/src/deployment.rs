//! The ways to run Tailwater, and tests that run on each.

use std::ops::Deref;

use futures_util::future::join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};
use sqlx::{AssertSqlSafe, Connection};

use crate::{Citus, Database, Endpoint, Nginx, Node, NodeBuilder};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    Sqlite,
    Postgres,
    /// Two nodes on one PostgreSQL, behind nginx.
    Cluster,
    /// The same, on a database with shards. See [`Database::sharded`].
    Shards,
}

pub const SHARDS: usize = 4;

/// A running set-up on an empty store. It dereferences to the [`Endpoint`] that clients would use.
#[derive(Debug)]
pub struct Deployment {
    pub balancer: Option<Nginx>,
    pub nodes: Vec<Node>,
    pub database: Option<Database>,
}

impl Deployment {
    pub async fn start(setup: Setup) -> Self {
        Self::with_nodes(setup, Node::builder()).await
    }

    /// Gives every node this TOML file.
    pub async fn with_config(setup: Setup, toml: &str) -> Self {
        Self::with_nodes(setup, Node::builder().config(toml)).await
    }

    /// Gives every node these settings, which must name no store.
    pub async fn with_nodes(setup: Setup, node: NodeBuilder) -> Self {
        // So the tests of every feature can be run on Citus too.
        let database = async || {
            if Citus::is_wanted() { Database::sharded(SHARDS).await } else { Database::fresh().await }
        };
        match setup {
            Setup::Sqlite => Self { balancer: None, nodes: vec![node.start().await], database: None },
            Setup::Postgres => Self::on_database(database().await, 1, node).await,
            Setup::Cluster => Self::on_database(database().await, 2, node).await,
            Setup::Shards => Self::on_database(Database::sharded(SHARDS).await, 2, node).await,
        }
    }

    /// Starts `count` nodes together, and nginx if there are several.
    pub async fn on_database(database: Database, count: usize, node: NodeBuilder) -> Self {
        let nodes = join_all((0..count).map(|_| node.clone().database(&database).start())).await;
        let addresses: Vec<_> = nodes.iter().map(|node| node.address()).collect();
        let balancer = if count > 1 { Some(Nginx::start(addresses).await) } else { None };
        Self { balancer, nodes, database: Some(database) }
    }

    /// The node with this index, wrapping round: 0 and 1 differ in a cluster and are the same otherwise.
    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index % self.nodes.len()]
    }

    /// The number of rows in one of the server's tables, named without its schema. A WHERE clause may follow,
    /// in which tables have their PostgreSQL schema.
    pub async fn rows(&self, table: &str) -> i64 {
        if let Some(database) = &self.database {
            return database.count(&format!("SELECT count(*) FROM tailwater.{table}")).await;
        }
        let mut sqlite = self.sqlite().await;
        let sql = format!("SELECT count(*) FROM {}", table.replace("tailwater.", ""));
        let rows =
            sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut sqlite).await.expect("cannot count rows");
        let _ = sqlite.close().await;
        rows
    }

    /// Runs a statement on either store. Tables are named with their PostgreSQL schema.
    pub async fn execute(&self, sql: &str) {
        if let Some(database) = &self.database {
            return database.execute(sql).await;
        }
        let mut sqlite = self.sqlite().await;
        let result = sqlx::raw_sql(AssertSqlSafe(sql.replace("tailwater.", ""))).execute(&mut sqlite).await;
        result.unwrap_or_else(|error| panic!("{sql}: {error}"));
        let _ = sqlite.close().await;
    }

    /// Stops each node in turn, and starts it with this TOML file.
    pub async fn restart_with(&mut self, toml: &str) {
        for node in &mut self.nodes {
            node.stop().await;
            node.set_config(toml);
            node.restart().await;
        }
    }

    /// A connection to the file of the SQLite set-up.
    pub async fn sqlite(&self) -> SqliteConnection {
        let options = SqliteConnectOptions::new().filename(self.node(0).data_dir().join("tailwater.db"));
        SqliteConnection::connect_with(&options).await.expect("cannot open the SQLite file")
    }
}

/// Makes all background work due at once, also what a killed node has claimed.
pub const HURRY: &str =
    "UPDATE tailwater.work SET due_at = -due_at, lease = 0 WHERE due_at > 0 AND NOT EXISTS (
    SELECT 1 FROM tailwater.work w WHERE w.id = work.id AND w.task = work.task AND w.due_at = -work.due_at)";

impl Deref for Deployment {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        match &self.balancer {
            Some(balancer) => balancer,
            None => self.node(0),
        }
    }
}

/// Makes the tests `NAME::sqlite`, `NAME::postgres` and `NAME::cluster` of each `async fn NAME(Setup)`.
#[macro_export]
macro_rules! on_each_setup {
    ($($test:ident),+ $(,)?) => {
        $($crate::on_setups!($test: sqlite Sqlite, postgres Postgres, cluster Cluster);)+
    };
}

/// Like [`on_each_setup`], without the cluster.
#[macro_export]
macro_rules! on_each_store {
    ($($test:ident),+ $(,)?) => {
        $($crate::on_setups!($test: sqlite Sqlite, postgres Postgres);)+
    };
}

/// The same for some set-ups, each after the name of its test.
#[macro_export]
macro_rules! on_setups {
    ($test:ident: $($name:ident $setup:ident),+) => {
        mod $test {
            $(
                #[tokio::test]
                async fn $name() {
                    super::$test($crate::Setup::$setup).await;
                }
            )+
        }
    };
}
