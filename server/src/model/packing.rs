//! When a stream's rows are packed.

use std::time::Duration;

use super::{Head, Micros, Position, SECOND, SEGMENT_BYTES, Segment, StreamId, micros};

/// These two count in multiples of [`Packing::after`]. An open stream is at rest once it has been quiet for so long.
const QUIET_SPELL: i64 = 3;
/// A stream that is written slowly and never rests is packed when its first row is so old.
const LONGEST_WAIT: i64 = 30;
/// A busy stream is packed once it has this much.
const WORTHWHILE_BYTES: i64 = SEGMENT_BYTES / 4;
/// A last segment that is smaller is packed again with the rows that follow it.
const SMALL_SEGMENT: i64 = 8 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Packing {
    pub is_on: bool,
    /// How long after an append a stream is first looked at, and how often from then on.
    pub after: Duration,
}

impl Default for Packing {
    fn default() -> Self {
        Self { is_on: true, after: Duration::from_secs(20) }
    }
}

/// Where a stream's own data is kept.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    pub stream: StreamId,
    pub rows: Option<Unpacked>,
    /// The head needs the rows from here on, until the stream is closed or at rest.
    pub packable_to: Position,
    pub last_segment: Option<Segment>,
    /// The position and the `newest_at` of the first segment that is still in the database.
    pub unarchived: Option<(Position, Micros)>,
    pub has_producer_rows: bool,
}

/// The rows after the last segment, without those that were trimmed and that no fork can need.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unpacked {
    pub position: Position,
    /// How many come before the first of them.
    pub messages: i64,
    pub oldest_at: Micros,
    pub newest_at: Micros,
}

impl Packing {
    pub fn period(&self) -> Micros {
        micros(self.after).max(SECOND)
    }

    pub fn is_quiet(&self, layout: &Layout, now: Micros) -> bool {
        layout.rows.is_none_or(|rows| rows.newest_at + QUIET_SPELL * micros(self.after) <= now)
    }

    /// The position up to which rows are to be packed now, if any are.
    pub fn target(&self, head: &Head, layout: &Layout, is_at_rest: bool, now: Micros) -> Option<Position> {
        let rows = layout.rows.filter(|_| self.is_on)?;
        let target = if is_at_rest { head.tail.position } else { layout.packable_to };
        let is_worthwhile = is_at_rest
            || target - rows.position >= WORTHWHILE_BYTES
            || rows.oldest_at + LONGEST_WAIT * micros(self.after) <= now;
        (is_worthwhile && rows.position < target).then_some(target)
    }
}

impl Layout {
    /// The segment that the rows should join, so that a stream with rare messages does not get a segment for each.
    pub fn segment_to_extend(&self) -> Option<&Segment> {
        let next = self.rows?.position;
        let is_small = |last: &&Segment| last.frame.is_none() && last.len() < SMALL_SEGMENT;
        self.last_segment.as_ref().filter(is_small).filter(|last| last.range.end == next)
    }
}
