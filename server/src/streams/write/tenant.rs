//! What one node knows of a tenant's usage: the store's last count, and what the node has added or is adding.
//!
//! A count takes as long as the tenant has streams, so it is repeated seldom while the tenant is known to have room: it is
//! under half of its quota, and no other node has announced growth since. Each announces every 32nd of the quota that it
//! adds, so 16 of them cannot fill the other half unheard.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::model::Usage;

/// A count that is older is renewed in the background, and one that is older by [`RENEWAL_TIME`] more is not used.
pub const RENEW_AFTER: Duration = Duration::from_secs(3);
pub const RENEWAL_TIME: Duration = Duration::from_secs(2);
/// The same for a tenant that is known to have room. It bounds the harm of a lost hint.
const RENEW_WITH_ROOM_AFTER: Duration = Duration::from_secs(60);
const ANNOUNCED_PARTS: i64 = 32;
/// A tenant is counted for at most one part in so many of the time, however many streams it has.
const REST_AFTER_COUNT: u32 = 10;
/// A count that took longer for each stream met a stall, which says nothing about the next.
const LONGEST_PER_STREAM: Duration = Duration::from_micros(10);

pub(super) struct Tenant {
    pub path: String,
    /// Its name in hints.
    pub hash: u16,
    pub max: Usage,
    known: Mutex<Known>,
    /// Held for the length of a count.
    pub counting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Known {
    last_count: Option<Count>,
    /// By this node, since that count began.
    added: Usage,
    /// For writes that have not been answered.
    reserved: Usage,
    /// Added since this node last told the others.
    unannounced: Usage,
}

#[derive(Clone, Copy)]
pub(super) struct Count {
    pub usage: Usage,
    pub began_at: Instant,
    took: Duration,
    /// What the node had heard of the tenant's growth when it began: see [`crate::store::Peers::growth_heard`].
    heard: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Age {
    Fresh,
    /// It may be used while the next is made.
    Due,
    TooOld,
}

impl Count {
    pub fn new(usage: Usage, began_at: Instant, took: Duration, heard: Option<u32>) -> Self {
        let streams = usage.streams.try_into().unwrap_or(u32::MAX);
        Self { usage, began_at, took: took.min(LONGEST_PER_STREAM * streams), heard }
    }

    /// How long after its beginning the next should not begin.
    pub fn rest(&self) -> Duration {
        self.took * REST_AFTER_COUNT
    }
}

/// Room that a write may take. Other writes get it back when this is dropped.
pub(super) struct Reservation<'a> {
    tenant: &'a Tenant,
    pub amount: Usage,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut known = self.tenant.known.lock();
        known.reserved = known.reserved - self.amount;
    }
}

impl Tenant {
    pub fn new(path: String, max: Usage) -> Self {
        let (known, counting) = Default::default();
        Self { hash: crc32fast::hash(path.as_bytes()) as u16, path, max, known, counting }
    }

    pub fn last_count(&self) -> Option<Count> {
        self.known.lock().last_count
    }

    /// Of the last count, given what the node has heard by now.
    pub fn age(&self, now: Instant, heard: Option<u32>) -> Age {
        let known = self.known.lock();
        let Some(count) = known.last_count else { return Age::TooOld };
        let has_room = heard.is_some() && heard == count.heard && !known.used().is_over_part_of(self.max, 2);
        let renew_at =
            count.began_at + count.rest().max(if has_room { RENEW_WITH_ROOM_AFTER } else { RENEW_AFTER });
        match now.checked_duration_since(renew_at) {
            None => Age::Fresh,
            Some(late) if late < RENEWAL_TIME.max(2 * count.took) => Age::Due,
            Some(_) => Age::TooOld,
        }
    }

    pub fn added(&self) -> Usage {
        self.known.lock().added
    }

    /// Returns whether the other nodes must be told.
    pub fn add(&self, added: Usage) -> bool {
        let mut known = self.known.lock();
        let unannounced = known.unannounced + added;
        let must_announce = unannounced.is_over_part_of(self.max, ANNOUNCED_PARTS);
        known.added = known.added + added;
        known.unannounced = if must_announce { Usage::default() } else { unannounced };
        must_announce
    }

    /// `added_before` is what had been added when the count began.
    pub fn counted(&self, count: Count, added_before: Usage) {
        let mut known = self.known.lock();
        (known.last_count, known.added) = (Some(count), known.added - added_before);
    }

    /// Never a part of what is wanted, which would be of no use and keep smaller writes out.
    pub fn reserve(&self, wanted: Usage) -> Reservation<'_> {
        let mut known = self.known.lock();
        let amount = wanted.fitting(self.max - known.used() - known.reserved);
        known.reserved = known.reserved + amount;
        Reservation { tenant: self, amount }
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

    fn counted(streams: i64, at: Instant, took: Duration, heard: Option<u32>) -> Tenant {
        let tenant = Tenant::new("t".into(), Usage { streams: 1_000_000, bytes: 3200 });
        tenant.counted(Count::new(Usage { streams, bytes: 0 }, at, took, heard), Usage::default());
        tenant
    }

    #[test]
    fn a_count_that_met_a_stall_does_not_put_off_the_next() {
        let (now, stalled) = (Instant::now(), Duration::from_secs(2));
        let age = |streams| counted(streams, now, stalled, None).age(now + RENEW_AFTER, None);
        assert_eq!([age(1000), age(1_000_000)], [Age::Due, Age::Fresh]);
    }

    #[test]
    fn a_count_lasts_only_while_the_tenant_is_known_to_have_room() {
        let (now, bytes) = (Instant::now(), |bytes| Usage { streams: 0, bytes });
        let (tenant, later) = (counted(1, now, Duration::ZERO, Some(7)), now + RENEW_AFTER + RENEWAL_TIME);
        assert_eq!(
            [Some(7), Some(8), None].map(|heard| tenant.age(later, heard)),
            [Age::Fresh, Age::TooOld, Age::TooOld]
        );
        assert_eq!(tenant.age(now + RENEW_WITH_ROOM_AFTER, Some(7)), Age::Due);

        assert_eq!(
            [60, 40, 1, 100, 1399].map(|added| tenant.add(bytes(added))),
            [false, false, true, false, true]
        );
        assert_eq!(tenant.age(later, Some(7)), Age::Fresh);
        tenant.add(bytes(1));
        assert_eq!(tenant.age(later, Some(7)), Age::TooOld);
    }
}
