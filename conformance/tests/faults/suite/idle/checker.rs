//! Judges one stream that has `Stream-Idle-Close`, once it has been closed and read. It does no I/O.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use crate::suite::history::Fate;

pub const IDLE_REASON: &str = "idle";
pub const WRITERS_REASON: &str = "done";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Message,
    /// An ephemeral message.
    Heartbeat,
    /// A message that also closes the stream, with the writer's reason.
    Last,
}

/// It is never repeated. Its message is its index in [`Record::appends`].
#[derive(Debug, Clone)]
pub struct Append {
    pub kind: Kind,
    pub sent_at: SystemTime,
    pub fate: Fate,
}

/// An answer that had `Stream-Closed`.
#[derive(Debug, Clone)]
pub struct Closed {
    pub seen_at: SystemTime,
    pub reason: Option<String>,
}

/// A read of the whole stream, made after its close was seen or given up on.
#[derive(Debug, Clone)]
pub struct Reading {
    pub messages: Vec<usize>,
    pub is_closed: bool,
}

/// What a stream's only writer did and saw, in order. Times are by the wall clock, which the database shares.
#[derive(Debug, Clone)]
pub struct Record {
    pub path: String,
    pub idle: Duration,
    /// Before the first request was sent.
    pub began_at: SystemTime,
    pub appends: Vec<Append>,
    pub closes: Vec<Closed>,
    pub readings: Vec<Reading>,
}

type Check = fn(&Record) -> bool;

const CHECKS: &[(&str, Check)] = &[
    ("lost", acknowledged_messages_are_kept),
    ("stored twice, though refused, or never written", only_what_was_written_is_stored_once),
    ("stored after the close", nothing_follows_the_close),
    ("not closed", ends_closed),
    ("closed for the wrong reason", the_first_closes_reason_stays),
    ("closed early", stays_open_for_its_idle_time),
];

/// The rules that are broken.
pub fn check(record: &Record) -> Vec<&'static str> {
    CHECKS.iter().filter(|(_, holds)| !holds(record)).map(|(rule, _)| *rule).collect()
}

impl Record {
    /// The appends that some reading has, in the order in which they were sent.
    pub fn stored(&self) -> impl DoubleEndedIterator<Item = &Append> {
        let messages = BTreeSet::from_iter(self.readings.iter().flat_map(|reading| &reading.messages));
        messages.into_iter().filter_map(|message| self.appends.get(*message))
    }

    pub fn is_closed_by_writer(&self) -> bool {
        self.stored().any(|append| append.kind == Kind::Last)
    }

    fn kind(&self, message: usize) -> Option<Kind> {
        self.appends.get(message).map(|append| append.kind)
    }

    fn durable(&self, reading: &Reading) -> Vec<usize> {
        let messages = reading.messages.iter().copied();
        messages.filter(|message| self.kind(*message) != Some(Kind::Heartbeat)).collect()
    }
}

fn acknowledged_messages_are_kept(record: &Record) -> bool {
    record.appends.iter().enumerate().all(|(message, append)| {
        let is_due = append.kind != Kind::Heartbeat && matches!(append.fate, Fate::Stored(_));
        !is_due || record.readings.iter().all(|reading| reading.messages.contains(&message))
    })
}

fn only_what_was_written_is_stored_once(record: &Record) -> bool {
    record.readings.iter().all(|reading| {
        let mut seen = BTreeSet::new();
        let may_be_stored = |it: usize| record.appends.get(it).is_some_and(|it| it.fate != Fate::NotStored);
        reading.messages.iter().all(|message| may_be_stored(*message) && seen.insert(message))
    })
}

fn nothing_follows_the_close(record: &Record) -> bool {
    let is_late = |append: &Append| record.closes.first().is_some_and(|close| append.sent_at > close.seen_at);
    let acknowledged = record.appends.iter().filter(|append| matches!(append.fate, Fate::Stored(_)));
    let goes_past_its_last = |reading: &Reading| {
        reading.messages.iter().rev().skip(1).any(|message| record.kind(*message) == Some(Kind::Last))
    };
    let changed =
        |pair: &[Reading]| pair[0].is_closed && record.durable(&pair[0]) != record.durable(&pair[1]);
    !acknowledged.chain(record.stored()).any(is_late)
        && !record.readings.iter().any(goes_past_its_last)
        && !record.readings.windows(2).any(changed)
}

fn ends_closed(record: &Record) -> bool {
    !record.readings.is_empty() && record.readings.iter().all(|reading| reading.is_closed)
}

/// The writer's close came first if its message is stored, even if its answer was lost.
fn the_first_closes_reason_stays(record: &Record) -> bool {
    let reason = if record.is_closed_by_writer() { WRITERS_REASON } else { IDLE_REASON };
    record.closes.iter().all(|close| close.reason.as_deref() == Some(reason))
}

/// Goes by when an append was sent and when the close was seen, so that a delay only lengthens the time. A heartbeat
/// counts if it can still be read: a crash of the database loses it, even if it was acknowledged.
fn stays_open_for_its_idle_time(record: &Record) -> bool {
    let last_used = record.stored().next_back().map_or(record.began_at, |append| append.sent_at);
    let is_early = |close: &Closed| close.seen_at < last_used + record.idle;
    record.is_closed_by_writer() || !record.closes.first().is_some_and(is_early)
}
