//! Why a request did not succeed, and the patience that rides out short faults of the database.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, Retryable};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    model::Refusal,
    store::{BucketError, StoreError},
};

/// All but [`Failure::OutcomeUnknown`] mean that nothing was stored. The messages are shown to clients.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}; nothing was stored, and deleting or trimming streams makes room")]
    OverQuota(String),
    #[error("the server is overloaded: {0}; nothing was stored, so try again")]
    Overloaded(&'static str),
    #[error("the database is unavailable; nothing was stored, so try again")]
    Unavailable,
    #[error("the database's disk is full; nothing was stored")]
    DiskFull,
    #[error("the connection to the database was cut during the commit; the write may or may not be stored")]
    OutcomeUnknown,
    #[error("the data was deleted or trimmed while it was being read; try again")]
    Vanished,
    #[error(transparent)]
    Archive(#[from] BucketError),
    /// With the cause, which is not for clients.
    #[error("the database refused the request; the server's log has the cause")]
    Internal(String),
}

impl Failure {
    /// For a statement that changes something, and that may have been cut after it did.
    pub(super) fn of_a_write(self) -> Self {
        if self == Self::Unavailable { Self::OutcomeUnknown } else { self }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_)
            | StoreError::ReadOnly(_)
            | StoreError::NoSlots(_)
            | StoreError::Contended
            | StoreError::Outdated => Self::Unavailable,
            StoreError::DiskFull(_) => Self::DiskFull,
            StoreError::WindowsFull => Self::Overloaded("its memory for ephemeral messages is full"),
            StoreError::Rejected(cause) => {
                tracing::error!(cause, "the database refused a statement");
                Self::Internal(cause)
            }
        }
    }
}

/// For work on much data, which would block the thread that serves other requests.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Failure> {
    spawn_blocking(work).await.map_err(|_| Failure::Unavailable)
}

/// Pauses that start short, since a broken connection usually just needs replacing. They never run out.
pub(super) fn pauses() -> ExponentialBackoff {
    let (first, longest) = (Duration::from_millis(1), Duration::from_millis(256));
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times().build()
}

pub(super) async fn in_time<T>(
    deadline: Instant,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    timeout_at(deadline, call).await.unwrap_or_else(|_| Err(StoreError::timed_out()))
}

/// Repeats a call until it succeeds, fails for good, or `wait` is over.
pub(super) async fn patiently<T, F>(wait: Duration, call: impl FnMut() -> F) -> Result<T, Failure>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let repeated = call.retry(pauses()).sleep(sleep).when(StoreError::is_transient);
    let repeated =
        repeated.notify(|error, _| tracing::debug!(%error, "a statement failed and will be repeated"));
    Ok(in_time(Instant::now() + wait, repeated).await?)
}
