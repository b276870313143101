//! The write path, the read path and upkeep together, on each store.

/// Makes the tests `NAME::sqlite` and `NAME::postgres` of each `async fn NAME(Node)`.
macro_rules! on_each_store {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Node::start(super::Place::Directory(tempfile::tempdir().unwrap())).await).await;
            }

            #[tokio::test]
            async fn postgres() {
                let database = tailwater_conformance::Database::fresh().await;
                super::$test(super::Node::start(super::Place::Database(database)).await).await;
            }
        })+
    };
}

mod ages;
mod model;
mod pages;
mod scenarios;
mod subscriptions;

use std::sync::Arc;

use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};
use tailwater_conformance::Database;
use tempfile::TempDir;

use super::*;
use crate::{
    config::values::Secret,
    model::{
        testing::{JSON, TEXT, append, create, path},
        *,
    },
    server::open_store,
};

/// No ephemeral message leaves its window during a test. Only a restart drops them. Data is packed and archived only
/// when a test does that, and no cache hides what the store has.
const CONFIG: &str = r#"
streams.rules = [{ glob = "**", window = { max_age = "1h", max_bytes = "1GiB" } }]
packing.after = "never"
limits.read_cache_bytes = 0"#;
const LARGE_PAGE: PageLimits = PageLimits { bytes: 64 << 20, messages: 100_000, hold_unfinished: false };

enum Place {
    Directory(TempDir),
    Database(Database),
}

struct Node {
    streams: Arc<Streams>,
    place: Place,
    bucket: TempDir,
}

impl Node {
    async fn start(place: Place) -> Self {
        Self::start_with(place, tempfile::tempdir().unwrap()).await
    }

    async fn start_with(place: Place, bucket: TempDir) -> Self {
        let mut config = Config::from_toml(CONFIG, "test").unwrap();
        match &place {
            Place::Directory(directory) => config.data_dir = Some(directory.path().into()),
            Place::Database(database) => config.database_url = Some(Secret(database.url().into())),
        }
        let store = open_store(&config).await.unwrap();
        let archive = Bucket::open(&url::Url::from_directory_path(bucket.path()).unwrap()).await.unwrap();
        Self {
            streams: Streams::start(store, Some(archive), Arc::new(config), Arc::new(Metrics::new())),
            place,
            bucket,
        }
    }

    /// Loses the ephemeral messages, as a crash of the store does.
    async fn restart(self) -> Self {
        self.streams.stop().await;
        if let Place::Database(database) = &self.place {
            database.execute("TRUNCATE tailwater.ephemeral").await;
        }
        self.look_restored().await;
        Self::start_with(self.place, self.bucket).await
    }

    /// Makes a PostgreSQL database seem to be in another run. SQLite is after each start.
    async fn look_restored(&self) {
        if let Place::Database(_) = self.place {
            self.execute("UPDATE restore_marker SET inserted_by = inserted_by").await;
        }
    }

    /// Returns the new stream's tail.
    async fn create(&self, name: &str, create: Create) -> Offset {
        self.streams.writes.create(&path(name), create, None).await.unwrap().0.tail_offset()
    }

    async fn fork(&self, name: &str, source: &str, from: Offset, sub_offset: i64) -> Offset {
        let (source, from) = (path(source), Start::At(from));
        let point =
            self.streams.data.fork_point(&source, from, sub_offset).await.unwrap().map(|(point, _)| point);
        let fork = Some(Fork { source, from, sub_offset, max_depth: 64, point });
        self.create(name, Create { content_type: None, fork, ..create(TEXT) }).await
    }

    async fn append(&self, name: &str, append: Append) -> Offset {
        self.streams.writes.append(&path(name), append, None).await.unwrap().tail
    }

    /// One page, and its stored bytes.
    async fn page(&self, name: &str, start: Start, limits: PageLimits) -> (Delivery, Vec<u8>) {
        next_page(&mut self.streams.readers.open(&path(name), start).await.unwrap(), limits).await
    }

    /// Returns the number of rows that the statement changed.
    async fn execute(&self, sql: &str) -> u64 {
        match &self.place {
            Place::Directory(directory) => {
                let options = SqliteConnectOptions::new().filename(directory.path().join("tailwater.db"));
                let mut connection = SqliteConnection::connect_with(&options).await.unwrap();
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap().rows_affected()
            }
            Place::Database(database) => {
                let sql = AssertSqlSafe(format!("SET search_path = tailwater; {sql}"));
                sqlx::raw_sql(sql).execute(&mut database.connect().await).await.unwrap().rows_affected()
            }
        }
    }
}

async fn next_page(reader: &mut Reader, limits: PageLimits) -> (Delivery, Vec<u8>) {
    let delivery = reader.page(limits).await.unwrap();
    let (mut slices, mut data) = (reader.slices(&delivery.page), Vec::new());
    while let Some(slice) = slices.next().await {
        data.extend_from_slice(&slice.unwrap());
    }
    assert_eq!(data.len() as i64, delivery.page.len);
    reader.advance(&delivery);
    (delivery, data)
}
