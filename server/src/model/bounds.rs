//! The stored record of where a row's messages and appends end.
//!
//! A series of LEB128 numbers: how many bytes of the row's first append lie before the row, how many of
//! its last append lie after it, and then `length << 1 | ends an append` for each piece. A piece is a
//! JSON message with its comma, or a stretch of an append of any other type.

pub fn put_number(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn numbers(bytes: &[u8]) -> impl Iterator<Item = usize> + '_ {
    let mut bytes = bytes.iter();
    std::iter::from_fn(move || {
        let mut value = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let byte = *bytes.next()?;
            value |= usize::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub len: usize,
    pub ends_append: bool,
}

impl Piece {
    pub fn put(self, out: &mut Vec<u8>) {
        put_number(out, self.len << 1 | usize::from(self.ends_append));
    }
}

pub fn header(before: usize, after: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(16);
    put_number(&mut out, before);
    put_number(&mut out, after);
    out
}

/// The bytes of the row's appends that lie before it and after it.
pub fn overhang(bounds: &[u8]) -> (usize, usize) {
    let mut numbers = numbers(bounds);
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub fn pieces(bounds: &[u8]) -> impl Iterator<Item = Piece> + '_ {
    numbers(bounds).skip(2).map(|number| Piece { len: number >> 1, ends_append: number & 1 == 1 })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn the_stored_form_is_fixed() {
        let mut bounds = header(0, 300);
        Piece { len: 5, ends_append: true }.put(&mut bounds);
        Piece { len: 64, ends_append: false }.put(&mut bounds);
        assert_eq!(bounds, [0, 0xAC, 2, 11, 0x80, 1]);
        assert_eq!(overhang(&bounds), (0, 300));
        assert_eq!(pieces(&bounds).map(|piece| piece.len).collect::<Vec<_>>(), [5, 64]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn numbers_round_trip(values in vec(prop_oneof![0..300usize, any::<usize>()], 0..9)) {
            let mut bytes = Vec::new();
            values.iter().for_each(|value| put_number(&mut bytes, *value));
            prop_assert_eq!(numbers(&bytes).collect::<Vec<_>>(), values);
        }
    }
}
