//! Which shard holds a stream. That follows from its path, and can be told from its id.

use std::ops::Range;

use aws_lc_rs::digest::{SHA256, digest};

use super::{StreamId, StreamPath};

/// A number of shards, which is fixed when the schema is made. A store without shards counts as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sharding(usize);

impl Sharding {
    pub const ONE: Self = Self(1);
    pub const MAX: usize = 256;

    pub fn new(count: usize) -> Option<Self> {
        (1..=Self::MAX).contains(&count).then_some(Self(count))
    }

    pub fn count(self) -> usize {
        self.0
    }

    pub fn all(self) -> Range<usize> {
        0..self.0
    }

    /// How many batches of appends a node saves on one server at once. Each shard's batches take turns, so with several
    /// shards there are at least four.
    pub fn writers(self, configured: usize) -> usize {
        configured.max(self.0.min(4))
    }

    /// By SHA-256, because `tailwater.shard_of` must work out the same in SQL.
    pub fn of_path(self, path: &StreamPath) -> usize {
        if self == Self::ONE {
            return 0;
        }
        let hash = digest(&SHA256, path.as_str().as_bytes());
        hash.as_ref().first_chunk().map_or(0, |first| u32::from_be_bytes(*first) as usize % self.0)
    }

    pub fn of(self, stream: StreamId) -> usize {
        stream.rem_euclid(self.0 as i64) as usize
    }

    /// The first id from `least` on that lies in the shard.
    pub fn id_in(self, shard: usize, least: StreamId) -> StreamId {
        least + (shard as i64 - least).rem_euclid(self.0 as i64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::{path, seeded};

    #[test]
    fn the_shard_of_a_path_is_fixed() {
        // The SHA-256 of "abc" begins with ba7816bf.
        assert_eq!(
            [1, 7, 256].map(|count| Sharding(count).of_path(&path("abc"))),
            [0, 0xba78_16bf % 7, 0xbf]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_id_tells_its_shard(count in 1..=Sharding::MAX, shard in 0..Sharding::MAX, least in 0..i64::MAX / 2) {
            let (sharding, shard) = (Sharding(count), shard % count);
            let id = sharding.id_in(shard, least);
            prop_assert!((least..least + count as i64).contains(&id));
            prop_assert_eq!(sharding.of(id), shard);
        }
    }
}
