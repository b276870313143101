//! Segments: rows that have been packed together, in the database or in an object.

mod index;
#[cfg(test)]
mod tests;

use std::{io, ops::Range};

use bytes::Bytes;
pub use index::indexed_rows;

use super::{ChunkIndex, Micros, ObjectId, Position, StreamId};

/// No segment reaches across a multiple of this, so the slices of a long read take whole segments.
pub const SEGMENT_BYTES: i64 = 256 << 10;
/// Far more than any segment's data and index take. It bounds what a damaged frame can ask for.
const MAX_CONTENTS: u64 = 16 << 20;

/// A segment without its contents.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub stream: StreamId,
    pub range: Range<Position>,
    /// These two: when its rows were committed.
    pub oldest_at: Micros,
    pub newest_at: Micros,
    /// The CRC-32 of the index in the high half, and of the data in the low one.
    pub checksum: i64,
    /// `None` while the contents are in the database.
    pub frame: Option<Frame>,
}

/// The bytes of an object that hold one segment: its data and then its index, as one zstd frame.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    pub object: ObjectId,
    pub range: Range<i64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Contents {
    pub index: Bytes,
    pub data: Bytes,
}

/// What was read is not what was stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Damaged;

fn check(bytes: &[u8], crc: u32) -> Result<(), Damaged> {
    if crc32fast::hash(bytes) == crc { Ok(()) } else { Err(Damaged) }
}

impl Segment {
    pub fn len(&self) -> i64 {
        self.range.end - self.range.start
    }

    pub fn check_data(&self, data: &[u8]) -> Result<(), Damaged> {
        if data.len() as i64 == self.len() { check(data, self.checksum as u32) } else { Err(Damaged) }
    }

    pub fn check_index(&self, index: &[u8]) -> Result<(), Damaged> {
        check(index, (self.checksum >> 32) as u32)
    }

    pub fn check(&self, contents: &Contents) -> Result<(), Damaged> {
        self.check_data(&contents.data).and(self.check_index(&contents.index))
    }

    /// The reverse of [`Contents::to_frame`].
    pub fn open_frame(&self, frame: &[u8]) -> Result<Contents, Damaged> {
        let mut data = Bytes::from(decompress(frame)?);
        let contents = Contents { index: data.split_off(data.len().min(self.len() as usize)), data };
        self.check(&contents).map(|()| contents)
    }

    /// The segment's frame, checked, from the whole of its object.
    pub fn frame_in(&self, object: &Bytes) -> Result<Bytes, Damaged> {
        let Range { start, end } = self.frame.as_ref().ok_or(Damaged)?.range;
        let frame = object.get(start as usize..end as usize).ok_or(Damaged)?;
        self.open_frame(frame).map(|_| object.slice_ref(frame))
    }
}

impl Contents {
    pub fn to_frame(&self) -> io::Result<Vec<u8>> {
        compress(&[&self.data[..], &self.index[..]].concat())
    }
}

pub fn compress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(bytes, zstd::DEFAULT_COMPRESSION_LEVEL)
}

pub fn decompress(frame: &[u8]) -> Result<Vec<u8>, Damaged> {
    let len =
        zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().filter(|len| *len <= MAX_CONTENTS);
    zstd::bulk::decompress(frame, len.ok_or(Damaged)? as usize).map_err(|_| Damaged)
}

/// Rows that follow each other, on their way into segments.
#[derive(Debug)]
pub struct Run {
    /// Where `data` begins.
    position: Position,
    rows: Vec<ChunkIndex>,
    data: Vec<u8>,
}

impl Run {
    pub fn at(position: Position) -> Self {
        Self { position, rows: Vec::new(), data: Vec::new() }
    }

    /// Begins with a segment that is to be packed again.
    pub fn extending(segment: &Segment, contents: &Contents) -> Result<Self, Damaged> {
        segment.check(contents)?;
        let rows = indexed_rows(&contents.index).collect();
        Ok(Self { position: segment.range.start, rows, data: contents.data.to_vec() })
    }

    pub fn end(&self) -> Position {
        self.position + self.data.len() as i64
    }

    /// Returns false, and takes nothing, unless the row is sound and follows the last one.
    pub fn push(&mut self, row: ChunkIndex, data: &[u8]) -> bool {
        let follows = row.start.position == self.end()
            && self.rows.last().is_none_or(|last| last.end().messages == row.start.messages);
        let fits = follows && !data.is_empty() && row.end().position == self.end() + data.len() as i64;
        if fits {
            self.rows.push(row);
            self.data.extend_from_slice(data);
        }
        fits
    }

    pub fn into_segments(self, stream: StreamId) -> Vec<(Segment, Contents)> {
        let (end, Self { position, rows, data }) = (self.end(), self);
        let (data, mut start, mut segments) = (Bytes::from(data), position, Vec::new());
        while start < end {
            let range = start..end.min(start - start % SEGMENT_BYTES + SEGMENT_BYTES);
            let begun_before = |at| rows.partition_point(|row| row.start.position < at);
            let rows = &rows[begun_before(range.start + 1).saturating_sub(1)..begun_before(range.end)];
            let data = data.slice((range.start - position) as usize..(range.end - position) as usize);
            let (index, times) = (index::encode(rows), || rows.iter().map(|row| row.committed_at));
            let checksum = i64::from(crc32fast::hash(&index)) << 32 | i64::from(crc32fast::hash(&data));
            let (oldest_at, newest_at) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
            start = range.end;
            let segment = Segment { stream, range, oldest_at, newest_at, checksum, frame: None };
            segments.push((segment, Contents { index: index.into(), data }));
        }
        segments
    }
}
