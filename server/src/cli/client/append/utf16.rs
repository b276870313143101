//! Windows PowerShell and Notepad's "Unicode" save text as UTF-16, with a byte-order mark.

use std::{borrow::Cow, mem};

/// Never part of UTF-8, so the line with a broken character is refused and not silently mended.
const INVALID: u8 = 0xFF;

#[derive(Default)]
enum Encoding {
    #[default]
    Undecided,
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

/// Gives UTF-8 for input that comes in chunks, and is UTF-8 already unless its mark says otherwise.
#[derive(Default)]
pub struct Transcoder {
    encoding: Encoding,
    /// The start of a mark or a character, whose rest is in the next chunk.
    held: Vec<u8>,
}

impl Transcoder {
    pub fn feed<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        if matches!(self.encoding, Encoding::Utf8) {
            return chunk.into();
        }
        self.held.extend_from_slice(chunk);
        if matches!(self.encoding, Encoding::Undecided) {
            self.encoding = match self.held[..] {
                [] | [0xFF | 0xFE] => Encoding::Undecided,
                [0xFF, 0xFE, ..] => Encoding::Utf16(u16::from_le_bytes),
                [0xFE, 0xFF, ..] => Encoding::Utf16(u16::from_be_bytes),
                _ => Encoding::Utf8,
            };
        }
        match self.encoding {
            Encoding::Undecided => Cow::default(),
            Encoding::Utf8 => mem::take(&mut self.held).into(),
            Encoding::Utf16(unit) => self.decode(unit).into(),
        }
    }

    /// What stands for a character that the end of the input cut short.
    pub fn finish(&self) -> &'static [u8] {
        if self.held.is_empty() { &[] } else { &[INVALID] }
    }

    fn decode(&mut self, unit: fn([u8; 2]) -> u16) -> Vec<u8> {
        let mut units: Vec<u16> = self.held.as_chunks().0.iter().copied().map(unit).collect();
        units.pop_if(|last| (0xD800..0xDC00).contains(last));
        self.held.drain(..2 * units.len());
        let mut text = Vec::with_capacity(units.len());
        for character in char::decode_utf16(units) {
            match character {
                Ok(character) => text.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                Err(_) => text.push(INVALID),
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_comes_out_as_utf8_in_chunks_of_any_size(text in "(?s).{0,12}", size in 1..9usize) {
            let text = format!("\u{FEFF}{text}");
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
            for input in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                let mut transcoder = Transcoder::default();
                let output: Vec<_> = input.chunks(size).flat_map(|chunk| transcoder.feed(chunk).into_owned()).collect();
                prop_assert_eq!(output, text.as_bytes());
                prop_assert!(transcoder.finish().is_empty());
            }
        }
    }
}
