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
        })
    }
}
