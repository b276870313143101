//! What is remembered of an idempotent producer.

use std::sync::Arc;

use bytes::Bytes;

use super::Micros;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProducerState {
    pub epoch: i64,
    pub seq: i64,
}

#[derive(Debug, Clone)]
pub struct Producer {
    pub id: Bytes,
    pub state: ProducerState,
}

/// The producer that is kept in its stream's head: the first new one to find the place free. Most streams
/// have no other, so their appends read and write no producer's row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Resident {
    pub id: Arc<[u8]>,
    pub state: ProducerState,
    pub used_at: Micros,
}

impl Resident {
    pub fn encode(&self) -> Vec<u8> {
        [&self.encode_state()[..], &self.used_at.to_be_bytes(), &self.id].concat()
    }

    /// The start of [`Resident::encode`].
    pub fn encode_state(&self) -> [u8; 16] {
        (i128::from(self.state.epoch) << 64 | i128::from(self.state.seq as u64)).to_be_bytes()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut number = || Some(i64::from_be_bytes(bytes.split_off(..8)?.try_into().ok()?));
        let (state, used_at) = (ProducerState { epoch: number()?, seq: number()? }, number()?);
        Some(Self { id: bytes.into(), state, used_at })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let resident =
            Resident { id: b"p\0"[..].into(), state: ProducerState { epoch: 0x0102, seq: 3 }, used_at: 4 };
        let stored = b"\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04p\0";
        assert_eq!(resident.encode(), stored);
        assert_eq!(Resident::decode(stored), Some(resident));
        assert_eq!(Resident::decode(&stored[..23]), None);
    }
}
