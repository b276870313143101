//! What a stream remembers of its idempotent producers.
//!
//! The list of recent producers travels with the data: each save leaves it, or what changed in it, in the stream's
//! last row. So an append with producer headers inserts a row and updates none.

use std::sync::Arc;

use bytes::Bytes;

use super::{Micros, Position, bounds};

/// Past about this many bytes, the idle producers move from the list to a table.
const FULL_LIST_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProducerState {
    pub epoch: i64,
    pub seq: i64,
}

/// The producer headers of a request.
#[derive(Debug, Clone)]
pub struct Producer {
    pub id: Bytes,
    pub state: ProducerState,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KnownProducer {
    pub id: Arc<[u8]>,
    /// Of its last stored batch.
    pub state: ProducerState,
    pub used_at: Micros,
}

impl KnownProducer {
    /// The id's length, the epoch, the seq and the time as LEB128 numbers, and then the id.
    fn encode(&self, out: &mut Vec<u8>) {
        for number in
            [self.id.len() as u64, self.state.epoch as u64, self.state.seq as u64, self.used_at as u64]
        {
            bounds::put_number(out, number as usize);
        }
        out.extend_from_slice(&self.id);
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let mut number = || {
            let len = bytes.iter().position(|byte| *byte < 0x80)? + 1;
            bounds::numbers(bytes.split_off(..len)?).next()
        };
        let (len, epoch, seq, used_at) = (number()?, number()? as i64, number()? as i64, number()? as i64);
        Some(Self { id: bytes.split_off(..len)?.into(), state: ProducerState { epoch, seq }, used_at })
    }

    /// Format 1 kept one producer in the head: 8 bytes each of epoch, seq and time, and then the id.
    fn decode_format_1(mut bytes: &[u8]) -> Option<Self> {
        let mut number = || Some(i64::from_be_bytes(bytes.split_off(..8)?.try_into().ok()?));
        let (state, used_at) = (ProducerState { epoch: number()?, seq: number()? }, number()?);
        Some(Self { id: bytes.into(), state, used_at })
    }
}

/// A stream's recent producers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Producers {
    /// In order of id.
    list: Arc<Vec<KnownProducer>>,
    /// The row that has the last whole copy of the list, and the bytes of that copy and of all changes since.
    /// `None` while the head's own row has the list.
    last_copy: Option<(Position, usize)>,
}

impl Producers {
    /// `bytes` are a whole list and any changes after it. They begin in the row at `copied_at`, if not in the head's.
    pub fn decode(mut bytes: &[u8], copied_at: Option<Position>) -> Option<Self> {
        let last_copy = copied_at.filter(|_| !bytes.is_empty()).map(|position| (position, bytes.len()));
        // No id is empty, and no epoch needs eight bytes.
        if bytes.first() == Some(&0) {
            return Some(Self { list: Arc::new(vec![KnownProducer::decode_format_1(bytes)?]), last_copy });
        }
        let mut list = Vec::new();
        while !bytes.is_empty() {
            list.push(KnownProducer::decode(&mut bytes)?);
        }
        // Of the entries for one producer, the last counts.
        list.reverse();
        list.sort_by(|a, b| a.id.cmp(&b.id));
        list.dedup_by(|a, b| a.id == b.id);
        Some(Self { list: Arc::new(list), last_copy })
    }

    /// Takes in what [`Self::move_to_row`] gave for the row at `position`, the next that has any.
    pub(super) fn read_row(
        &mut self,
        bytes: &[u8],
        position: Position,
        copied_at: Option<Position>,
    ) -> Option<()> {
        let read = Self::decode(bytes, Some(position))?;
        let Some(copied_at) = copied_at else {
            *self = read;
            return Some(());
        };
        for KnownProducer { id, state, used_at } in read.list.iter() {
            self.set(id, *state, *used_at);
        }
        self.last_copy = Some((copied_at, self.last_copy?.1 + bytes.len()));
        Some(())
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self.list.iter())
    }

    fn find(&self, id: &[u8]) -> Result<usize, usize> {
        self.list.binary_search_by(|known| (*known.id).cmp(id))
    }

    pub fn get(&self, id: &[u8]) -> Option<ProducerState> {
        self.find(id).ok().map(|index| self.list[index].state)
    }

    /// Roughly, in memory or encoded.
    pub fn size(&self) -> usize {
        self.list.iter().map(|known| known.id.len() + 16).sum()
    }

    pub fn is_full(&self) -> bool {
        self.size() > FULL_LIST_BYTES
    }

    /// When the producer that has been idle longest was last used.
    pub fn oldest_use(&self) -> Option<Micros> {
        self.list.iter().map(|known| known.used_at).min()
    }

    pub fn changed_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a KnownProducer> {
        self.list
            .iter()
            .filter(|known| before.find(&known.id).ok().is_none_or(|at| before.list[at] != **known))
    }

    pub(super) fn set(&mut self, id: &[u8], state: ProducerState, used_at: Micros) {
        let (found, list) = (self.find(id), Arc::make_mut(&mut self.list));
        match found {
            Ok(index) => (list[index].state, list[index].used_at) = (state, used_at),
            Err(index) => list.insert(index, KnownProducer { id: id.into(), state, used_at }),
        }
    }

    pub(super) fn remove_idle(&mut self, cutoff: Micros) -> Vec<KnownProducer> {
        Arc::make_mut(&mut self.list).extract_if(.., |known| known.used_at < cutoff).collect()
    }

    pub(super) fn move_to_head(&mut self) {
        self.last_copy = None;
    }

    /// What to store in the row at `position`, the last of a save that adds `data_len` bytes: the whole list, or
    /// else the changes and where the last whole copy is.
    ///
    /// A copy is made once it is paid for by as many bytes of changes or data. So a save writes, and a load reads,
    /// at most a few times what it must.
    pub(super) fn move_to_row(
        &mut self,
        before: &Self,
        position: Position,
        data_len: usize,
    ) -> (Option<Vec<u8>>, Option<Position>) {
        if self.list.is_empty() {
            return (None, None);
        }
        let whole = self.encode();
        if let Some((copied_at, len)) = self.last_copy
            && data_len < whole.len()
        {
            let mut changes = encode(self.changed_since(before));
            // A row that adds nothing would not count toward the next copy, yet a load must pass over it.
            if changes.is_empty() {
                self.list[0].encode(&mut changes);
            }
            if len + changes.len() < 2 * whole.len() {
                self.last_copy = Some((copied_at, len + changes.len()));
                return (Some(changes), Some(copied_at));
            }
        }
        self.last_copy = Some((position, whole.len()));
        (Some(whole), None)
    }
}

fn encode<'a>(producers: impl Iterator<Item = &'a KnownProducer>) -> Vec<u8> {
    let mut bytes = Vec::new();
    producers.for_each(|known| known.encode(&mut bytes));
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn the_stored_forms_are_fixed() {
        let mut producers = Producers::default();
        producers.set(b"p\0", ProducerState { epoch: 0x0102, seq: 3 }, 4);
        let (stored, format_1) =
            (b"\x02\x82\x02\x03\x04p\0", b"\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04p\0");
        assert_eq!(producers.encode(), stored);
        for bytes in [&stored[..], format_1] {
            assert_eq!(Producers::decode(bytes, None).as_ref(), Some(&producers));
            assert_eq!(Producers::decode(&bytes[..bytes.len() - 3], None), None);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_rows_since_the_last_copy_give_the_list_and_stay_few(saves in vec((vec(0..40u8, 0..4), 1..200usize), 1..120)) {
            let (mut producers, mut rows) = (Producers::default(), Vec::new());
            for (position, (ids, data_len)) in saves.into_iter().enumerate() {
                let (before, position) = (producers.clone(), position as Position);
                for id in ids {
                    producers.set(&[id], ProducerState { epoch: 0, seq: position }, 7);
                }
                let (bytes, copied_at) = producers.move_to_row(&before, position, data_len);
                let mut follower = before;
                bytes.iter().for_each(|bytes| follower.read_row(bytes, position, copied_at).unwrap());
                prop_assert_eq!(&follower, &producers);
                rows.push(bytes.unwrap_or_default());
                let copied_at = copied_at.unwrap_or(position);
                let read = &rows[copied_at as usize..];
                prop_assert!(read.len() <= producers.list.len() + 1);
                prop_assert_eq!(Producers::decode(&read.concat(), Some(copied_at)), Some(producers.clone()));
            }
        }
    }
}
