//! Gathers messages into numbered batches. No I/O and no clock.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;

use crate::{
    Durability, Message,
    message::{Body, Framing},
};

/// The content of one request, which never changes between its attempts.
#[derive(Debug, Clone)]
pub struct Batch {
    pub seq: u64,
    /// Empty only for a close without a last message.
    pub body: Bytes,
    pub durability: Option<Durability>,
    pub closes: bool,
}

/// A batch that has not been sent. The newest goes on growing until it is taken, however long that is.
struct Draft {
    body: Body,
    durability: Option<Durability>,
    closes: bool,
    /// When it should leave: at the end of its linger, or zero once it is full, followed or flushed.
    due: Duration,
}

pub struct Batcher {
    framing: Framing,
    max_bytes: usize,
    linger: Duration,
    drafts: VecDeque<Draft>,
    /// The seq of the first draft, and so the number of batches taken.
    taken: u64,
}

/// Where a message went.
pub struct Placed {
    pub seq: u64,
    /// Whether a batch is now due sooner than before.
    pub hastened: bool,
}

impl Batcher {
    pub fn new(framing: Framing, max_bytes: usize, linger: Duration) -> Self {
        Self { framing, max_bytes, linger, drafts: VecDeque::new(), taken: 0 }
    }

    pub fn push(&mut self, message: &Message, now: Duration) -> Placed {
        let max_bytes = self.max_bytes;
        // One request has one mode, so a change of mode starts a batch. That keeps the order.
        let joins = self.drafts.back().is_some_and(|draft| {
            draft.durability == message.durability && draft.body.len_with(message.data.len()) <= max_bytes
        });
        if !joins {
            self.open(message.durability, false, now.saturating_add(self.linger));
        }
        let mut hastened = !joins;
        if let Some(draft) = self.drafts.back_mut() {
            draft.body.push(&message.data);
            if draft.body.len_with(1) > max_bytes {
                draft.due = Duration::ZERO;
                hastened = true;
            }
        }
        Placed { seq: self.newest_seq(), hastened }
    }

    /// Adds the batch that closes the stream. Nothing may be pushed after it.
    pub fn push_close(&mut self, last: Option<&Message>) -> Placed {
        self.open(last.and_then(|message| message.durability), true, Duration::ZERO);
        if let (Some(draft), Some(message)) = (self.drafts.back_mut(), last) {
            draft.body.push(&message.data);
        }
        Placed { seq: self.newest_seq(), hastened: true }
    }

    /// Ends the linger of all that is waiting.
    pub fn flush(&mut self) {
        if let Some(draft) = self.drafts.back_mut() {
            draft.due = Duration::ZERO;
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.drafts.front().map(|draft| draft.due)
    }

    pub fn next_closes(&self) -> bool {
        self.drafts.front().is_some_and(|draft| draft.closes)
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn take(&mut self) -> Option<Batch> {
        let Draft { body, durability, closes, .. } = self.drafts.pop_front()?;
        self.taken += 1;
        Some(Batch { seq: self.taken - 1, body: body.finish(), durability, closes })
    }

    fn open(&mut self, durability: Option<Durability>, closes: bool, due: Duration) {
        self.flush();
        self.drafts.push_back(Draft { body: Body::new(self.framing), durability, closes, due });
    }

    fn newest_seq(&self) -> u64 {
        self.taken + self.drafts.len() as u64 - 1
    }
}
