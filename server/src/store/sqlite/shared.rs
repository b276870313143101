//! What the store's parts share. Each of the others adds its own statements.

use std::{fs::File, path::PathBuf, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use sqlx::{
    SqlitePool,
    query::Query,
    sqlite::{SqliteArguments, SqliteRow},
};

use super::windows::Windows;
use crate::{
    model::{Micros, StreamPath, micros},
    store::{Result, Snapshot, StoreError, columns},
};

pub struct Sqlite {
    pub(super) directory: PathBuf,
    pub(super) readers: SqlitePool,
    /// One connection, so that writes take turns here and never meet SQLite's sleeping busy handler.
    pub(super) writer: SqlitePool,
    pub(super) windows: Arc<Mutex<Windows>>,
    /// New at every start, since the file may have been replaced by a backup in between.
    pub(super) boot: i64,
    pub(super) lock: File,
}

impl Sqlite {
    /// Runs a statement that changes nothing, and decodes each row.
    pub(super) async fn rows<T>(
        &self,
        query: Query<'_, sqlx::Sqlite, SqliteArguments>,
        decode: fn(&SqliteRow) -> Result<T>,
    ) -> Result<Vec<T>> {
        query.fetch_all(&self.readers).await?.iter().map(decode).collect()
    }

    /// Runs several statements as one transaction.
    pub(super) async fn atomically(
        &self,
        query: Query<'_, sqlx::Sqlite, SqliteArguments>,
    ) -> Result<Vec<SqliteRow>> {
        let mut transaction = self.writer.begin_with("BEGIN IMMEDIATE").await?;
        let rows = query.fetch_all(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(rows)
    }
}

/// For compression, which would block the thread that serves other requests.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| StoreError::Unavailable(error.to_string()))?
}

pub(super) fn now() -> Micros {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// SQLite has no arrays, so lists are bound as JSON and read with `json_each`.
pub(super) fn json_list(items: impl Iterator<Item = impl Serialize>) -> String {
    serde_json::to_string(&Vec::from_iter(items)).unwrap_or_default()
}

pub(super) async fn heads(
    connection: impl sqlx::SqliteExecutor<'_>,
    paths: &[StreamPath],
) -> Result<Snapshot> {
    let query = sqlx::query("SELECT * FROM heads WHERE path IN (SELECT value FROM json_each($1))");
    let rows = query.bind(json_list(paths.iter().map(StreamPath::as_str))).fetch_all(connection).await?;
    columns::snapshot(now(), &rows)
}
