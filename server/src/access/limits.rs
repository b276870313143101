//! How much each credential may ask of a node: requests and bytes a second, and live readers.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Denial, caller::Role};
use crate::{
    config,
    model::text_claim,
    streams::{Budget, Permit},
};

/// So much of a rate may be used at once.
const BURST: Duration = Duration::from_secs(1);

/// Each use is paid for in time, and another is allowed while less than [`BURST`] is owed.
struct Rate {
    per_second: usize,
    paid_until: Mutex<Instant>,
}

impl Rate {
    /// `None` for no limit.
    fn new(per_second: usize) -> Option<Self> {
        (per_second > 0).then(|| Self { per_second, paid_until: Mutex::new(Instant::now()) })
    }

    fn cost(&self, amount: usize) -> Duration {
        Duration::from_secs_f64(amount as f64 / self.per_second as f64)
    }

    /// Fails with how long to wait. An amount that is more than a burst passes when nothing is owed.
    fn try_take(&self, amount: usize, now: Instant) -> Result<(), Duration> {
        let (mut paid_until, cost) = (self.paid_until.lock(), self.cost(amount));
        match (*paid_until - now + cost.min(BURST)).saturating_sub(BURST) {
            Duration::ZERO => *paid_until = now.max(*paid_until) + cost,
            wait => return Err(wait),
        }
        Ok(())
    }

    /// Returns how long to wait before using it.
    fn take(&self, amount: usize, now: Instant) -> Duration {
        let mut paid_until = self.paid_until.lock();
        *paid_until = now.max(*paid_until) + self.cost(amount);
        (*paid_until - now).saturating_sub(BURST)
    }
}

struct Use {
    requests: Option<Rate>,
    received: Option<Rate>,
    sent: Option<Rate>,
    live_readers: Option<Budget>,
}

/// A handle on one credential's limits, if it has any.
#[derive(Clone, Default)]
pub struct Allowance(Option<Arc<Use>>);

impl Allowance {
    /// For a request's body.
    pub fn receive(&self, bytes: usize) -> Result<(), Denial> {
        let rate = self.0.as_ref().and_then(|used| used.received.as_ref()).filter(|_| bytes > 0);
        rate.map_or(Ok(()), |rate| rate.try_take(bytes, Instant::now()))
            .map_err(|wait| Denial::RateLimited("sent too many bytes a second; nothing was stored", wait))
    }

    /// The limit on bytes a second, if there is one.
    pub fn send_rate(&self) -> Option<usize> {
        Some(self.0.as_ref()?.sent.as_ref()?.per_second)
    }

    /// Waits until so many bytes of a response may be sent.
    pub async fn send(&self, bytes: usize) {
        let rate = self.0.as_ref().and_then(|used| used.sent.as_ref());
        if let Some(wait) = rate.map(|rate| rate.take(bytes, Instant::now())).filter(|wait| !wait.is_zero()) {
            tokio::time::sleep(wait).await;
        }
    }

    pub fn admit_live_reader(&self) -> Result<Option<Permit>, Denial> {
        let places = self.0.as_ref().and_then(|used| used.live_readers.as_ref());
        places
            .map(|places| {
                places.try_take(1).ok_or(Denial::RateLimited("too many live readers", Duration::ZERO))
            })
            .transpose()
    }
}

pub(super) struct Limits {
    requests_per_second: usize,
    bytes_per_second: usize,
    live_readers: usize,
    claim: Option<String>,
    /// By a hash of the credential, or of its claim.
    in_use: Mutex<HashMap<u64, Arc<Use>>>,
    hasher: RandomState,
}

impl Limits {
    pub fn new(limits: &config::Limits) -> Self {
        Self {
            requests_per_second: limits.requests_per_second,
            bytes_per_second: limits.bytes_per_second,
            live_readers: limits.live_readers_per_credential,
            claim: limits.count_by_claim.clone(),
            in_use: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    pub fn count_request(&self, role: &Role, credential: Option<&str>) -> Result<Allowance, Denial> {
        let claimed = match (role, &self.claim) {
            _ if [self.requests_per_second, self.bytes_per_second, self.live_readers] == [0; 3] => {
                return Ok(Allowance(None));
            }
            // Such limits are sized for one user, and a back end acts for all of them.
            (Role::Trusted, Some(_)) if credential.is_some() => return Ok(Allowance(None)),
            (Role::Bearer(token), Some(name)) => text_claim(&token.claims, name),
            _ => None,
        };
        let unused = || {
            Arc::new(Use {
                requests: Rate::new(self.requests_per_second),
                received: Rate::new(self.bytes_per_second),
                sent: Rate::new(self.bytes_per_second),
                live_readers: (self.live_readers > 0).then(|| Budget::new(self.live_readers)),
            })
        };
        let key = self.hasher.hash_one(claimed.ok_or(credential));
        let used = self.in_use.lock().entry(key).or_insert_with(unused).clone();
        let counted = used.requests.as_ref().map_or(Ok(()), |rate| rate.try_take(1, Instant::now()));
        counted.map_err(|wait| Denial::RateLimited("made too many requests", wait))?;
        Ok(Allowance(Some(used)))
    }

    pub fn forget_idle(&self) {
        let (mut in_use, now) = (self.in_use.lock(), Instant::now());
        in_use.retain(|_, used| {
            Arc::strong_count(used) > 1
                || used.live_readers.as_ref().is_some_and(|places| places.used() > 0)
                || [&used.requests, &used.received, &used.sent]
                    .into_iter()
                    .flatten()
                    .any(|rate| *rate.paid_until.lock() > now)
        });
        in_use.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_allows_a_seconds_worth_at_once_and_a_larger_amount_on_credit() {
        let (rate, start) = (Rate::new(10).unwrap(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        assert_eq!((0..20).filter(|_| rate.try_take(1, at(0)).is_ok()).count(), 10);
        assert_eq!(rate.try_take(30, at(500)), Err(Duration::from_millis(500)));
        assert_eq!(rate.try_take(30, at(1000)), Ok(()));
        assert_eq!(rate.try_take(1, at(1000)), Err(Duration::from_millis(2100)));
        assert_eq!([5, 5, 5].map(|amount| rate.take(amount, at(9000)).as_millis()), [0, 0, 500]);
    }

    #[test]
    fn a_credential_is_remembered_while_it_has_a_reader() {
        let limits = Limits::new(&config::Limits { live_readers_per_credential: 1, ..Default::default() });
        let admit = || limits.count_request(&Role::Anonymous, None).unwrap().admit_live_reader();
        let reader = admit().unwrap();
        limits.forget_idle();
        assert!(admit().is_err());
        drop(reader);
        limits.forget_idle();
        assert!(limits.in_use.lock().is_empty());
    }
}
