//! The bytes of events. Stream data can never end an event or forge a field, however it is cut up.

use std::io::Write;

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::model::{CloseReason, Offset, utf8};

/// No blank line follows, since some clients would pass it on as an empty message.
pub const KEEP_ALIVE: &[u8] = b": keep-alive\n";

/// Writes data events. It remembers what a later piece, or a later event, must finish.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Encoder {
    base64: bool,
    /// An unfinished character, or bytes short of a group of three.
    carried: Vec<u8>,
    at_line_start: bool,
    /// A line feed that comes next belongs to a line break which has been sent.
    after_cr: bool,
}

impl Encoder {
    /// `previous` is the byte before the first that will be encoded.
    pub fn new(base64: bool, previous: Option<u8>) -> Self {
        Self { base64, carried: Vec::new(), at_line_start: true, after_cr: previous == Some(b'\r') }
    }

    pub fn is_base64(&self) -> bool {
        self.base64
    }

    /// Whether an event of `data` comes out as from a new encoder. If so, it counts as having been sent.
    pub fn skip_if_plain(&mut self, data: &[u8]) -> bool {
        let joins_line_break = self.after_cr && data.first() == Some(&b'\n');
        let is_plain =
            self.base64 || (self.carried.is_empty() && !joins_line_break && utf8::unfinished_len(data) == 0);
        if is_plain {
            self.after_cr = data.last() == Some(&b'\r');
        }
        is_plain
    }

    pub fn has_unfinished_character(&self) -> bool {
        !self.carried.is_empty()
    }

    pub fn begin(&mut self, out: &mut Vec<u8>) {
        // The official suite wants a space after `event:` and none after `data:`.
        out.extend_from_slice(b"event: data\ndata:");
        self.at_line_start = true;
    }

    pub fn push(&mut self, out: &mut Vec<u8>, piece: &[u8]) {
        let mut joined = std::mem::take(&mut self.carried);
        let piece = if joined.is_empty() {
            piece
        } else {
            joined.extend_from_slice(piece);
            &joined
        };
        let unfinished = if self.base64 { piece.len() % 3 } else { utf8::unfinished_len(piece) };
        let (whole, rest) = piece.split_at(piece.len() - unfinished);
        self.write(out, whole);
        self.carried = rest.to_vec();
    }

    /// `is_last` says that the stream is closed, so nothing can finish a character any more.
    pub fn end(&mut self, out: &mut Vec<u8>, next: Offset, is_last: bool) {
        if self.base64 || is_last {
            let rest = std::mem::take(&mut self.carried);
            self.write(out, &rest);
        }
        end_event(out, next);
    }

    fn write(&mut self, out: &mut Vec<u8>, bytes: &[u8]) {
        if self.base64 {
            return out.extend_from_slice(STANDARD.encode(bytes).as_bytes());
        }
        let text = std::str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        let mut rest = text.as_bytes();
        while let Some(first) = rest.first() {
            if std::mem::take(&mut self.after_cr) && *first == b'\n' {
                rest = &rest[1..];
                continue;
            }
            // A reader drops one space after the colon.
            if std::mem::take(&mut self.at_line_start) && *first == b' ' {
                out.push(b' ');
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', rest) else { return out.extend_from_slice(rest) };
            out.extend_from_slice(&rest[..end]);
            out.extend_from_slice(b"\ndata:");
            (self.at_line_start, self.after_cr) = (true, rest[end] == b'\r');
            rest = &rest[end + 1..];
        }
    }
}

/// Both kinds of event carry the id, so that an `EventSource` cut between the two repeats nothing.
fn end_event(out: &mut Vec<u8>, next: Offset) {
    out.extend_from_slice(b"\nid:");
    out.extend_from_slice(&next.to_ascii());
    out.extend_from_slice(b"\n\n");
}

#[derive(Debug, Clone)]
pub struct Control {
    pub next: Offset,
    pub cursor: u64,
    pub up_to_date: bool,
    pub closed: bool,
    pub close_reason: Option<CloseReason>,
    pub gap: bool,
}

impl Control {
    pub fn write(&self, out: &mut Vec<u8>) {
        write!(out, "event: control\ndata:{{\"streamNextOffset\":\"{}\"", self.next).ok();
        if !self.closed {
            write!(out, ",\"streamCursor\":\"{}\"", self.cursor).ok();
        }
        for (is_set, name) in
            [(self.up_to_date, "upToDate"), (self.closed, "streamClosed"), (self.gap, "streamGap")]
        {
            if is_set {
                write!(out, ",\"{name}\":true").ok();
            }
        }
        if let Some(reason) = &self.close_reason {
            write!(out, ",\"closeReason\":{}", serde_json::Value::from(&**reason)).ok();
        }
        out.push(b'}');
        end_event(out, self.next);
    }
}

pub fn error_event(detail: &serde_json::Value) -> String {
    format!("event: error\ndata:{detail}\n\n")
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::{Point, testing::seeded};

    const NEXT: Offset = Offset { point: Point { position: 1, tick: 2 }, token: 3 };

    /// The data that a browser finds in one event made of these pieces.
    fn through_sse(encoder: &mut Encoder, pieces: &[Vec<u8>], is_last: bool) -> String {
        let mut out = Vec::new();
        encoder.begin(&mut out);
        pieces.iter().for_each(|piece| encoder.push(&mut out, piece));
        encoder.end(&mut out, NEXT, is_last);
        let text = String::from_utf8(out).unwrap();
        let lines =
            text.strip_prefix("event: data\n").unwrap().strip_suffix(&format!("\nid:{NEXT}\n\n")).unwrap();
        let data = |line: &'_ str| {
            line.strip_prefix("data:").map(|data| data.strip_prefix(' ').unwrap_or(data).to_owned())
        };
        lines.split(['\r', '\n']).map(|line| data(line).unwrap()).collect::<Vec<_>>().join("\n")
    }

    fn events() -> impl Strategy<Value = Vec<Vec<Vec<u8>>>> {
        vec(vec(vec(select(&b"a \r\n:\xE2\x82\xAC\xFF"[..]), 1..5), 1..4), 1..4)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn text_arrives_whole_however_it_is_cut(events in events()) {
            let mut encoder = Encoder::new(false, None);
            let mut received = String::new();
            for (index, pieces) in events.iter().enumerate() {
                let is_last = index + 1 == events.len();
                received += &match encoder.skip_if_plain(&pieces.concat()) {
                    true => through_sse(&mut Encoder::new(false, None), pieces, is_last),
                    false => through_sse(&mut encoder, pieces, is_last),
                };
            }
            let sent = events.concat().concat();
            prop_assert_eq!(received, String::from_utf8_lossy(&sent).replace("\r\n", "\n").replace('\r', "\n"));
        }

        #[test]
        fn each_base64_event_decodes_on_its_own(events in events()) {
            let mut encoder = Encoder::new(true, None);
            for pieces in events {
                prop_assert_eq!(STANDARD.decode(through_sse(&mut encoder, &pieces, false)).unwrap(), pieces.concat());
            }
        }
    }
}
