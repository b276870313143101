//! What a batch has decided to store.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Chunk, Delivered, EphemeralRow, Head, KnownProducer, Micros, Moment, OldToken, Position, SEGMENT_BYTES,
    StreamId, Task, Usage, UsedKey,
};

/// One stream's part of a batch. It is saved whole or not at all.
#[derive(Debug, Clone)]
pub struct Change {
    /// The head as it was loaded; `None` for a new stream.
    pub before: Option<Head>,
    pub head: Head,
    /// False if the new rows tell all that has changed, so that the save only inserts.
    pub rewrites_head: bool,
    pub chunks: Vec<Chunk>,
    pub ephemeral: Vec<EphemeralRow>,
    /// Producers that move from the head's list to the table.
    pub evicted: Vec<KnownProducer>,
    /// Producers whose rows go, if they were last used before the time beside them.
    pub forgotten: Vec<(Bytes, Micros)>,
    pub old_tokens: Vec<OldToken>,
    pub keys: Vec<UsedKey>,
    /// New entries for the queue of work, each with when it is due.
    pub work: Vec<(Task, Micros)>,
}

impl Change {
    pub(super) fn new(before: Option<Head>, head: Head) -> Self {
        let (rewrites_head, chunks, ephemeral, evicted, forgotten, old_tokens, keys, work) =
            Default::default();
        Self { before, head, rewrites_head, chunks, ephemeral, evicted, forgotten, old_tokens, keys, work }
    }

    /// What another node has appended: the rows that follow `before`, each with its time. `None` if they are damaged,
    /// or the first of them have been packed.
    pub fn of_rows(before: &Head, rows: Vec<(Chunk, Micros)>) -> Option<Self> {
        let mut change = Self::new(Some(before.clone()), before.clone());
        let head = &mut change.head;
        for (row, committed_at) in &rows {
            if row.start.position != head.tail.position {
                return None;
            }
            head.advance_past(row.start, &row.block.bounds, *committed_at);
            head.stream_seq = row.stream_seq.clone().or(head.stream_seq.take());
            if let Some(bytes) = &row.producers {
                head.producers.read_row(bytes, row.start.position, row.producers_from)?;
            }
        }
        change.chunks = rows.into_iter().map(|(row, _)| row).collect();
        Some(change)
    }

    /// If the stream's readable start moved, the range in which that leaves rows to free. It begins early enough
    /// for the row or segment that the start before lay in.
    pub fn trimmed(&self) -> Option<Range<Position>> {
        let from = self.before.as_ref().map_or(self.head.fork_position(), |before| before.start.position);
        let to = self.head.start.position;
        (from < to).then(|| (from - SEGMENT_BYTES).max(0)..to)
    }

    /// What it adds to its tenant's usage. What it frees is not taken off.
    pub fn growth(&self) -> Usage {
        let from = self.before.as_ref().map_or(self.head.fork_position(), |before| before.tail.position);
        Usage { streams: self.before.is_none().into(), bytes: self.head.tail.position - from }
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.rewrites_head
            && self.chunks.is_empty()
            && self.keys.is_empty()
            && self.before.as_ref() == Some(&self.head)
    }

    /// Puts the new state where it is cheapest: in the last new row if that will do, and otherwise in the head's.
    pub(super) fn seal(&mut self, now: Micros, new_version: i64) {
        let Self { before, head, .. } = self;
        if before
            .as_ref()
            .is_some_and(|before| before.producers != head.producers && before.producers.is_full())
        {
            self.evicted = head.producers.remove_idle(now);
            head.has_producer_rows |= !self.evicted.is_empty();
            self.rewrites_head |= !self.evicted.is_empty();
        }
        match (&*before, self.chunks.last_mut()) {
            (Some(before), Some(last)) if !self.rewrites_head && only_grew(before, head) => {
                let data_len = (head.tail.position - before.tail.position) as usize;
                (last.producers, last.producers_from) =
                    head.producers.move_to_row(&before.producers, last.start.position, data_len);
                last.stream_seq.clone_from(&head.stream_seq);
            }
            _ => {
                (self.rewrites_head, head.version) = (true, new_version);
                head.producers.move_to_head();
            }
        }
    }
}

/// Whether the heads differ only in what a row of data can tell.
fn only_grew(before: &Head, head: &Head) -> bool {
    // In full, so that a new field cannot be overlooked.
    let Head {
        spec: _,
        version: _,
        producers: _,
        stream_seq: _,
        deadline: _,
        appended_at: _,
        is_queued: _,
        // Changes only with `closed`.
        close_reason: _,
        tail,
        start,
        oldest_at,
        ephemeral_bytes,
        forks,
        boot,
        closed,
        closed_by,
        has_producer_rows,
        history,
    } = before;
    (tail.tick, start, oldest_at, ephemeral_bytes)
        == (head.tail.tick, &head.start, &head.oldest_at, &head.ephemeral_bytes)
        && (forks, boot, closed, closed_by) == (&head.forks, &head.boot, &head.closed, &head.closed_by)
        && (has_producer_rows, history) == (&head.has_producer_rows, &head.history)
}

#[derive(Debug, Clone)]
pub struct Changes {
    pub moment: Moment,
    /// To be removed first, since a new stream may take the path of one.
    pub removed: Vec<StreamId>,
    /// The forks among them, each after its source.
    pub unforked: Vec<(StreamId, StreamId)>,
    /// Streams of which a fork needs fewer rows than before.
    pub released: Vec<StreamId>,
    /// Messages that leave the outbox.
    pub delivered: Vec<Delivered>,
    /// In order of id.
    pub streams: Vec<Change>,
    /// False only if losing the whole batch in a crash would lose nothing but ephemeral messages.
    pub must_flush: bool,
    /// A save does nothing if it reaches the database later, when a stream has expired or its clients have given up.
    pub save_by: Micros,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.removed.is_empty() && self.streams.is_empty() && self.delivered.is_empty()
    }

    /// Rows get the time of their save. This makes the heads agree with what a later load will take from it.
    pub fn saved_at(&mut self, now: Micros) {
        self.moment.now = now;
        for change in self.streams.iter_mut().filter(|change| !change.rewrites_head) {
            change.head.extend_deadline(now);
            change.head.note_append(now);
        }
    }

    /// Some kind of row from every stream, each with its stream's id.
    pub fn rows<'a, I: IntoIterator<IntoIter: Send> + 'a>(
        &'a self,
        rows: fn(&'a Change) -> I,
    ) -> impl Iterator<Item = (StreamId, I::Item)> + Send + 'a {
        self.streams
            .iter()
            .flat_map(move |change| rows(change).into_iter().map(|row| (change.head.id(), row)))
    }
}
