//! What the clients of a run did and saw. Each message is a number that no other message has.

use std::collections::BTreeMap;
use std::ops::Range;

use super::lives::Call;

pub type Id = u64;

/// A reading of a counter that all clients share, so a lower one happened first.
pub type Time = u64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fate {
    /// With an offset at or after the write's end, if the writer was told one.
    Stored(Option<String>),
    NotStored,
    Unknown,
}

#[derive(Debug, Clone)]
pub struct Write {
    /// One writer's ids rise, and its acknowledged messages must be stored in that order.
    pub writer: String,
    pub ids: Range<Id>,
    /// Whether the messages were one append, and so must be stored together.
    pub is_atomic: bool,
    pub began: Time,
    pub ended: Time,
    pub fate: Fate,
}

impl Write {
    pub fn is_acknowledged(&self) -> bool {
        matches!(self.fate, Fate::Stored(_))
    }
}

/// All that one reader was given, from the start of a stream to its close.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub reader: String,
    pub messages: Vec<Id>,
    pub checkpoints: Vec<Checkpoint>,
}

#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub offset: String,
    /// How many messages the reader had by then.
    pub count: usize,
    /// For a catch-up read that reached the tail: when it began.
    pub tail_asked_at: Option<Time>,
}

#[derive(Debug, Clone, Default)]
pub struct StreamHistory {
    pub writes: Vec<Write>,
    pub readings: Vec<Reading>,
    /// The stream as it was read once more after the run.
    pub stored: Vec<Id>,
}

/// Counts of messages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub acknowledged: u64,
    pub refused: u64,
    pub unknown: u64,
}

impl Totals {
    pub fn unanswered(&self) -> u64 {
        self.refused + self.unknown
    }
}

#[derive(Debug, Default)]
pub struct History {
    pub streams: BTreeMap<String, StreamHistory>,
    /// The paths that are created, closed and deleted.
    pub lives: BTreeMap<String, Vec<Call>>,
    pub totals: Totals,
    /// For each writer, when the last of its acknowledged writes began.
    pub progress: BTreeMap<String, Time>,
    /// The first violations that clients have found by themselves.
    pub violations: Vec<String>,
    /// How often each case of note came up. One that is listed with 0 fails the run.
    pub cases: BTreeMap<&'static str, u64>,
    clock: Time,
    next_id: Id,
}

impl History {
    pub fn now(&mut self) -> Time {
        self.clock += 1;
        self.clock
    }

    /// A write of new messages, to be given to [`Self::end_write`] once its fate is known.
    pub fn begin_write(&mut self, writer: &str, messages: u64, is_atomic: bool) -> Write {
        let ids = self.next_id..self.next_id + messages;
        self.next_id = ids.end;
        Write {
            writer: writer.into(),
            ids,
            is_atomic,
            began: self.now(),
            ended: Time::MAX,
            fate: Fate::Unknown,
        }
    }

    pub fn end_write(&mut self, stream: &str, write: Write, fate: Fate) {
        *match fate {
            Fate::Stored(_) => &mut self.totals.acknowledged,
            Fate::NotStored => &mut self.totals.refused,
            Fate::Unknown => &mut self.totals.unknown,
        } += write.ids.end - write.ids.start;
        let write = Write { ended: self.now(), fate, ..write };
        if write.is_acknowledged() {
            self.progress.insert(write.writer.clone(), write.began);
        }
        self.stream(stream).writes.push(write);
    }

    pub fn stream(&mut self, path: &str) -> &mut StreamHistory {
        self.streams.entry(path.into()).or_default()
    }
}
