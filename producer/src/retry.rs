use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::{Error, Result};

/// How temporary failures are retried.
///
/// The wait doubles from `initial_delay` to `max_delay`, and jitter adds up to as much again.
/// A longer `Retry-After` from the server takes its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RetryPolicy {
    pub(crate) initial_delay: Duration,
    max_delay: Duration,
    deadline: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            initial_delay: Duration::from_millis(50),
            max_delay: Duration::from_secs(2),
            deadline: Duration::from_secs(60),
        }
    }
}

impl RetryPolicy {
    /// The wait before the first retry. The default is 50 ms, and it must be above zero.
    #[must_use]
    pub fn initial_delay(mut self, delay: Duration) -> Self {
        self.initial_delay = delay;
        self
    }

    /// Where the wait stops doubling. The default is 2 s.
    #[must_use]
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.max_delay = delay;
        self
    }

    /// How long a call or a reader goes on retrying after the first of a run of failures.
    ///
    /// The default is 60 s. Zero never retries, and `Duration::MAX` never gives up. A producer has its own
    /// [`delivery_deadline`](crate::ProducerBuilder::delivery_deadline).
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.initial_delay.is_zero() || self.max_delay < self.initial_delay {
            return Err(Error::invalid_input("initial_delay must be above zero, and at most max_delay"));
        }
        Ok(())
    }

    pub(crate) fn backoff(&self, seed: u64) -> Backoff {
        let delays = ExponentialBuilder::new()
            .with_min_delay(self.initial_delay)
            .with_max_delay(self.max_delay)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(seed);
        Backoff(delays.build())
    }
}

/// The waits between the attempts of one request.
pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn next_delay(&mut self, retry_after: Option<Duration>) -> Duration {
        self.0.next().unwrap_or(Duration::MAX).max(retry_after.unwrap_or_default())
    }
}

/// A run of failures, which ends at the policy's deadline.
pub(crate) struct Retries {
    policy: RetryPolicy,
    run: Option<(Instant, Backoff)>,
}

impl Retries {
    pub fn new(policy: RetryPolicy) -> Self {
        Self { policy, run: None }
    }

    pub fn reset(&mut self) {
        self.run = None;
    }

    /// Waits until the next attempt is due, or returns `error` if that would be past the deadline.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        let (since, backoff) =
            self.run.get_or_insert_with(|| (Instant::now(), self.policy.backoff(fastrand::u64(..))));
        let delay = backoff.next_delay(error.retry_after());
        if since.elapsed().saturating_add(delay) > self.policy.deadline {
            return Err(error);
        }
        tracing::debug!(%error, ?delay, "retrying");
        tokio::time::sleep(delay).await;
        Ok(())
    }
}
