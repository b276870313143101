//! What is appended: records that name their place, so that a stream can be checked without a copy.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

pub const RECORD: usize = 256;
/// Eight hexadecimal digits each for the lane and the number in it.
const LABEL: usize = 16;

/// Random, and too large for a compressor to find repeats in.
static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    (0..1 << 20).map(|_| random.alphanumeric() as u8).collect()
});

fn filler(lane: usize, number: usize) -> &'static [u8] {
    &FILLER[(lane * 7919 + number) * RECORD % FILLER.len()..][..RECORD - LABEL]
}

fn label(lane: usize, number: usize) -> [u8; LABEL] {
    let both = (lane as u64) << 32 | number as u64;
    std::array::from_fn(|index| b"0123456789abcdef"[(both >> (60 - 4 * index)) as usize & 15])
}

pub fn put(out: &mut Vec<u8>, lane: usize, number: usize) {
    out.extend_from_slice(&label(lane, number));
    out.extend_from_slice(filler(lane, number));
}

/// Checks that a stream holds the acknowledged records of its lanes: each once, in order, and no others.
pub struct Audit {
    /// By lane: how many records were read, and how many were acknowledged.
    lanes: BTreeMap<usize, (usize, usize)>,
    /// The start of a record that the last piece ended in.
    partial: Vec<u8>,
}

impl Audit {
    pub fn new(acknowledged: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let lanes = acknowledged.into_iter().map(|(lane, count)| (lane, (0, count))).collect();
        Self { lanes, partial: Vec::new() }
    }

    pub fn read(&mut self, mut piece: &[u8]) -> Result<()> {
        if !self.partial.is_empty() {
            let (end, rest) = piece.split_at(piece.len().min(RECORD - self.partial.len()));
            self.partial.extend_from_slice(end);
            if self.partial.len() < RECORD {
                return Ok(());
            }
            let record = std::mem::take(&mut self.partial);
            self.check(&record)?;
            piece = rest;
        }
        let (records, rest) = piece.as_chunks::<RECORD>();
        self.partial.extend_from_slice(rest);
        records.iter().try_for_each(|record| self.check(record))
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.partial.is_empty(), "the stream ends inside a record");
        for (lane, (read, acknowledged)) in self.lanes {
            ensure!(
                read == acknowledged,
                "lane {lane} had {acknowledged} records acknowledged, and {read} stored"
            );
        }
        Ok(())
    }

    fn check(&mut self, record: &[u8]) -> Result<()> {
        let start = || String::from_utf8_lossy(&record[..LABEL]);
        let lane = str::from_utf8(&record[..8]).ok().and_then(|hex| usize::from_str_radix(hex, 16).ok());
        let entry = lane.and_then(|lane| Some((lane, self.lanes.get_mut(&lane)?)));
        let (lane, (next, _)) = entry.with_context(|| format!("{:?} was not sent here", start()))?;
        ensure!(record[..LABEL] == label(lane, *next), "{:?} stands where record {next} should", start());
        ensure!(record[LABEL..] == *filler(lane, *next), "{:?} was changed", start());
        *next += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(records: &[(usize, usize)]) -> Vec<u8> {
        let mut bytes = Vec::new();
        records.iter().for_each(|(lane, number)| put(&mut bytes, *lane, *number));
        bytes
    }

    fn audit(bytes: &[u8], piece: usize) -> Result<()> {
        let mut audit = Audit::new([(0, 2), (7, 1)]);
        bytes.chunks(piece).try_for_each(|piece| audit.read(piece))?;
        audit.finish()
    }

    #[test]
    fn what_was_acknowledged_passes_however_it_is_cut() {
        for piece in [1, 100, RECORD, 300, 4 * RECORD] {
            audit(&stream(&[(0, 0), (7, 0), (0, 1)]), piece).unwrap();
        }
    }

    #[test]
    fn anything_else_fails() {
        let right = stream(&[(0, 0), (7, 0), (0, 1)]);
        let mut changed = right.clone();
        changed[RECORD + 100] ^= 1;
        let wrong = [
            ("lost", stream(&[(0, 0), (0, 1)])),
            ("repeated", stream(&[(0, 0), (7, 0), (7, 0), (0, 1)])),
            ("reordered", stream(&[(0, 1), (7, 0), (0, 0)])),
            ("unacknowledged", stream(&[(0, 0), (7, 0), (0, 1), (0, 2)])),
            ("of another stream", stream(&[(0, 0), (7, 0), (0, 1), (3, 0)])),
            ("overlong", [&right[..], b"x"].concat()),
            ("changed", changed),
        ];
        for (fault, bytes) in wrong {
            assert!(audit(&bytes, 100).is_err(), "{fault}");
        }
    }
}
