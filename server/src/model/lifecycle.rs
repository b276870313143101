//! How streams are kept alive, trimmed, closed when idle, and ended.

use bytes::Bytes;

use super::{
    Batch, Change, Head, Mark, Micros, Offset, Position, Refusal, SECOND, StreamId, StreamPath, Task, Verdict,
};

/// How long writers get to come back after an outage, unless their stream's idle close is shorter.
const LONGEST_GRACE: Micros = 30 * SECOND;

/// A new start for a stream, found by retention from an earlier look at its head.
#[derive(Debug, Clone, Copy)]
pub struct Trim {
    pub stream: StreamId,
    pub start: Offset,
    pub messages: i64,
    /// No data after the new start is older.
    pub oldest_at: Micros,
}

/// Producers to forget, found by an earlier look. Each stays if it has been used since `cutoff`.
#[derive(Debug, Clone)]
pub struct IdleProducers {
    pub cutoff: Micros,
    /// Those that have rows. Those in the head's list are always meant too.
    pub ids: Vec<Bytes>,
}

impl Head {
    /// The ancestors whose rows this stream can still read.
    fn needed_ancestors(&self) -> Vec<StreamId> {
        let needed = self.lineage().iter().filter(|ancestor| self.start.position < ancestor.end);
        needed.map(|ancestor| ancestor.id).collect()
    }

    /// How many of its own bytes a trim is sure to free.
    pub(super) fn bytes_freed_before(&self, position: Position) -> i64 {
        if self.forks > 0 { 0 } else { (position - self.start.position.max(self.fork_position())).max(0) }
    }

    /// Trims the stream, and returns the ancestors of which it may now need fewer rows.
    pub(super) fn start_at(&mut self, start: Mark) -> Vec<StreamId> {
        let released = if start == self.start { Vec::new() } else { self.needed_ancestors() };
        self.start = start;
        released
    }
}

impl Batch<'_> {
    fn alive(&mut self, path: &StreamPath) -> Result<&mut Head, Refusal> {
        let now = self.moment.now;
        let head = self.head_mut(path).ok_or(Refusal::NotFound)?;
        head.check_alive(now)?;
        Ok(head)
    }

    pub(super) fn renew(&mut self, path: &StreamPath) -> Result<(), Refusal> {
        let now = self.moment.now;
        let head = self.alive(path)?;
        if head.needs_renewal(now) {
            head.extend_deadline(now);
            self.must_flush = true;
        }
        Ok(())
    }

    pub(super) fn trim(&mut self, path: &StreamPath, trim: &Trim) -> Result<(), Refusal> {
        let head = self.alive(path)?;
        if head.id() != trim.stream {
            return Err(Refusal::NotFound);
        }
        let start = head.resolve(trim.start)?;
        let released =
            head.start_at(Mark { position: start.position, tick: start.tick, messages: trim.messages });
        head.oldest_at = trim.oldest_at;
        self.released.extend(released);
        self.must_flush = true;
        Ok(())
    }

    pub(super) fn forget(&mut self, path: &StreamPath, idle: &IdleProducers) -> Result<(), Refusal> {
        let change = self.change(path).ok_or(Refusal::NotFound)?;
        if !change.head.may_forget_producers() {
            return Ok(());
        }
        // A listed producer may also have an older row, which must not come to count again.
        let listed = change.head.producers.remove_idle(idle.cutoff);
        let ids =
            listed.iter().map(|known| Bytes::copy_from_slice(&known.id)).chain(idle.ids.iter().cloned());
        change.forgotten.extend(ids.map(|id| (id, idle.cutoff)));
        if !change.forgotten.is_empty() {
            change.rewrites_head = true;
            self.must_flush = true;
        }
        Ok(())
    }

    /// Checks `Stream-If-Id`.
    pub(super) fn check_id(&mut self, path: &StreamPath, if_id: Option<StreamId>) -> Result<(), Refusal> {
        match if_id {
            Some(id) if self.alive(path)?.id() != id => Err(Refusal::Replaced),
            _ => Ok(()),
        }
    }

    pub(super) fn delete(&mut self, path: &StreamPath, if_id: Option<StreamId>) -> Result<(), Verdict> {
        self.alive(path)?;
        self.check_id(path, if_id)?;
        self.end(path)
    }

    pub(super) fn erase(&mut self, path: &StreamPath, stream: StreamId) -> Result<(), Verdict> {
        if self.head(path).is_some_and(|head| head.id() == stream) { self.end(path) } else { Ok(()) }
    }

    pub(super) fn reap(&mut self, path: &StreamPath) -> Result<(), Verdict> {
        let (now, writable_for) = (self.moment.now, self.writable_for);
        match self.change(path) {
            Some(change) if change.head.has_ended(now) => return self.end(path),
            Some(Change { head, rewrites_head, work, .. }) => {
                let is_overdue = head.idle_at().is_some_and(|idle_at| idle_at <= now);
                // During an outage a writer that is alive cannot append either.
                let grace = head.spec.idle_close.map_or(0, |seconds| LONGEST_GRACE.min(seconds * SECOND));
                let is_idle = is_overdue && writable_for >= grace;
                if is_idle {
                    (head.closed, head.close_reason) = (true, Some("idle".into()));
                }
                *rewrites_head = true;
                let next_look =
                    if is_overdue && !is_idle { Some(now + SECOND) } else { head.expiry_due(now) };
                work.extend(next_look.map(|due_at| (Task::Expiry, due_at)));
                self.must_flush |= is_idle;
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn rest(
        &mut self,
        path: &StreamPath,
        stream: StreamId,
        tail: Position,
    ) -> Result<(), Refusal> {
        let change =
            self.change(path).filter(|change| change.head.id() == stream).ok_or(Refusal::NotFound)?;
        if change.head.tail.position != tail {
            return Err(Refusal::OffsetMismatch { tail: change.head.tail_offset() });
        }
        (change.head.is_queued, change.rewrites_head) = (false, true);
        Ok(())
    }

    /// Removes a stream, or leaves a tombstone while it has forks. A source that loses its last fork
    /// this way is reaped in a later batch, which is how clean-up cascades.
    fn end(&mut self, path: &StreamPath) -> Result<(), Verdict> {
        let head = self.head_mut(path).ok_or(Refusal::NotFound)?;
        let released = head.needed_ancestors();
        if head.forks > 0 {
            head.deadline = Some(Head::TOMBSTONE);
            // Frees all the data that no fork can read.
            head.start = head.tail;
            // Nothing reads these again, and they hold their writers' words.
            (head.close_reason, head.closed_by, head.stream_seq, head.producers) = Default::default();
        } else {
            let source_id = head.lineage().last().map(|source| source.id);
            if let Some(source) = head.spec.origin.as_ref().map(|origin| origin.source.clone()) {
                if !self.holds(&source) {
                    return Err(Verdict::AlsoNeeds(source));
                }
                let now = self.now_for(source_id.unwrap_or_default());
                // If the source's shard has been restored, its path may have gone to another stream.
                let source = self.change(&source).filter(|change| Some(change.head.id()) == source_id);
                if let Some(Change { head, work, .. }) = source {
                    head.forks -= 1;
                    work.extend((head.forks == 0 && head.has_ended(now)).then_some((Task::Expiry, now)));
                }
            }
            let change = self.streams.insert(path.clone(), None).flatten();
            let stored = change.and_then(|change| change.before).map(|stored| stored.id());
            self.removed.extend(stored);
            self.unforked.extend(source_id.zip(stored));
        }
        self.released.extend(released);
        self.must_flush = true;
        Ok(())
    }
}
