//! All that is known about a stream apart from its data.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use super::{
    ContentType, Format, History, Mark, Micros, Offset, Point, Position, Producers, Refusal, SECOND,
    StreamId, StreamPath, bounds,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Durable,
    Ephemeral,
}

impl Mode {
    /// In any letter case.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Durable, Self::Ephemeral].into_iter().find(|mode| name.eq_ignore_ascii_case(mode.as_str()))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Durable => "durable",
            Self::Ephemeral => "ephemeral",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// Ends after this many seconds without a read or a write.
    Idle(i64),
    Until(Micros),
}

impl Lifetime {
    /// The longest TTL, about 300 years, which keeps every deadline within range.
    pub const MAX_SECONDS: i64 = 10_000_000_000;

    pub fn ttl_seconds(self) -> Option<i64> {
        if let Self::Idle(seconds) = self { Some(seconds) } else { None }
    }

    pub fn expires_at(self) -> Option<Micros> {
        if let Self::Until(time) = self { Some(time) } else { None }
    }
}

/// Why a stream was closed, in its closer's words.
pub type CloseReason = Arc<str>;

/// A stream whose rows hold a fork's bytes, from the end of the ancestor before it up to `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ancestor {
    pub id: StreamId,
    pub end: Position,
}

/// Where a fork came from.
#[derive(Debug, Clone, PartialEq)]
pub struct Origin {
    /// Still names the source: a path cannot be reused while forks depend on it.
    pub source: StreamPath,
    /// The position and sub-offset as requested, to recognise a repeated request.
    pub anchor: Position,
    pub sub_offset: i64,
    /// Oldest first. The last is the source, and its end is the fork point.
    pub lineage: Vec<Ancestor>,
}

/// What is fixed when a stream is created.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    pub id: StreamId,
    pub path: StreamPath,
    pub content_type: ContentType,
    /// The default for its appends.
    pub mode: Mode,
    pub created_at: Micros,
    pub lifetime: Option<Lifetime>,
    /// The lifetime came from a rule or a source, so a repeated request that names none still matches.
    pub lifetime_implied: bool,
    /// It is closed after so many seconds without an append.
    pub idle_close: Option<i64>,
    pub origin: Option<Origin>,
}

/// A stream's present state: its row in `streams`, brought up to date by its last row of data.
#[derive(Debug, Clone, PartialEq)]
pub struct Head {
    pub spec: Arc<Spec>,
    /// Replaced whenever the row in `streams` is rewritten, which a plain append does not do. Random, because a
    /// crash could make a counter repeat itself.
    pub version: i64,
    pub tail: Mark,
    /// The first place that retention has kept.
    pub start: Mark,
    /// No kept durable data is older.
    pub oldest_at: Micros,
    /// Ever appended, which places each ephemeral row within the size of its window.
    pub ephemeral_bytes: i64,
    pub forks: i64,
    /// The run of the database in which `history` got its last token.
    pub boot: i64,
    /// When the stream ends. [`Head::TOMBSTONE`] once it is kept only for its forks.
    pub deadline: Option<Micros>,
    /// The time of the last append, or of creation. Kept only if the stream has an idle close.
    pub appended_at: Option<Micros>,
    pub closed: bool,
    pub close_reason: Option<CloseReason>,
    /// The producer whose last batch closed the stream.
    pub closed_by: Option<Bytes>,
    pub stream_seq: Option<Bytes>,
    pub producers: Producers,
    /// Whether a producer that is not in the list may have a row in the table of producers.
    pub has_producer_rows: bool,
    pub history: History,
    /// Whether the queue of work has an entry that will pack new rows.
    pub is_queued: bool,
}

impl Head {
    pub const TOMBSTONE: Micros = 0;

    pub fn id(&self) -> StreamId {
        self.spec.id
    }

    pub fn format(&self) -> Format {
        self.spec.content_type.format()
    }

    pub fn offset(&self, mark: Mark) -> Offset {
        Offset { point: mark.point(), token: self.history.token_at(mark.position) }
    }

    pub fn tail_offset(&self) -> Offset {
        self.offset(self.tail)
    }

    /// Whether nothing has happened to the stream between the two heads.
    pub fn is_level_with(&self, other: &Self) -> bool {
        (self.version, self.tail) == (other.version, other.tail)
    }

    /// Moves past the stream's last row, which was inserted without rewriting the head.
    pub fn advance_past(&mut self, start: Mark, bounds: &[u8], committed_at: Micros) {
        let (bytes, messages) =
            bounds::pieces(bounds).fold((0, 0), |(bytes, count), piece| (bytes + piece.len, count + 1));
        (self.tail.position, self.tail.messages) = (start.position + bytes as i64, start.messages + messages);
        self.extend_deadline(committed_at);
        self.note_append(committed_at);
        self.is_queued = true;
    }

    pub(super) fn note_append(&mut self, time: Micros) {
        self.appended_at = self.appended_at.max(self.spec.idle_close.and(Some(time)));
    }

    /// When the stream is to be closed, unless an append comes first. A little late, since the time of the last one may
    /// be a node's estimate, which errs on the early side.
    pub fn idle_at(&self) -> Option<Micros> {
        Some(self.appended_at? + self.spec.idle_close? * SECOND + SECOND / 10).filter(|_| !self.closed)
    }

    /// A closed stream must go on recognising the request that closed it.
    pub fn may_forget_producers(&self) -> bool {
        self.closed_by.is_none()
    }

    pub fn lists_idle_producer(&self, cutoff: Micros) -> bool {
        self.may_forget_producers() && self.producers.oldest_use().is_some_and(|used_at| used_at < cutoff)
    }

    pub fn has_ended(&self, now: Micros) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub fn check_alive(&self, now: Micros) -> Result<(), Refusal> {
        match self.has_ended(now) {
            false => Ok(()),
            true if self.forks > 0 => Err(Refusal::Deleted),
            true => Err(Refusal::NotFound),
        }
    }

    /// Whether use of the stream at `now` calls for a later deadline.
    pub fn needs_renewal(&self, now: Micros) -> bool {
        let ttl = self.spec.lifetime.and_then(Lifetime::ttl_seconds);
        ttl.is_some_and(|seconds| self.deadline.is_none_or(|deadline| deadline < now + seconds * SECOND))
    }

    /// Restarts the TTL, if there is one, with some slack that spares a busy stream a write for each read.
    pub(super) fn extend_deadline(&mut self, used_at: Micros) {
        if let Some(Lifetime::Idle(seconds)) = self.spec.lifetime {
            let slack = (seconds * SECOND / 100).min(SECOND);
            self.deadline = self.deadline.max(Some(used_at + seconds * SECOND + slack));
        }
    }

    /// The point that a client's offset names in this stream, if it may be read from.
    pub fn resolve(&self, offset: Offset) -> Result<Point, Refusal> {
        let position = offset.point.position;
        if !self.history.covers(offset.token, position) {
            return Err(Refusal::StaleOffset);
        }
        if position > self.tail.position {
            return Err(Refusal::InvalidOffset("the offset is past the end of the stream"));
        }
        if position < self.start.position {
            return Err(Refusal::Trimmed { start: self.offset(self.start) });
        }
        // A source's ticks count ephemeral messages that its forks do not inherit.
        Ok(if self.inherited(offset) { Point { position, tick: 0 } } else { offset.point })
    }

    /// Whether the offset was, or could have been, handed out by an ancestor.
    pub fn inherited(&self, offset: Offset) -> bool {
        let (position, fork_point) = (offset.point.position, self.fork_position());
        position < fork_point || (position == fork_point && offset.token != self.history.token_at(position))
    }

    pub fn lineage(&self) -> &[Ancestor] {
        self.spec.origin.as_ref().map_or(&[], |origin| &origin.lineage)
    }

    /// Where the stream's own rows begin.
    pub fn fork_position(&self) -> Position {
        self.lineage().last().map_or(0, |source| source.end)
    }

    /// The stream whose rows hold the byte at `position`, and where its part ends.
    pub fn holder(&self, position: Position) -> Ancestor {
        let own = Ancestor { id: self.id(), end: self.tail.position };
        self.lineage().iter().copied().find(|ancestor| position < ancestor.end).unwrap_or(own)
    }

    pub fn kept(&self) -> Range<Position> {
        self.start.position..self.tail.position
    }
}
