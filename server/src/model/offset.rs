//! Places in a stream, and the text form in which clients hold them.

use std::fmt;

use super::{Micros, Refusal};

/// A count of stored durable bytes.
pub type Position = i64;

/// A place in the one order of a stream: after `position` durable bytes, and after every ephemeral
/// message whose tick is at most `tick`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub position: Position,
    pub tick: i64,
}

/// A point, with the number of durable messages before it. The count has meaning in JSON streams only.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    pub position: Position,
    pub tick: i64,
    pub messages: i64,
}

impl Mark {
    pub fn point(self) -> Point {
        Point { position: self.position, tick: self.tick }
    }
}

/// `<position>_<tick>_<history>`: fixed width, so that the text sorts as the points do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Offset {
    pub point: Point,
    /// Names the part of the stream's history that the position belongs to.
    pub token: u64,
}

const WIDTH: usize = 16;
const TEXT_LEN: usize = 3 * WIDTH + 2;

impl Offset {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('_');
        let mut next = |radix| {
            let part = parts.next().filter(|part| part.len() == WIDTH)?;
            let canonical = part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u64::from_str_radix(part, radix).ok().filter(|_| canonical)
        };
        let point = Point { position: next(10)? as i64, tick: next(10)? as i64 };
        let token = next(16)?;
        parts.next().is_none().then_some(Self { point, token })
    }

    /// The text form, without the cost of `fmt`: every append's reply carries one.
    pub fn to_ascii(self) -> [u8; TEXT_LEN] {
        fn fill<const RADIX: u64>(digits: &mut [u8], mut value: u64) {
            for digit in digits.iter_mut().rev() {
                *digit = b"0123456789abcdef"[(value % RADIX) as usize];
                value /= RADIX;
            }
        }
        let mut text = [b'_'; TEXT_LEN];
        fill::<10>(&mut text[..WIDTH], self.point.position as u64);
        fill::<10>(&mut text[WIDTH + 1..2 * WIDTH + 1], self.point.tick as u64);
        fill::<16>(&mut text[2 * WIDTH + 2..], self.token);
        text
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_ascii()))
    }
}

/// Where a read or a fork begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Beginning,
    Now,
    At(Offset),
    /// This many durable messages before the tail.
    Last(i64),
    /// The durable message with this number.
    Message(i64),
    /// The durable byte at this position, in a stream that is not JSON.
    Byte(Position),
    /// The first durable data that was committed then or later.
    Since(Micros),
}

impl Start {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        match text {
            // The official suite names the start of any stream by two zero parts.
            "-1" | "0000000000000000_0000000000000000" => Ok(Self::Beginning),
            "now" => Ok(Self::Now),
            _ => Offset::parse(text).map(Self::At).ok_or(Refusal::InvalidOffset(
                "an offset is -1, now, or a Stream-Next-Offset that this server gave",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn offsets() -> impl Strategy<Value = Offset> {
        let part = || prop_oneof![0..20i64, 0..10_000_000_000_000_000i64];
        (part(), part(), any::<u64>())
            .prop_map(|(position, tick, token)| Offset { point: Point { position, tick }, token })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn text_round_trips_and_sorts_as_points_do(a in offsets(), b in offsets()) {
            prop_assert_eq!(Offset::parse(&a.to_string()), Some(a));
            if a.point != b.point {
                prop_assert_eq!(a.to_string().cmp(&b.to_string()), a.point.cmp(&b.point));
            }
        }

        #[test]
        fn an_offset_has_one_spelling(offset in offsets(), at in 0..TEXT_LEN, other in "[-+A-Fa-g0-9_ é]{0,2}") {
            let mut text = offset.to_string();
            text.replace_range(at..=at, &other);
            if let Some(parsed) = Offset::parse(&text) {
                prop_assert_eq!(parsed.to_string(), text);
            }
        }
    }
}
