//! A database for one test, and SQL on it.

use std::net::SocketAddr;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::OnceCell;
use url::Url;

use crate::{Citus, Postgres, eventually, output_of, tailwater};

/// Those of which each shard has its own, separated by spaces.
const TABLES_OF_STREAMS: &str = "streams heads chunks ephemeral segments producers keys old_tokens receipts garbage work sweep objects remains archive";

/// One test's own empty database.
#[derive(Debug, Clone)]
pub struct Database {
    pub(crate) name: String,
    pub(crate) url: String,
    /// 0 if it has none.
    pub(crate) shards: usize,
}

impl Database {
    /// A new database on the instance that all tests of this process share.
    /// A test that stops or reconfigures the instance starts its own [`Postgres`].
    pub async fn fresh() -> Self {
        static SHARED: OnceCell<Postgres> = OnceCell::const_new();
        SHARED.get_or_init(Postgres::start).await.database().await
    }

    /// A new database with so many shards: on Citus if `TEST_CITUS` is set, and otherwise on the shared instance.
    pub async fn sharded(shards: usize) -> Self {
        static SHARED: OnceCell<Citus> = OnceCell::const_new();
        match Citus::is_wanted() {
            true => {
                SHARED.get_or_init(|| Citus::start(2)).await.database().await.with_shards(shards, &[]).await
            }
            false => Self::fresh().await.with_shards(shards, &["--test-without-citus"]).await,
        }
    }

    /// Runs `tailwater migrate --shards`.
    pub async fn with_shards(self, shards: usize, flags: &[&str]) -> Self {
        let mut migrate = tailwater();
        migrate.args(["migrate", "--database-url", &self.url, "--shards", &shards.to_string()]).args(flags);
        output_of(migrate).await;
        Self { shards, ..self }
    }

    /// A SELECT in which the tables of streams have the rows of all shards.
    fn over_shards(&self, select: &str) -> AssertSqlSafe<String> {
        let (mut select, mut unions) = (select.to_owned(), Vec::new());
        for table in self.tables_of_shards_in(&select.clone()) {
            let schemas =
                (0..self.shards).map(|shard| format!("tailwater_{shard}")).chain(["tailwater".into()]);
            let parts = Vec::from_iter(schemas.map(|schema| format!("SELECT * FROM {schema}.{table}")));
            unions.push(format!("{table} AS ({})", parts.join(" UNION ALL ")));
            select = select.replace(&format!("tailwater.{table}"), table);
        }
        AssertSqlSafe(if unions.is_empty() { select } else { format!("WITH {} {select}", unions.join(", ")) })
    }

    fn tables_of_shards_in(&self, sql: &str) -> Vec<&'static str> {
        TABLES_OF_STREAMS
            .split(' ')
            .filter(|table| self.shards > 0 && sql.contains(&format!("tailwater.{table}")))
            .collect()
    }

    /// Waits until the sessions of Tailwater's processes have ended, which takes a moment after their exit.
    pub async fn until_unused(&self) {
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tailwater'";
        eventually("earlier sessions have ended", async || self.count(sessions).await == 0).await;
    }

    pub fn has_shards(&self) -> bool {
        self.shards > 0
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A superuser's URL, with a password and no query.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn address(&self) -> SocketAddr {
        self.parsed().socket_addrs(|| None).expect("no address in the URL")[0]
    }

    /// The same database through a proxy, or on a standby.
    pub fn at(&self, address: SocketAddr) -> Self {
        let url = self.url.replace(&self.address().to_string(), &address.to_string());
        Self { url, ..self.clone() }
    }

    pub(crate) fn parsed(&self) -> Url {
        Url::parse(&self.url).expect("not a URL")
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url).await.expect("cannot connect to PostgreSQL")
    }

    /// Runs one or more statements, as one transaction. It is repeated after a deadlock, since tests lock rows in
    /// another order than nodes do. What it does to the tables of streams, it does in each shard too.
    pub async fn execute(&self, sql: &str) {
        let shards = (0..self.shards).filter(|_| !self.tables_of_shards_in(sql).is_empty());
        let in_shards = shards.map(|shard| sql.replace("tailwater.", &format!("tailwater_{shard}.")));
        let sql = &*in_shards.fold(sql.to_owned(), |all, more| all + ";\n" + &more);
        let mut connection = self.connect().await;
        while let Err(error) = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await {
            let code = error.as_database_error().and_then(|error| error.code());
            assert!(code.as_deref() == Some("40P01"), "{sql}: {error}");
        }
        let _ = connection.close().await;
    }

    /// Runs a query that returns one `bigint`.
    pub async fn count(&self, sql: &str) -> i64 {
        let mut connection = self.connect().await;
        let result = sqlx::query_scalar(self.over_shards(sql)).fetch_one(&mut connection).await;
        let _ = connection.close().await;
        result.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }
}
