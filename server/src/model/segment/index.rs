//! The stored record of a segment's rows: all that they held beside their data.
//!
//! A series of LEB128 numbers. First come the position of the first row, and how many messages precede it. That row may
//! begin before the segment, and the last may end after it. Then, for each row:
//!
//! 1. `pieces << 2 | has an overhang << 1 | has another tick`
//! 2. its commit time, less that of the row before
//! 3. if it has another tick, that less the tick of the row before
//! 4. if it has an overhang, the first two numbers of its [bounds](crate::model::bounds)
//! 5. the rest of its bounds, a number for each piece
//!
//! Time and tick are 0 before the first row. A difference `d` is stored as `2d`, or as `-2d - 1` if it is negative.

use crate::model::{
    ChunkIndex, Mark,
    bounds::{self, put_number},
};

fn put_difference(out: &mut Vec<u8>, new: i64, old: i64) {
    let difference = new.wrapping_sub(old);
    put_number(out, (difference << 1 ^ difference >> 63) as usize);
}

fn add_difference(old: i64, stored: usize) -> i64 {
    old.wrapping_add((stored >> 1) as i64 ^ -((stored & 1) as i64))
}

/// Each row must begin where the one before it ends.
pub(super) fn encode(rows: &[ChunkIndex]) -> Vec<u8> {
    let first = rows.first().map_or_else(Mark::default, |row| row.start);
    let (mut out, mut time, mut tick) =
        (bounds::header(first.position as usize, first.messages as usize), 0, 0);
    for row in rows {
        let (has_overhang, has_tick) = (bounds::overhang(&row.bounds) != (0, 0), row.start.tick != tick);
        let pieces = bounds::pieces(&row.bounds).count();
        put_number(&mut out, pieces << 2 | usize::from(has_overhang) << 1 | usize::from(has_tick));
        put_difference(&mut out, row.committed_at, time);
        if has_tick {
            put_difference(&mut out, row.start.tick, tick);
        }
        let kept = bounds::numbers(&row.bounds).skip(if has_overhang { 0 } else { 2 });
        kept.for_each(|number| put_number(&mut out, number));
        (time, tick) = (row.committed_at, row.start.tick);
    }
    out
}

/// The rows of an index whose checksum is right.
pub fn indexed_rows(index: &[u8]) -> impl Iterator<Item = ChunkIndex> + '_ {
    let ((position, messages), mut numbers) = (bounds::overhang(index), bounds::numbers(index).skip(2));
    let (mut start, mut time) = (Mark { position: position as i64, tick: 0, messages: messages as i64 }, 0);
    std::iter::from_fn(move || {
        let shape = numbers.next()?;
        time = add_difference(time, numbers.next()?);
        if shape & 1 != 0 {
            start.tick = add_difference(start.tick, numbers.next()?);
        }
        let (before, after) = if shape & 2 != 0 { (numbers.next()?, numbers.next()?) } else { (0, 0) };
        let mut bounds = bounds::header(before, after);
        numbers.by_ref().take(shape >> 2).for_each(|piece| put_number(&mut bounds, piece));
        let row = ChunkIndex { start, committed_at: time, bounds };
        start = row.end();
        Some(row)
    })
}
