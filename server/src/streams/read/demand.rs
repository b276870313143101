//! Which ranges are worth a place in the read cache.

use std::{
    hash::{BuildHasher, Hash},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use quick_cache::sync::Cache;

/// A range is in demand when it is asked for again while the cache could still have held it. So
/// reading a stream larger than the cache, once or time after time, neither fills nor flushes it.
pub(super) struct Demand {
    cache_bytes: u64,
    /// Bytes that were read and not cached, in all.
    passed: AtomicU64,
    /// By the hash of a range: `passed` when it was last asked for.
    asked_at: Cache<u64, u64>,
    hasher: foldhash::quality::RandomState,
}

impl Demand {
    pub(super) fn new(cache_bytes: u64) -> Self {
        Self {
            cache_bytes,
            passed: AtomicU64::new(0),
            asked_at: Cache::new(8192),
            hasher: Default::default(),
        }
    }

    /// Notes a cache miss, and says whether to cache the range this time.
    pub(super) fn admits(&self, range: impl Hash, len: u64) -> bool {
        let hash = self.hasher.hash_one(range);
        let is_recent = |asked_at| self.passed.load(Relaxed).saturating_sub(asked_at) <= self.cache_bytes;
        let admitted = self.asked_at.get(&hash).is_some_and(is_recent);
        if !admitted {
            self.asked_at.insert(hash, self.passed.fetch_add(len, Relaxed));
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_read_is_cached_only_if_the_stream_fits() {
        let demand = Demand::new(100);
        let admitted = |stream: &str, slices| (0..slices).filter(|n| demand.admits((stream, n), 10)).count();
        assert_eq!([admitted("large", 11), admitted("large", 11), admitted("large", 11)], [0, 0, 0]);
        assert_eq!([admitted("small", 10), admitted("small", 10)], [0, 10]);
    }
}
