use std::{
    collections::VecDeque,
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::Shared};
use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Offset, Outcome, Result};

/// The server's word that a producer's message is stored.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ack {
    /// An offset at or after the end of the message. Some servers give none when they confirm a retry.
    pub offset: Option<Offset>,
}

/// Resolves to the fate of one message: an [`Ack`], or an error whose [`outcome`](Error::outcome) says
/// whether it is not stored or unknown.
///
/// Dropping a ticket does not withdraw the message. Tickets resolve in the order of their messages.
#[derive(Clone)]
pub struct Ticket(Shared<oneshot::Receiver<Result<Ack>>>);

impl Future for Ticket {
    type Output = Result<Ack>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(context).map(|verdict| verdict.unwrap_or_else(|_| Err(abandoned())))
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}

pub(super) fn abandoned() -> Error {
    Error::new(ErrorKind::ProducerClosed, "its task was ended").with_outcome(Outcome::Unknown)
}

/// Counts of the messages that a producer has taken.
///
/// In the order of appending, the first `stored` are stored and the next `unknown` may be.
/// The rest are `not_stored`, or still `pending`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Acknowledged.
    pub stored: u64,
    /// Possibly stored, when the producer failed.
    pub unknown: u64,
    /// Certainly not stored, when the producer failed.
    pub not_stored: u64,
    /// Buffered or in flight.
    pub pending: u64,
}

/// What is owed for one batch. All its messages share one ticket.
struct Entry {
    seq: u64,
    verdict: oneshot::Sender<Result<Ack>>,
    ticket: Ticket,
    messages: u64,
    room: usize,
}

/// The tickets that are out, oldest first.
#[derive(Default)]
pub(super) struct Ledger {
    entries: VecDeque<Entry>,
    /// Kept after its verdict, so that every later flush reports a failure too.
    newest: Option<Ticket>,
    pub progress: Progress,
}

impl Ledger {
    /// Records `messages` in the batch `seq`, which hold `room` bytes of the buffer.
    pub fn record(&mut self, seq: u64, messages: u64, room: usize) -> Ticket {
        self.progress.pending += messages;
        if let Some(entry) = self.entries.back_mut().filter(|entry| entry.seq == seq) {
            entry.messages += messages;
            entry.room += room;
            return entry.ticket.clone();
        }
        let (verdict, receiver) = oneshot::channel();
        let ticket = Ticket(receiver.shared());
        self.entries.push_back(Entry { seq, verdict, ticket: ticket.clone(), messages, room });
        self.newest = Some(ticket.clone());
        ticket
    }

    /// Resolves the oldest ticket, and returns the room that this frees.
    pub fn settle(&mut self, verdict: Result<Ack>) -> usize {
        let Some(entry) = self.entries.pop_front() else { return 0 };
        self.progress.pending -= entry.messages;
        *match verdict.as_ref().map_err(Error::outcome) {
            Ok(_) => &mut self.progress.stored,
            Err(Outcome::Unknown) => &mut self.progress.unknown,
            Err(Outcome::NotStored) => &mut self.progress.not_stored,
        } += entry.messages;
        // The entry's own ticket keeps the channel open.
        let _ = entry.verdict.send(verdict);
        entry.room
    }

    pub fn newest(&self) -> Option<Ticket> {
        self.newest.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
