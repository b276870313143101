//! What one node knows of a tenant's usage: the store's last count, and what the node has added or is adding.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::Usage;

/// A count that is older is renewed in the background, and one that is older by [`RENEWAL_TIME`] more is not used.
pub const RENEW_AFTER: Duration = Duration::from_secs(3);
pub const RENEWAL_TIME: Duration = Duration::from_secs(2);
/// A tenant is counted for at most one part in so many of the time, however many streams it has.
const REST_AFTER_COUNT: u32 = 10;
/// A count that took longer for each stream met a stall, which says nothing about the next.
const LONGEST_PER_STREAM: Duration = Duration::from_micros(10);

pub(super) struct Tenant {
    pub path: Arc<str>,
    pub max: Usage,
    known: Mutex<Known>,
    /// Held for the length of a count.
    pub counting: Arc<tokio::sync::Mutex<()>>,
    /// Held by a write that is tried again near the limit, so that such writes do not all get the same room.
    pub retrying: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Known {
    last_count: Option<Count>,
    /// By this node, since that count began.
    added: Usage,
    /// For writes that have not been answered.
    reserved: Usage,
}

#[derive(Clone, Copy)]
pub(super) struct Count {
    pub usage: Usage,
    pub began_at: Instant,
    took: Duration,
}

impl Count {
    pub fn new(usage: Usage, began_at: Instant, took: Duration) -> Self {
        let streams = usage.streams.try_into().unwrap_or(u32::MAX);
        Self { usage, began_at, took: took.min(LONGEST_PER_STREAM * streams) }
    }

    /// How long after its beginning the next should not begin.
    pub fn rest(&self) -> Duration {
        self.took * REST_AFTER_COUNT
    }

    pub fn renew_at(&self) -> Instant {
        self.began_at + RENEW_AFTER.max(self.rest())
    }

    pub fn is_usable(&self, now: Instant) -> bool {
        now < self.renew_at() + RENEWAL_TIME.max(2 * self.took)
    }
}

/// Room that a write may take. Other writes get it back when this is dropped.
pub(super) struct Reservation<'a> {
    tenant: &'a Tenant,
    amount: Usage,
    /// Before it, and after those that were made earlier.
    pub left: Usage,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut known = self.tenant.known.lock();
        known.reserved = known.reserved - self.amount;
    }
}

impl Tenant {
    pub fn new(path: Arc<str>, max: Usage) -> Self {
        let (known, counting, retrying) = Default::default();
        Self { path, max, known, counting, retrying }
    }

    pub fn last_count(&self) -> Option<Count> {
        self.known.lock().last_count
    }

    pub fn added(&self) -> Usage {
        self.known.lock().added
    }

    pub fn add(&self, added: Usage) {
        let mut known = self.known.lock();
        known.added = known.added + added;
    }

    /// `added_before` is what had been added when the count began.
    pub fn counted(&self, count: Count, added_before: Usage) {
        let mut known = self.known.lock();
        (known.last_count, known.added) = (Some(count), known.added - added_before);
    }

    /// Leaves out writes that are under way, which may yet add nothing.
    pub fn left(&self) -> Usage {
        self.max - self.known.lock().used()
    }

    /// Reserves as much of `wanted` as is left.
    pub fn reserve(&self, wanted: Usage) -> Reservation<'_> {
        let mut known = self.known.lock();
        let left = self.max - known.used() - known.reserved;
        let amount = wanted.least(left).most(Usage::default());
        known.reserved = known.reserved + amount;
        Reservation { tenant: self, amount, left }
    }
}

impl Known {
    fn used(&self) -> Usage {
        self.last_count.map_or(self.added, |count| count.usage + self.added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_met_a_stall_does_not_put_off_the_next() {
        let (now, stalled) = (Instant::now(), Duration::from_secs(2));
        let renew_at = |streams| Count::new(Usage { streams, bytes: 0 }, now, stalled).renew_at();
        assert_eq!([renew_at(1000), renew_at(1_000_000)], [now + RENEW_AFTER, now + 10 * stalled]);
    }
}
