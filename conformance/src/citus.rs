//! A throwaway Citus cluster, from the extension that is installed.

use futures_util::future::join_all;
use tokio::sync::Mutex;

use crate::{Database, Postgres, PostgresBuilder};

#[derive(Debug)]
pub struct Citus {
    pub coordinator: Postgres,
    pub workers: Vec<Postgres>,
}

impl Citus {
    /// `conformance/citus` asks for it.
    pub fn is_wanted() -> bool {
        std::env::var_os("TEST_CITUS").is_some()
    }

    /// The settings for any of its servers.
    pub fn server() -> PostgresBuilder {
        let settings = [
            ("shared_preload_libraries", "citus"),
            ("wal_level", "logical"),
            ("citus.local_hostname", "127.0.0.1"),
            ("citus.node_conninfo", "sslmode=disable"),
            ("citus.recover_2pc_interval", "1s"),
            ("citus.background_task_queue_interval", "200ms"),
            // Citus runs one for each database.
            ("max_worker_processes", "300"),
        ];
        settings.into_iter().fold(Postgres::builder(), |builder, (name, value)| builder.setting(name, value))
    }

    /// A server whose clock is so many seconds ahead, in a database that has had [`Self::skew_clocks`].
    pub fn server_ahead_by(seconds: i64) -> PostgresBuilder {
        Self::server().setting("test.clock_offset", &seconds.to_string())
    }

    /// Changes the function by which each shard reads the time. libfaketime would not do: it shows the true time to signal
    /// handlers, and so upsets PostgreSQL's time-outs.
    pub async fn skew_clocks(database: &Database) {
        for shard in 0..database.shards {
            let sql = format!(
                "CREATE OR REPLACE FUNCTION tailwater_{shard}.micros(t timestamptz) RETURNS bigint LANGUAGE plpgsql STABLE AS
                 $$ BEGIN RETURN (date_part('epoch', t) * 1000000)::bigint + 1000000 * (t <> pg_postmaster_start_time())::int
                           * coalesce(current_setting('test.clock_offset', true)::bigint, 0); END $$"
            );
            database.execute(&sql).await;
        }
    }

    pub async fn start(workers: usize) -> Self {
        Self::with_workers((0..workers).map(|_| Self::server())).await
    }

    pub async fn with_workers(workers: impl IntoIterator<Item = PostgresBuilder>) -> Self {
        let coordinator = Self::server().start().await;
        let workers = join_all(workers.into_iter().map(|worker| worker.beside(&coordinator).start())).await;
        Self { coordinator, workers }
    }

    /// A new database with the extension and all workers, and no schema yet.
    pub async fn database(&self) -> Database {
        let database = self.coordinator.database().await;
        let port = self.coordinator.address().port();
        database.execute("CREATE EXTENSION citus").await;
        database.execute(&format!("SELECT citus_set_coordinator_host('127.0.0.1', {port})")).await;
        for worker in &self.workers {
            Self::add(&database, worker).await;
        }
        database
    }

    /// Makes the server a worker of the database.
    pub async fn add(database: &Database, worker: &Postgres) {
        // Citus rewrites the worker's roles, which all its databases share.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let _turn = ONE_AT_A_TIME.lock().await;
        worker.named("postgres").execute(&format!("CREATE DATABASE {}", database.name())).await;
        worker.named(database.name()).execute("CREATE EXTENSION citus").await;
        database.execute(&format!("SELECT citus_add_node('127.0.0.1', {})", worker.address().port())).await;
    }

    /// The id by which Citus, `/readyz` and the metrics know a worker.
    pub async fn id_of(database: &Database, worker: &Postgres) -> i64 {
        let port = worker.address().port();
        database.count(&format!("SELECT nodeid::bigint FROM pg_dist_node WHERE nodeport = {port}")).await
    }

    /// The index of the worker that has the shard.
    pub async fn worker_of(&self, database: &Database, shard: i64) -> usize {
        let sql = format!(
            "SELECT nodeport::bigint FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)
             WHERE logicalrelid = 'tailwater_{shard}.streams'::regclass"
        );
        let port = database.count(&sql).await;
        self.workers
            .iter()
            .position(|worker| i64::from(worker.address().port()) == port)
            .expect("no such worker")
    }
}
