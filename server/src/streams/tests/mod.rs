//! The write path, the read path and upkeep together, on SQLite.

mod model;
mod pages;
mod scenarios;
mod subscriptions;

use std::sync::Arc;

use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};
use tempfile::TempDir;

use super::*;
use crate::{
    model::{
        testing::{JSON, TEXT, append, create, path},
        *,
    },
    server::open_store,
};

/// No ephemeral message leaves its window during a test. Only a restart drops them.
const CONFIG: &str = r#"streams.rules = [{ glob = "**", window = { max_age = "1h", max_bytes = "1GiB" } }]"#;
const LARGE_PAGE: PageLimits = PageLimits { bytes: 64 << 20, messages: 100_000, hold_unfinished: false };

struct Node {
    streams: Arc<Streams>,
    directory: TempDir,
}

impl Node {
    async fn start() -> Self {
        Self::start_in(tempfile::tempdir().unwrap()).await
    }

    async fn start_in(directory: TempDir) -> Self {
        let mut config = Config::from_toml(CONFIG, "test").unwrap();
        config.data_dir = Some(directory.path().into());
        let store = open_store(&config).await.unwrap();
        Self { streams: Streams::start(store, Arc::new(config), Arc::new(Metrics::new())), directory }
    }

    async fn restart(self) -> Self {
        self.streams.stop().await;
        Self::start_in(self.directory).await
    }

    /// Returns the new stream's tail.
    async fn create(&self, name: &str, create: Create) -> Offset {
        self.streams.create(&path(name), create, None).await.unwrap().0.tail_offset()
    }

    async fn fork(&self, name: &str, source: &str, from: Offset, sub_offset: i64) -> Offset {
        let (source, from) = (path(source), Start::At(from));
        let point = self.streams.fork_point(&source, from, sub_offset).await.unwrap().map(|(point, _)| point);
        let fork = Some(Fork { source, from, sub_offset, max_depth: 64, point });
        self.create(name, Create { content_type: None, fork, ..create(TEXT) }).await
    }

    async fn append(&self, name: &str, append: Append) -> Offset {
        self.streams.append(&path(name), append, None).await.unwrap().tail
    }

    /// One page, and its stored bytes.
    async fn page(&self, name: &str, start: Start, limits: PageLimits) -> (Delivery, Vec<u8>) {
        next_page(&mut self.streams.read(&path(name), start).await.unwrap(), limits).await
    }

    /// Returns the number of rows that the statement changed.
    async fn execute(&self, sql: &str) -> u64 {
        let options = SqliteConnectOptions::new().filename(self.directory.path().join("tailwater.db"));
        let mut connection = SqliteConnection::connect_with(&options).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.unwrap().rows_affected()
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
