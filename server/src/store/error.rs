//! What can go wrong in a store, sorted by what the caller should do about it.

use sqlx::{postgres::PgDatabaseError, sqlite::SqliteError};

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    /// Try again after a pause.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// Like `Unavailable`: a failover may be under way.
    #[error("the database takes no writes: {0}")]
    ReadOnly(String),
    /// Like `Unavailable`.
    #[error("the database takes no more connections: {0}")]
    NoSlots(String),
    /// Another transaction was in the way. Try again.
    #[error("another transaction holds the rows")]
    Contended,
    /// The batch came too late, or the database has restarted since it was decided. Decide it again.
    #[error("the batch is out of date")]
    Outdated,
    #[error("the database's disk is full: {0}")]
    DiskFull(String),
    #[error("the memory for ephemeral messages is full")]
    WindowsFull,
    /// The same request would fail again.
    #[error("the database refused a statement: {0}")]
    Rejected(String),
}

impl StoreError {
    pub fn timed_out() -> Self {
        Self::Unavailable("it did not answer in time".into())
    }

    pub fn worker_down() -> Self {
        Self::Unavailable("a worker does not answer".into())
    }

    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unavailable(_) | Self::ReadOnly(_) | Self::NoSlots(_) | Self::Contended | Self::Outdated
        )
    }

    pub(super) fn read_only(is_standby: bool) -> Self {
        let state = if is_standby { "in recovery" } else { "read-only" };
        Self::ReadOnly(format!("the server is {state}; the URL must lead to a primary that takes writes"))
    }

    /// The message without its kind.
    pub(super) fn cause(&self) -> &str {
        match self {
            Self::Unavailable(cause)
            | Self::ReadOnly(cause)
            | Self::NoSlots(cause)
            | Self::DiskFull(cause)
            | Self::Rejected(cause) => cause,
            Self::Contended | Self::Outdated | Self::WindowsFull => "it is busy",
        }
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error::{ColumnDecode, ColumnIndexOutOfBounds, ColumnNotFound, Database, Decode, Encode};
        let cause = cause(&error);
        match &error {
            Database(error) if error.is_unique_violation() => Self::Contended,
            Database(error) if error.try_downcast_ref::<SqliteError>().is_some() => {
                // The low byte is SQLite's primary result code.
                match error.code().and_then(|code| code.parse::<u32>().ok()).map(|code| code & 0xFF) {
                    Some(5 | 6) => Self::Contended,
                    Some(13) => Self::DiskFull(cause),
                    Some(7 | 8 | 10 | 14) => Self::Unavailable(cause),
                    _ => Self::Rejected(cause),
                }
            }
            Database(error) => match error.try_downcast_ref::<PgDatabaseError>().map_or("", |e| e.code()) {
                "55P03" | "40001" | "40P01" => Self::Contended,
                "53100" => Self::DiskFull(cause),
                "53300" => Self::NoSlots(cause),
                "08P01" if cause.contains("max_client_conn") => Self::NoSlots(cause),
                "25006" => Self::ReadOnly(cause),
                // Citus has no code of its own for some losses of a worker.
                "XX000" if cause.contains("connection") || cause.contains("transaction") => {
                    Self::Unavailable(cause)
                }
                // Bad data, a broken constraint, a program limit or corruption.
                code if ["22", "23", "54", "XX"].iter().any(|class| code.starts_with(class)) => {
                    Self::Rejected(cause)
                }
                // Outages, and also missing tables and rights, which a restore in progress causes.
                _ => Self::Unavailable(cause),
            },
            ColumnDecode { .. }
            | ColumnIndexOutOfBounds { .. }
            | ColumnNotFound(_)
            | Decode(_)
            | Encode(_) => Self::Rejected(cause),
            _ => Self::Unavailable(cause),
        }
    }
}

/// The cause on one line, without sqlx's preamble.
pub(super) fn cause(error: &sqlx::Error) -> String {
    let cause = match error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    };
    let remedy = match cause.contains("invalid peer certificate") {
        true if cause.contains("UnsupportedCertVersion") => {
            "; the server has an X.509 version 1 certificate, as Citus makes for itself; give it one of version 3, \
             or on a private network use sslmode=disable"
        }
        true => {
            "; the URL has it verified, so name its authority's file in sslrootcert, and a host that it lists; \
             for another host, use sslmode=verify-ca, set SSL_CERT_FILE to the same file and unset SSL_CERT_DIR"
        }
        false => "",
    };
    cause.replace('\n', " ") + remedy
}

/// Why a store could not be opened: one line for the operator, with no password in it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OpenError(pub(super) String);

impl From<sqlx::Error> for OpenError {
    fn from(error: sqlx::Error) -> Self {
        Self(cause(&error))
    }
}

impl OpenError {
    pub(super) fn within(self, what: impl std::fmt::Display) -> Self {
        Self(format!("{what}: {}", self.0))
    }
}
