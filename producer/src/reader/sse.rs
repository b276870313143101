//! Turns the bytes of an SSE response into pages. No I/O.

use std::{mem, num::NonZeroUsize};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::Deserialize;
use sse_core::{SseDecoder, SseEvent};

use super::page::Page;
use crate::{Error, ErrorKind, Offset, Result, refusal, secrets::Secrets};

/// A line is longer than its value by a field name, a colon and a space.
const FIELD_BYTES: usize = "event: ".len();

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Control {
    stream_next_offset: Offset,
    stream_cursor: Option<String>,
    up_to_date: Option<bool>,
    stream_closed: Option<bool>,
    stream_gap: Option<bool>,
    close_reason: Option<String>,
}

pub struct Events {
    decoder: SseDecoder,
    base64: bool,
    max_event_bytes: usize,
    max_held_bytes: usize,
    input: Bytes,
    /// The length of the unfinished line. The decoder bounds only the fields that it keeps.
    line_bytes: usize,
    /// Data waits here for the control event that gives its offset. If none comes, it is read again.
    held: Vec<Bytes>,
    held_bytes: usize,
}

impl Events {
    pub fn new(base64: bool, max_event_bytes: usize, max_held_bytes: usize) -> Self {
        Self {
            decoder: SseDecoder::with_limit(NonZeroUsize::new(max_event_bytes).unwrap_or(NonZeroUsize::MIN)),
            base64,
            max_event_bytes,
            max_held_bytes,
            input: Bytes::new(),
            line_bytes: 0,
            held: Vec::new(),
            held_bytes: 0,
        }
    }

    /// Call only when [`next_page`](Self::next_page) has given `None`.
    pub fn feed(&mut self, chunk: Bytes) {
        self.input = chunk;
    }

    pub fn next_page(&mut self, secrets: &Secrets) -> Result<Option<Page>> {
        loop {
            let mut rest = &self.input[..];
            let event = self.decoder.next(&mut rest);
            let consumed = self.input.split_to(self.input.len() - rest.len());
            self.measure_lines(&consumed)?;
            // The decoder would skip an oversized event and go on, which would lose data.
            let message = match event.transpose().map_err(|_| self.too_large())? {
                None => return Ok(None),
                Some(SseEvent::Retry(_)) => continue,
                Some(SseEvent::Message(message)) => message,
            };
            match &*message.event {
                "data" => self.hold(message.data)?,
                "control" => return self.release(&message.data).map(Some),
                "error" => return Err(refusal::from_event(&message.data, secrets)),
                _ => {}
            }
        }
    }

    fn measure_lines(&mut self, consumed: &[u8]) -> Result<()> {
        let longest = self.max_event_bytes.saturating_add(FIELD_BYTES);
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', consumed) {
            if mem::take(&mut self.line_bytes) + end - start > longest {
                return Err(self.too_large());
            }
            start = end + 1;
        }
        self.line_bytes += consumed.len() - start;
        if self.line_bytes > longest { Err(self.too_large()) } else { Ok(()) }
    }

    fn too_large(&self) -> Error {
        Error::new(
            ErrorKind::TooLarge,
            format!("an SSE line or event is over {} bytes", self.max_event_bytes),
        )
    }

    fn hold(&mut self, data: String) -> Result<()> {
        let mut data = data.into_bytes();
        if self.base64 {
            data.retain(|byte| *byte != b'\n');
            data = BASE64_STANDARD
                .decode(data)
                .map_err(|error| Error::protocol(format!("an SSE data event is not base64: {error}")))?;
        }
        self.held_bytes += data.len();
        if self.held_bytes > self.max_held_bytes {
            let reason =
                format!("over {} bytes of SSE data came without a control event", self.max_held_bytes);
            return Err(Error::new(ErrorKind::TooLarge, reason));
        }
        if !data.is_empty() {
            // The decoder gives every event the capacity of the largest so far.
            data.shrink_to_fit();
            self.held.push(data.into());
        }
        Ok(())
    }

    fn release(&mut self, control: &str) -> Result<Page> {
        let control: Control = serde_json::from_str(control)
            .map_err(|error| Error::protocol(format!("an SSE control event is not valid: {error}")))?;
        self.held_bytes = 0;
        Ok(Page {
            parts: mem::take(&mut self.held),
            offset: control.stream_next_offset,
            cursor: control.stream_cursor,
            up_to_date: control.up_to_date == Some(true),
            closed: control.stream_closed == Some(true),
            gap: control.stream_gap == Some(true),
            close_reason: control.close_reason,
            first_offset: None,
            first_message: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const CONTROL: &str = "event: control\ndata:{\"streamNextOffset\":\"1\"}\n\n";

    /// The data of each page, when `input` arrives in packets of `size` bytes.
    fn pages(mut events: Events, input: &str, size: usize) -> Result<Vec<Vec<u8>>> {
        let mut pages = Vec::new();
        for packet in input.as_bytes().chunks(size) {
            events.feed(Bytes::copy_from_slice(packet));
            while let Some(page) = events.next_page(&Secrets::default())? {
                pages.push(page.parts.concat());
            }
        }
        Ok(pages)
    }

    #[test]
    fn every_line_ending_and_packet_size_gives_the_same_data() {
        let input = format!(
            "\u{feff}event: data\n: comment\nid: 7\nretry: 5\ncolour: red\ndata:  €\ndata\ndata:😀\n\n\
             event: other\ndata: x\n\ndata: nameless\n\nevent:data\ndata:!\n\n{CONTROL}event: data\ndata: held\n\n"
        );
        for ending in ["\n", "\r", "\r\n"] {
            let input = input.replace('\n', ending);
            for size in 1..=input.len() {
                let pages = pages(Events::new(false, 100, 100), &input, size).unwrap();
                assert_eq!(pages, [" €\n\n😀!".as_bytes()], "{ending:?} in packets of {size}");
            }
        }
    }

    #[test]
    fn base64_may_span_lines() {
        let input = format!("event: data\ndata: AQ\ndata: IDBA==\n\n{CONTROL}");
        assert_eq!(pages(Events::new(true, 100, 100), &input, 5).unwrap(), [[1, 2, 3, 4]]);
    }

    #[test]
    fn going_over_a_cap_is_an_error_and_never_a_skip() {
        let long = "x".repeat(120);
        let many_lines = format!("event: data\n{}\n", "data: 0123456789\n".repeat(12));
        let many_events = "event: data\ndata: 0123456789\n\n".repeat(30);
        for over in
            [format!("data: {long}\n\n"), format!(":{long}\n"), format!("{long}\n"), many_lines, many_events]
        {
            for size in [1, 7, 10_000] {
                let error =
                    pages(Events::new(false, 100, 200), &format!("{over}{CONTROL}"), size).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TooLarge, "{over:?} in packets of {size}");
            }
        }
    }

    #[test]
    fn keep_alives_and_delivered_data_do_not_add_up() {
        let full = "x".repeat(100);
        let round = format!("{}event: data\ndata: {full}\n\n{CONTROL}", ": keep-alive\n".repeat(50));
        assert_eq!(pages(Events::new(false, 100, 100), &round.repeat(5), 9).unwrap(), [full.as_bytes(); 5]);
    }

    #[test]
    fn broken_events_are_errors() {
        for broken in
            ["event: control\ndata: {\n\n", "event: control\ndata: {}\n\n", "event: data\ndata: *\n\n"]
        {
            assert_eq!(
                pages(Events::new(true, 100, 100), broken, 64).unwrap_err().kind(),
                ErrorKind::Protocol
            );
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_text_and_any_bytes_arrive_whole(
            texts in prop::collection::vec("([a :é😀\n]|event: control){0,12}", 0..4),
            base64: bool,
            ending in "\n|\r|\r\n",
            size in 1..80usize,
        ) {
            let event = |text: &String| {
                let text = if base64 { BASE64_STANDARD.encode(text) } else { text.clone() };
                format!("event: data\ndata: {}\n\n{CONTROL}", text.replace('\n', "\ndata: "))
            };
            let input = texts.iter().map(event).collect::<String>().replace('\n', &ending);
            let expected: Vec<_> = texts.iter().map(String::as_bytes).collect();
            prop_assert_eq!(pages(Events::new(base64, 1000, 1000), &input, size).unwrap(), expected);
        }

        #[test]
        fn noise_gives_the_same_outcome_in_packets_of_any_size(
            input in "(event: ?(data|control|error)|data: ?|[\r\n]{1,2}|[:é=A]|\\{\"streamNextOffset\":\"1\"\\}){0,30}",
            base64: bool,
            size in 1..9usize,
        ) {
            let outcome = |size| pages(Events::new(base64, 1000, 1000), &input, size).map_err(|error| error.kind());
            prop_assert_eq!(outcome(size), outcome(usize::MAX));
        }
    }
}
