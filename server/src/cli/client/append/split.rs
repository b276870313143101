//! Cuts input into messages. No I/O.

use std::{collections::VecDeque, io::BufRead, mem};

use tailwater_producer::Message;

use super::json::{self, JsonSplitter};
use crate::model::ContentType;

/// The server's default limit on an append, less the brackets around a batch.
pub const MAX_MESSAGE_BYTES: usize = (16 << 20) - 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// JSON values, each on one line or on several.
    Json,
    /// Every byte is kept. Lines are sent whole, so that another writer cannot cut into one.
    Text,
    /// Every byte is kept, and sent as it comes.
    Binary,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Piece {
    pub message: Message,
    pub len: usize,
    /// Where it ends in the input, counted from 1 in the format's [unit](Format::unit).
    pub end: u64,
    /// Where it starts, if it is a JSON message on several lines.
    pub first_line: Option<u64>,
    pub starts_with_bracket: bool,
}

impl Piece {
    pub fn new(data: Vec<u8>, end: u64) -> Self {
        let starts_with_bracket = data.starts_with(b"[");
        Self { len: data.len(), message: Message::bytes(data), end, first_line: None, starts_with_bracket }
    }
}

impl Format {
    pub fn of(content_type: &str) -> Self {
        let Some(media_type) = ContentType::media_type(content_type) else { return Self::Binary };
        let name = media_type.essence_str();
        if media_type == mime::APPLICATION_JSON {
            Self::Json
        } else if media_type.type_() == mime::TEXT || name.ends_with("ndjson") || name.ends_with("jsonl") {
            Self::Text
        } else {
            Self::Binary
        }
    }

    pub fn unit(self) -> &'static str {
        if self == Self::Binary { "byte" } else { "line" }
    }

    /// Such as "3 messages". Only a JSON stream has messages, and all others have bytes.
    pub fn amount(self, messages: u64, bytes: u64) -> String {
        let (count, noun) = if self == Self::Json { (messages, "message") } else { (bytes, "byte") };
        format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
    }

    /// Takes `data` as one message, even if it has several lines.
    pub fn whole(self, data: Vec<u8>) -> Result<Piece, String> {
        let piece = match self {
            Self::Json => {
                let text = str::from_utf8(&data).map_err(|_| "the message is not UTF-8")?;
                let explain =
                    |error| format!("the message is not JSON: {error}. Text needs quotes: '\"hi\"'");
                json::parse(text).map_err(explain)?.map(|message| Piece::new(message, 1))
            }
            Self::Text => (!data.is_empty()).then(|| Piece::new(data, 1)),
            Self::Binary => (!data.is_empty()).then(|| Piece::new(data.clone(), data.len() as u64)),
        };
        piece.ok_or_else(|| "the message is empty".to_owned())
    }
}

pub enum Splitter {
    Json(JsonSplitter),
    /// `line` has not ended yet, and `lines` have.
    Text {
        line: Vec<u8>,
        lines: u64,
    },
    Binary {
        bytes: u64,
    },
}

impl Splitter {
    pub fn new(format: Format) -> Self {
        match format {
            Format::Json => Self::Json(JsonSplitter::new()),
            Format::Text => Self::Text { line: Vec::new(), lines: 0 },
            Format::Binary => Self::Binary { bytes: 0 },
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Self::Json(_) => Format::Json,
            Self::Text { .. } => Format::Text,
            Self::Binary { .. } => Format::Binary,
        }
    }

    /// Adds the messages that `chunk` completes, up to the first bad one.
    pub fn feed(&mut self, mut chunk: &[u8], pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        match self {
            Self::Json(json) => json.feed(chunk, pieces)?,
            Self::Text { line, lines } => {
                while let Ok(1..) = chunk.read_until(b'\n', line) {
                    if line.len() > MAX_MESSAGE_BYTES {
                        return Err(too_large(&name_message(None, *lines + 1)));
                    }
                    if line.ends_with(b"\n") {
                        *lines += 1;
                        pieces.push_back(Piece::new(mem::take(line), *lines));
                    }
                }
            }
            Self::Binary { bytes } => {
                *bytes += chunk.len() as u64;
                pieces.push_back(Piece::new(chunk.to_vec(), *bytes));
            }
        }
        Ok(())
    }

    /// Adds a last line that has no line break.
    pub fn finish(&mut self, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        match self {
            Self::Json(json) => json.finish(pieces)?,
            Self::Text { line, lines } if !line.is_empty() => {
                pieces.push_back(Piece::new(mem::take(line), *lines + 1));
            }
            _ => {}
        }
        Ok(())
    }
}

/// How an error refers to a message that reaches to `line`. See [`Piece::first_line`].
pub fn name_message(first_line: Option<u64>, line: u64) -> String {
    first_line.map_or(format!("line {line}"), |first| format!("the message that starts on line {first}"))
}

pub fn too_large(name: &str) -> String {
    format!("{name} is over the 16 MiB that a message may have")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::testing::seeded;

    fn split(format: Format, input: &[u8], chunk_bytes: usize) -> (Vec<Piece>, Option<String>) {
        let (mut splitter, mut pieces) = (Splitter::new(format), VecDeque::new());
        let fed = input.chunks(chunk_bytes).try_for_each(|chunk| splitter.feed(chunk, &mut pieces));
        let fault = fed.and_then(|()| splitter.finish(&mut pieces)).err();
        (pieces.into(), fault)
    }

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{FEFF}{text}").encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn every_way_of_saving_gives_the_same_messages_wherever_the_chunks_end() {
        let text = "{\"a\":1.10}\n\n \t\n  [\"é😀\u{2028}\"] \n7";
        let expected = [("{\"a\":1.10}", 1), ("[\"é😀\u{2028}\"]", 4), ("7", 5)];
        let expected = expected.map(|(text, line)| Piece::new(text.into(), line)).to_vec();
        for input in [
            text.into(),
            format!("{text}\n\n").into(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            format!("\u{FEFF}{}", text.replace('7', "\u{FEFF}7")).into(),
            utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
            utf16(text, u16::to_be_bytes),
        ] {
            for chunk_bytes in 1..=input.len() {
                assert_eq!(split(Format::Json, &input, chunk_bytes), (expected.clone(), None), "{input:?}");
            }
        }
    }

    #[test]
    fn an_indented_message_keeps_its_bytes_and_knows_its_lines() {
        for ending in ["\n", "\r\n", "\r"] {
            let object = "{\n  \"a}\\\"\": [1.10,\n\n\t\"\\\\\"]\n  , \"b\"\n: {}\n}".replace('\n', ending);
            let array = "[\n  {}\n]".replace('\n', ending);
            let text = [&object, "", "7", &format!("\u{FEFF} {array} ")].join(ending);
            let expected = vec![
                Piece { first_line: Some(1), ..Piece::new(object.into(), 7) },
                Piece::new("7".into(), 9),
                Piece { first_line: Some(10), ..Piece::new(array.into(), 12) },
            ];
            for input in [text.clone().into_bytes(), utf16(&text, u16::to_le_bytes)] {
                for chunk_bytes in 1..=input.len() {
                    assert_eq!(split(Format::Json, &input, chunk_bytes), (expected.clone(), None));
                }
            }
        }
    }

    #[test]
    fn a_line_that_is_cut_short_anywhere_is_named_within_two_more_lines() {
        let line = r#"{"a": [1.5, true, "x\"]", {"b": null}], "c": {}}"#;
        for length in 1..line.len() {
            let (mut splitter, mut pieces) = (Splitter::new(Format::Json), VecDeque::new());
            let input = format!("1\n{}\n{line}\n{line}\n", &line[..length]);
            let fault = splitter.feed(input.as_bytes(), &mut pieces).unwrap_err();
            assert!(fault.contains("line 2 is not JSON"), "{fault}");
            assert_eq!(pieces, [Piece::new("1".into(), 1)]);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_nothing_after_it_is_taken() {
        let cut_short = [utf16("1\n\n2", u16::to_le_bytes), vec![b'3']].concat();
        let lone_surrogate = [utf16("1\n\n\"", u16::to_le_bytes), vec![0, 0xD8, b'"', 0]].concat();
        for (input, cause) in [
            (&b"1\r\n\r\n{\"a\":}\r\n2"[..], "line 3 is not JSON: expected value at column 6"),
            (b"1\n\n2 3\n4", "line 3 is not JSON: trailing characters at column 3"),
            (b"1\n\n[\"\xC3\xA9\", NaN]", "where it has: NaN]"),
            (b"1\n\n// a comment that goes on and on", "where it has: // a comment that go"),
            (b"1\n\n{},\n{}", "where it has: ,"),
            (b"1\n\n{\"a\":1\n\n", "line 3 is not JSON: EOF while parsing an object at column 6"),
            (
                b"1\n\n[\n  1,\n",
                "starts on line 3 is not JSON: EOF while parsing a value at line 4, column 4",
            ),
            (
                b"1\r\r{\r\"a\": 1,\r}\r2",
                "starts on line 3 is not JSON: key must be a string at line 5, column 1",
            ),
            (b"1\r\n\r\n[\r\n  NaN\r\n]", "at line 4, column 3, where it has: NaN"),
            (b"1\n\n{\n}{\n}", "trailing characters at line 4, column 2"),
            (b"1\n\n[\n\"caf\xE9\"\n]", "line 4 is not UTF-8"),
            (b"1\n\n\"caf\xE9\"\n2", "line 3 is not UTF-8"),
            (&cut_short, "line 3 is not UTF-8"),
            (&lone_surrogate, "line 3 is not UTF-8"),
        ] {
            let (pieces, fault) = split(Format::Json, input, 64);
            assert_eq!(pieces, [Piece::new("1".into(), 1)]);
            assert!(fault.as_ref().is_some_and(|fault| fault.contains(cause)), "{fault:?}");
        }
    }

    #[test]
    fn text_keeps_every_byte_and_its_lines_whole() {
        let lines = [&b"\xEF\xBB\xBFa\rb\r\n"[..], b"\n", b"\xFF end"];
        let expected: Vec<_> =
            lines.iter().zip(1..).map(|(line, end)| Piece::new(line.to_vec(), end)).collect();
        assert_eq!(split(Format::Text, &lines.concat(), 2), (expected, None));
    }

    #[test]
    fn a_json_line_that_ends_with_a_cr_does_not_wait_for_an_lf() {
        let (mut splitter, mut pieces) = (Splitter::new(Format::Json), VecDeque::new());
        splitter.feed(b"1\r", &mut pieces).unwrap();
        assert_eq!(pieces, [Piece::new("1".into(), 1)]);
    }

    #[test]
    fn an_endless_line_is_refused_before_it_ends() {
        let (mut splitter, chunk) = (Splitter::new(Format::Json), vec![b'1'; 1 << 20]);
        let fault = (0..16).find_map(|_| splitter.feed(&chunk, &mut VecDeque::new()).err());
        assert_eq!(fault.as_deref(), Some("line 1 is over the 16 MiB that a message may have"));
    }

    /// With a parse after each line, this would take hours.
    #[test]
    fn an_endless_indented_array_is_refused_before_it_ends() {
        let (mut splitter, chunk) = (Splitter::new(Format::Json), format!("{:>63}\n", "1,").repeat(1 << 14));
        splitter.feed(b"\n[\n", &mut VecDeque::new()).unwrap();
        let fault =
            (0..17).find_map(|_| splitter.feed(chunk.as_bytes(), &mut VecDeque::new()).err()).unwrap();
        assert!(fault.starts_with("the message that starts on line 2 is over the 16 MiB"), "{fault}");
        assert!(fault.contains("jq -c '.[]'"), "{fault}");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn indented_messages_come_out_as_soon_as_their_last_line_ends(
            strings in vec("[\\[\\]{}\\\\\",:a\n]{0,4}", 1..6),
        ) {
            let (mut splitter, mut pieces) = (Splitter::new(Format::Json), VecDeque::new());
            for string in &strings {
                let text = format!("{:#}", serde_json::json!({ string: [strings, {}, [string]] }));
                splitter.feed(format!("{text}\n").as_bytes(), &mut pieces).unwrap();
                prop_assert_eq!(Vec::from_iter(pieces.drain(..).map(|piece| piece.message)), [Message::bytes(text)]);
            }
        }

        #[test]
        fn json_lines_come_out_as_written_with_their_numbers(
            lines in vec(proptest::option::of("\\PC{0,8}"), 0..8),
            ending in select(vec!["\n", "\r\n", "\r"]),
            encoding in 0..3usize,
            chunk_bytes in 1..20usize,
        ) {
            let line = |text: Option<String>| text.map(|text| serde_json::json!([text]).to_string());
            let lines: Vec<_> = lines.into_iter().map(|text| line(text).unwrap_or_default()).collect();
            let text = lines.join(ending);
            let inputs = [text.clone().into_bytes(), utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes)];
            let filled = lines.into_iter().zip(1..).filter(|(line, _)| !line.is_empty());
            let expected: Vec<_> = filled.map(|(line, end)| Piece::new(line.into(), end)).collect();
            prop_assert_eq!(split(Format::Json, &inputs[encoding], chunk_bytes), (expected, None));
        }

        #[test]
        fn any_bytes_split_alike_in_any_chunks_and_text_keeps_them_all(
            input in vec(select(b"\n\n\r11 \"[]\0\xFF\xFE\xEF\xBB\xBF".to_vec()), 0..24),
            chunk_bytes in 1..8usize,
        ) {
            prop_assert_eq!(split(Format::Json, &input, chunk_bytes), split(Format::Json, &input, 64));
            let lines = input.split_inclusive(|byte| *byte == b'\n').zip(1..);
            let expected: Vec<_> = lines.map(|(line, end)| Piece::new(line.to_vec(), end)).collect();
            prop_assert_eq!(split(Format::Text, &input, chunk_bytes), (expected, None));
        }
    }
}
