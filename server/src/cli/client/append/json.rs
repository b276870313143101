//! Cuts JSON input into messages. Each starts on a line of its own, and may go on over more lines.

use std::{collections::VecDeque, mem};

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use serde::de::IgnoredAny;

use super::{
    nesting::Nesting,
    split::{MAX_MESSAGE_BYTES, Piece, name_message, too_large},
};

const EXCERPT_CHARS: usize = 20;

pub struct JsonSplitter {
    /// Reads UTF-8, or UTF-16 after a byte-order mark, as PowerShell and Notepad write it.
    decoder: Decoder,
    /// The message that has not ended yet.
    text: String,
    /// `Some` once that message has gone past the end of its first line.
    unfinished: Option<Unfinished>,
    /// How many lines have ended.
    lines: u64,
    /// The last character was a CR, so an LF now is the same line break.
    after_cr: bool,
}

struct Unfinished {
    first_line: u64,
    nesting: Nesting,
    /// How many bytes of the message `nesting` has seen.
    scanned: usize,
}

impl Unfinished {
    fn goes_on_after(&mut self, text: &str) -> bool {
        self.nesting.goes_on_after(&text[mem::replace(&mut self.scanned, text.len())..])
    }
}

impl JsonSplitter {
    pub fn new() -> Self {
        Self {
            decoder: UTF_8.new_decoder(),
            text: String::new(),
            unfinished: None,
            lines: 0,
            after_cr: false,
        }
    }

    pub fn feed(&mut self, chunk: &[u8], pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        self.decode(chunk, false, pieces)
    }

    pub fn finish(&mut self, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        self.decode(&[], true, pieces)?;
        self.end_line(pieces)?;
        self.end_message(pieces)
    }

    /// Takes `chunk`, up to a broken character if it has one.
    fn decode(&mut self, chunk: &[u8], is_last: bool, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        let capacity = self.decoder.max_utf8_buffer_length_without_replacement(chunk.len());
        let mut text = String::with_capacity(capacity.unwrap_or_default());
        let (result, _) = self.decoder.decode_to_string_without_replacement(chunk, &mut text, is_last);
        text.split_inclusive(['\n', '\r']).try_for_each(|part| self.add(part, pieces))?;
        if result == DecoderResult::InputEmpty { Ok(()) } else { Err(not_utf8(self.lines + 1)) }
    }

    /// `part` has a CR or an LF at its end, or none at all.
    fn add(&mut self, part: &str, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        let (content, line_break) = part.split_at(part.trim_end_matches(['\n', '\r']).len());
        let completes_crlf = mem::replace(&mut self.after_cr, line_break == "\r") && part == "\n";
        self.text.push_str(content);
        if self.text.len() > MAX_MESSAGE_BYTES {
            let fault = too_large(&name_message(self.first_line(), self.lines + 1));
            let is_array = without_marks(&self.text).trim_ascii_start().starts_with('[');
            let advice = ". For one message of each element of an array, use `jq -c '.[]'`";
            return Err(if is_array { fault + advice } else { fault });
        }
        if !line_break.is_empty() && !completes_crlf {
            self.end_line(pieces)?;
        }
        if self.unfinished.is_some() {
            self.text.push_str(line_break);
        }
        Ok(())
    }

    fn end_line(&mut self, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        self.lines += 1;
        if let Some(unfinished) = &mut self.unfinished {
            return if unfinished.goes_on_after(&self.text) { Ok(()) } else { self.end_message(pieces) };
        }
        let parsed = parse(&self.text);
        if parsed.as_ref().is_err_and(serde_json::Error::is_eof) {
            let mut unfinished =
                Unfinished { first_line: self.lines, nesting: Nesting::default(), scanned: 0 };
            if unfinished.goes_on_after(&self.text) {
                self.unfinished = Some(unfinished);
                return Ok(());
            }
        }
        self.accept(parsed, pieces)
    }

    fn end_message(&mut self, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        self.accept(parse(&self.text), pieces)
    }

    fn accept(&mut self, parsed: Parsed, pieces: &mut VecDeque<Piece>) -> Result<(), String> {
        let first_line = self.unfinished.take().map(|unfinished| unfinished.first_line);
        let message = parsed.map_err(|error| explain(error, &self.text, first_line.unwrap_or(self.lines)))?;
        pieces.extend(message.map(|message| Piece { first_line, ..Piece::new(message, self.lines) }));
        self.text.clear();
        Ok(())
    }

    fn first_line(&self) -> Option<u64> {
        self.unfinished.as_ref().map(|unfinished| unfinished.first_line)
    }
}

/// A message's bytes without the white space around them, or `None` for a blank text.
type Parsed = serde_json::Result<Option<Vec<u8>>>;

pub fn parse(text: &str) -> Parsed {
    let text = without_marks(text);
    if text.trim().is_empty() {
        return Ok(None);
    }
    serde_json::from_str::<IgnoredAny>(text)?;
    Ok(Some(text.trim_ascii().into()))
}

/// Files that were joined bring a byte-order mark each.
fn without_marks(text: &str) -> &str {
    text.trim_start_matches('\u{FEFF}')
}

fn explain(error: serde_json::Error, text: &str, first_line: u64) -> String {
    // The parser counts only LF as a line break, and counts from the start of the message.
    let text = without_marks(text).trim_end_matches(['\n', '\r']).replace("\r\n", "\n").replace('\r', "\n");
    // UTF-16 without its mark is mostly ASCII and zeros.
    if let Some(zero) = text.lines().position(|line| line.contains('\0')) {
        return not_utf8(first_line + zero as u64);
    }
    let error = parse(&text).err().unwrap_or(error);
    let (lines_before, column) = (error.line().saturating_sub(1), error.column());
    let (name, place) = match lines_before {
        0 => (name_message(None, first_line), format!(" at column {column}")),
        _ => {
            let line = first_line + lines_before as u64;
            (name_message(Some(first_line), line), format!(" at line {line}, column {column}"))
        }
    };
    let cause = error.to_string().replace(&format!(" at line {} column {column}", error.line()), &place);
    if error.is_eof() {
        return format!("{name} is not JSON: {cause}");
    }
    // The parser's words alone do not point to a comment, a code fence or a NaN.
    let line = text.lines().nth(lines_before).unwrap_or_default();
    let rest = &line[line.floor_char_boundary(column.saturating_sub(1))..];
    format!(
        "{name} is not JSON: {cause}, where it has: {}",
        String::from_iter(rest.chars().take(EXCERPT_CHARS))
    )
}

fn not_utf8(line: u64) -> String {
    format!("line {line} is not UTF-8 text: save the input as UTF-8")
}
