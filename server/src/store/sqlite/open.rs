//! Locks the data directory and opens the database in it.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use sqlx::{
    ConnectOptions,
    migrate::Migrate,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{shared::Sqlite, windows::Windows};
use crate::store::{OpenError, schema::Schema};

pub(super) const FILE: &str = "tailwater.db";
const READERS: u32 = 4;

impl Sqlite {
    /// Creates what is missing, and brings the schema up to date.
    pub async fn open(directory: &Path, ephemeral_bytes: usize) -> Result<Self, OpenError> {
        Self::try_open(directory, ephemeral_bytes).await.map_err(|error| {
            error.within(format_args!("cannot use the data directory {}", directory.display()))
        })
    }

    async fn try_open(directory: &Path, ephemeral_bytes: usize) -> Result<Self, OpenError> {
        let directory = directory.to_owned();
        let locking = tokio::task::spawn_blocking(move || lock(&directory).map(|lock| (directory, lock)));
        let (directory, lock) = locking.await.map_err(|error| OpenError(error.to_string()))??;

        let options = SqliteConnectOptions::new()
            .filename(directory.join(FILE))
            .synchronous(SqliteSynchronous::Full)
            // Without this, macOS acknowledges a flush that is still in the drive's cache.
            .pragma("fullfsync", "on")
            .disable_statement_logging();
        let pool =
            || SqlitePoolOptions::new().test_before_acquire(false).idle_timeout(None).max_lifetime(None);
        let writing = options.clone().create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
        let writing = writing.pragma("journal_size_limit", "67108864").pragma("cache_size", "-16384");
        // Each busy stream's last index page is written by nearly every commit, and a checkpoint copies it only once.
        let writing = writing.pragma("wal_autocheckpoint", "8192");
        let writing = writing.pragma("temp_store", "memory");
        let writer = pool().max_connections(1).connect_with(writing).await?;

        let schema = Schema::new(tailwater_migrations::SQLITE, "migrations");
        let mut connection = writer.acquire().await?;
        connection.ensure_migrations_table("migrations").await?;
        if !schema.is_current(&mut *connection).await? {
            schema.migrate(&mut *connection).await?;
        }
        drop(connection);

        Ok(Self {
            directory,
            readers: pool().max_connections(READERS).connect_with(options.read_only(true)).await?,
            writer,
            windows: Arc::new(Mutex::new(Windows::new(ephemeral_bytes))),
            boot: crate::random::number() as i64,
            lock,
        })
    }
}

/// The lock belongs to the open file, so it goes with the process however that ends.
fn lock(directory: &Path) -> Result<File, OpenError> {
    let file = fs::create_dir_all(directory)
        .and_then(|()| File::create(directory.join("lock")))
        .map_err(|error| OpenError(error.to_string()))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(OpenError(
            "it is locked, in use by another tailwater server; stop that first, or give several nodes --database-url".into(),
        )),
        Err(TryLockError::Error(error)) => Err(OpenError(error.to_string())),
    }
}
