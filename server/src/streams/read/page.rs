//! What one response or one SSE event holds.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    model::{Change, Format, Head, Mark, Position, utf8},
    streams::{Budget, Permit},
};

#[derive(Debug, Clone, Copy)]
pub struct PageLimits {
    /// A page exceeds this only to hold one message, or one character.
    pub bytes: i64,
    /// For JSON streams.
    pub messages: i64,
    /// Leave out an unfinished character even at the tail, until the rest of it has been appended.
    pub hold_unfinished: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Part {
    /// Durable bytes, yet to be fetched.
    Stored(Range<Position>),
    Loaded(Bytes),
}

/// A page encoded for the wire, kept by its first reader for all the others.
#[derive(Debug)]
pub struct Frame {
    pub bytes: Bytes,
    /// Where the data event ends and the control event begins.
    pub data_len: usize,
    /// The cursor in the control event.
    pub cursor: u64,
}

#[derive(Debug)]
pub struct Page {
    /// The one snapshot that the data, the tail and the closure all come from.
    pub head: Arc<Head>,
    pub from: Mark,
    pub next: Mark,
    /// Of the stored bytes, in which each JSON message is followed by a comma.
    pub len: i64,
    pub messages: i64,
    /// Some ephemeral message between `from` and `next` is no longer kept.
    pub gap: bool,
    pub has_ephemeral: bool,
    /// Nothing that could be sent was left out.
    pub up_to_date: bool,
    pub(super) parts: Vec<Part>,
    pub(in crate::streams) planned_at: Instant,
    /// For a page that a feed shares: the memory that frames may take, and one as text and one as base64.
    frames: Option<(Budget, [OnceLock<Option<Frame>>; 2])>,
}

impl Page {
    pub(super) fn empty(head: Arc<Head>, at: Mark) -> Self {
        Self {
            head,
            from: at,
            next: at,
            len: 0,
            messages: 0,
            gap: false,
            has_ephemeral: false,
            up_to_date: false,
            parts: Vec::new(),
            planned_at: Instant::now(),
            frames: None,
        }
    }

    /// What a batch added to a stream, with no need to read it back. `None` if it added nothing, or too much.
    pub fn of_commit(change: &Change, head: &Arc<Head>, limits: PageLimits, budget: &Budget) -> Option<Self> {
        let before = change.before.as_ref()?;
        let len = head.tail.position - before.tail.position + head.ephemeral_bytes - before.ephemeral_bytes;
        let ephemeral_messages: i64 = change.ephemeral.iter().map(|row| row.piece_count()).sum();
        let messages = head.tail.messages - before.tail.messages + ephemeral_messages;
        if len == 0 || len > limits.bytes || messages > limits.messages {
            return None;
        }
        let permit = budget.try_take(len as usize + size_of::<Self>())?;
        let durable = change.chunks.iter().map(|row| (row.start.point(), &row.block.data[..]));
        let mut rows: Vec<_> = change
            .ephemeral
            .iter()
            .map(|row| (row.start.point(), &row.block.data[..]))
            .chain(durable)
            .collect();
        rows.sort_unstable_by_key(|(start, _)| *start);
        let data = rows.into_iter().map(|(_, data)| data).collect::<Vec<_>>().concat();

        let empty = Self::empty(head.clone(), before.tail);
        let has_ephemeral = ephemeral_messages > 0;
        Some(
            Self { next: head.tail, len, messages, has_ephemeral, up_to_date: true, ..empty }
                .shared(data, permit, budget),
        )
    }

    /// The same page with all of its bytes in memory, for many readers.
    pub fn shared(&self, data: Vec<u8>, permit: Permit, budget: &Budget) -> Self {
        let frames = Some((budget.clone(), Default::default()));
        Self { head: self.head.clone(), parts: vec![Part::Loaded(permit.attach(data))], frames, ..*self }
    }

    /// The same stretch of the stream, with only these of its messages.
    pub(super) fn with_only(&self, data: Bytes, messages: i64) -> Self {
        let (len, parts) = (data.len() as i64, Vec::from_iter((messages > 0).then_some(Part::Loaded(data))));
        Self { head: self.head.clone(), len, messages, parts, frames: None, ..*self }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is long, or a step through more. Opening a chat or keeping up with a stream is neither.
    pub fn is_bulk(&self) -> bool {
        self.len > if self.up_to_date { 256 << 10 } else { 16 << 10 }
    }

    /// The reader has now seen the whole of a closed stream.
    pub fn is_last(&self) -> bool {
        self.up_to_date && self.head.closed
    }

    /// The page's bytes, if they are in memory and in one piece.
    pub fn loaded(&self) -> Option<&Bytes> {
        if let [Part::Loaded(data)] = &self.parts[..] { Some(data) } else { None }
    }

    pub fn suits(&self, limits: PageLimits) -> bool {
        let is_json = self.head.format() == Format::Json;
        let splits_character = || self.loaded().is_some_and(|data| utf8::unfinished_len(data) > 0);
        (self.len <= limits.bytes || (is_json && self.messages == 1))
            && (!is_json || self.messages <= limits.messages)
            && !(self.head.format() == Format::Text
                && (limits.hold_unfinished || !self.up_to_date)
                && splits_character())
    }

    /// The frame of a shared page, which the first caller encodes: it returns the bytes and `data_len`.
    pub fn frame(
        &self,
        base64: bool,
        cursor: u64,
        encode: impl FnOnce(&[u8]) -> (Vec<u8>, usize),
    ) -> Option<&Frame> {
        let ((budget, frames), data) = (self.frames.as_ref()?, self.loaded()?);
        let frame = frames[usize::from(base64)].get_or_init(|| {
            let (bytes, data_len) = encode(data);
            Some(Frame { bytes: budget.try_take(bytes.capacity())?.attach(bytes), data_len, cursor })
        });
        frame.as_ref()
    }
}
