//! The statements that find segments, and make them from rows.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::{columns::Fields, error::Result};
use crate::model::{ChunkIndex, Contents, Frame, Layout, Micros, Position, Segment, StreamId, Unpacked};

/// How many columns [`segment`] reads, and so the index of the first that a query selects after them.
pub(super) const AFTER_SEGMENT: usize = 9;
/// The most segments in [`Stored`].
pub(super) const SEGMENTS_PER_READ: i64 = 256;

/// What holds a position.
#[derive(Debug, Clone, PartialEq)]
pub enum Located {
    Row(ChunkIndex),
    /// With its index, which is empty if it is archived.
    Segment(Segment, Bytes),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Stored {
    /// Cut to the range that was asked for.
    Rows(Bytes),
    /// In order, each with all its data, which is empty if it is archived.
    Segments(Vec<(Segment, Bytes)>),
}

/// Segments that are to take the place of some of a stream's rows.
#[derive(Debug, Clone)]
pub struct Packed {
    pub stream: StreamId,
    /// The range of those rows, and how many they are.
    pub range: Range<Position>,
    pub rows: usize,
    /// The segment before them, if it goes too.
    pub extended: Option<Segment>,
    pub segments: Vec<(Segment, Contents)>,
}

impl Packed {
    /// The streams of which all that was packed has been removed, given the stream of each removed row and segment and
    /// a count. `None` if some stream lost only a part.
    pub(super) fn all_or_nothing<'a>(
        packed: &'a [Self],
        removed: &[(StreamId, i64)],
    ) -> Option<Vec<&'a Self>> {
        let mut counts = foldhash::HashMap::<StreamId, usize>::default();
        removed.iter().for_each(|(stream, count)| *counts.entry(*stream).or_default() += *count as usize);
        let touched = packed.iter().filter(|packed| counts.contains_key(&packed.stream));
        let is_whole =
            |packed: &Self| counts[&packed.stream] == packed.rows + usize::from(packed.extended.is_some());
        touched.map(|packed| is_whole(packed).then_some(packed)).collect()
    }
}

/// The room that data of each age takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoredBytes {
    pub rows: i64,
    pub segments: i64,
    pub objects: i64,
}

impl StoredBytes {
    pub(super) fn from_row(row: &impl Fields) -> Result<Self> {
        Ok(Self { rows: row.int(0)?, segments: row.int(1)?, objects: row.int(2)? })
    }
}

#[async_trait]
pub trait Segments {
    /// Of those streams that exist.
    async fn layouts(&self, streams: &[StreamId]) -> Result<Vec<Layout>>;

    /// Up to `limit` of each stream's rows that begin within the range beside it, in order, with their data.
    async fn rows(
        &self,
        ranges: &[(StreamId, Range<Position>)],
        limit: usize,
    ) -> Result<Vec<(StreamId, ChunkIndex, Vec<u8>)>>;

    /// Up to `each` segments of each stream that are in the database and no newer than the time beside it, in order.
    async fn unarchived(
        &self,
        cutoffs: &[(StreamId, Micros)],
        each: usize,
        limit: usize,
    ) -> Result<Vec<Segment>>;

    /// Those of these segments that are still in the database and unchanged, in the same order.
    async fn contents(&self, segments: &[Segment]) -> Result<Vec<(Segment, Contents)>>;

    /// Swaps rows for segments, and returns the streams for which it did. It skips one whose rows have gone, or that
    /// its head needs, and all if the database's boot is no longer the one from before the rows were read.
    async fn pack(&self, boot: i64, packed: Vec<Packed>) -> Result<Vec<StreamId>>;

    async fn stored_bytes(&self) -> Result<StoredBytes>;
}

/// From `stream_id, position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len`.
pub(super) fn segment(row: &impl Fields) -> Result<Segment> {
    let frame =
        |object| Ok::<_, super::StoreError>(Frame { object, range: row.int(7)?..row.int(7)? + row.int(8)? });
    Ok(Segment {
        stream: row.int(0)?,
        range: row.int(1)?..row.int(2)?,
        oldest_at: row.int(3)?,
        newest_at: row.int(4)?,
        checksum: row.int(5)?,
        frame: row.maybe_int(6)?.map(frame).transpose()?,
    })
}

/// From the columns of a segment and then its `bounds`, or else after those from the columns of a row.
pub(super) fn located(row: &impl Fields, unpack: fn(&[u8]) -> Bytes) -> Result<Option<Located>> {
    Ok(match (row.maybe_int(0)?, row.maybe_int(AFTER_SEGMENT + 1)?) {
        (Some(_), _) => Some(Located::Segment(segment(row)?, unpack(row.blob(AFTER_SEGMENT)?))),
        (None, Some(_)) => Some(Located::Row(row.chunk_index(AFTER_SEGMENT + 1)?)),
        (None, None) => None,
    })
}

/// From the columns of a segment, and then `bounds, data`.
pub(super) fn with_contents(row: &impl Fields, unpack: fn(&[u8]) -> Bytes) -> Result<(Segment, Contents)> {
    let (index, data) = (unpack(row.blob(AFTER_SEGMENT)?), unpack(row.blob(AFTER_SEGMENT + 1)?));
    Ok((segment(row)?, Contents { index, data }))
}

/// From `stream_id`, the columns of [`Fields::chunk_index`], and `data`.
pub(super) fn row_with_data(row: &impl Fields) -> Result<(StreamId, ChunkIndex, Vec<u8>)> {
    Ok((row.int(0)?, row.chunk_index(1)?, row.blob(6)?.to_vec()))
}

/// From the columns of the last segment, and then those of the other fields.
pub(super) fn layout(row: &impl Fields) -> Result<Layout> {
    let number = |index| row.int(AFTER_SEGMENT + index);
    let rows = match row.maybe_int(AFTER_SEGMENT + 1)? {
        Some(position) => {
            Some(Unpacked { position, messages: number(2)?, oldest_at: number(3)?, newest_at: number(4)? })
        }
        None => None,
    };
    Ok(Layout {
        last_segment: row.maybe_int(0)?.map(|_| segment(row)).transpose()?,
        stream: number(0)?,
        rows,
        packable_to: number(5)?,
        unarchived: row.maybe_int(AFTER_SEGMENT + 6)?.zip(row.maybe_int(AFTER_SEGMENT + 7)?),
        has_producer_rows: row.flag(AFTER_SEGMENT + 8)?,
    })
}
