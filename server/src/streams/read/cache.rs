//! The node's cache of durable data.

use std::ops::Range;

use bytes::Bytes;
use quick_cache::{OptionsBuilder, Weighter};

use crate::model::{Contents, Frame, Head, Position, StreamId};

/// Each means the same bytes for good, even across a restore.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// With the history token of its end. The value has no index.
    Range(StreamId, u64, Range<Position>),
    /// An archived segment.
    Frame(Frame),
}

impl Key {
    /// One stream must hold all of `range`.
    pub fn range(head: &Head, range: &Range<Position>) -> Self {
        Self::Range(head.holder(range.start).id, head.history.token_at(range.end), range.clone())
    }
}

#[derive(Clone)]
pub(super) struct ByLength;

impl Weighter<Key, Contents> for ByLength {
    fn weight(&self, _: &Key, contents: &Contents) -> u64 {
        (contents.data.len() + contents.index.len()) as u64 + 256
    }
}

pub(super) type Cache = quick_cache::sync::Cache<Key, Contents, ByLength>;

pub(super) fn with_capacity(bytes: u64) -> Cache {
    // One shard, or each would have room for only a few slices.
    match OptionsBuilder::new().shards(1).estimated_items_capacity(4096).weight_capacity(bytes).build() {
        Ok(options) => Cache::with_options(options, ByLength, Default::default(), Default::default()),
        Err(_) => Cache::with_weighter(4096, bytes, ByLength),
    }
}

pub(super) fn without_index(data: Bytes) -> Contents {
    Contents { index: Bytes::new(), data }
}
