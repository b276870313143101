//! Waiting for conditions instead of sleeping.

use std::time::{Duration, Instant};

/// How long anything that should happen may take. Generous, because it only ends a failing test.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `holds` returns true. `what` completes "timed out waiting until ...".
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let mut backoff = Backoff::new(what);
    while !holds().await {
        backoff.pause().await;
    }
}

/// Polls until `probe` returns a value.
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let mut backoff = Backoff::new(what);
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        backoff.pause().await;
    }
}

/// Awaits `future`, for at most [`PATIENCE`].
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}

/// The pauses of a polling loop. Unlike an async closure, it leaves the loop's future `Send`.
pub(crate) struct Backoff<'a> {
    what: &'a str,
    started: Instant,
}

impl<'a> Backoff<'a> {
    pub(crate) fn new(what: &'a str) -> Self {
        Self { what, started: Instant::now() }
    }

    pub(crate) async fn pause(&mut self) {
        let waited = self.started.elapsed();
        assert!(waited < PATIENCE, "timed out waiting until {}", self.what);
        tokio::time::sleep((waited / 10).clamp(Duration::from_millis(5), Duration::from_millis(100))).await;
    }
}
