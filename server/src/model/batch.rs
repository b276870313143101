//! Decides a series of writes against the heads they name, and gathers what must be saved.
//!
//! A verdict may rest on an earlier write of the same batch, so none may be told before the commit.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::{
    Append, Appended, Change, Changes, Create, Delivered, Digest, Head, IdleProducers, Micros, Position,
    ProducerState, Publish, Refusal, Rules, Sharding, StreamId, StreamPath, Trim, Usage, UsedKey,
};

/// The database's view of the present.
#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub now: Micros,
    /// Differs after every restart, failover or restore of the database.
    pub boot: i64,
}

#[derive(Debug, Clone)]
pub enum Op {
    Create(Arc<Create>),
    Append(Arc<Append>),
    Delete,
    /// Is refused if the path has gone to another stream.
    DeleteIf(StreamId),
    /// Deletes this life of the stream, if the path still has it.
    Erase(StreamId),
    /// Counts a read as use of a stream with a TTL.
    Renew,
    /// Messages from the outbox, in order.
    Publish(Arc<[Publish]>),
    /// Removes a stream if it has ended, or closes it if it is idle. Queues it for its next deadline, which appends may
    /// have moved.
    Reap,
    /// Lets all of a quiet stream's rows be packed, if its tail is still at this position.
    Rest(StreamId, Position),
    Trim(Trim),
    Forget(IdleProducers),
}

impl Op {
    /// How many bytes it brings.
    pub fn len(&self) -> usize {
        match self {
            Self::Append(append) => append.len(),
            Self::Create(create) => create.body.as_ref().map_or(0, |body| body.len()),
            Self::Publish(messages) => messages.iter().map(Publish::len).sum(),
            _ => 0,
        }
    }

    /// Whether a client will act on the answer.
    pub fn is_a_request(&self) -> bool {
        match self {
            Self::Create(_) | Self::Append(_) | Self::Delete | Self::DeleteIf(_) => true,
            Self::Erase(_)
            | Self::Renew
            | Self::Publish(_)
            | Self::Reap
            | Self::Rest(..)
            | Self::Trim(_)
            | Self::Forget(_) => false,
        }
    }
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Created { head: Box<Head>, new: bool },
    Appended(Appended),
    Published(Vec<Delivered>),
    Done,
}

#[derive(Debug, Clone)]
pub enum Verdict {
    Accepted(Outcome),
    Refused(Refusal),
    /// Nothing was done: decide again in a batch that also holds this stream.
    AlsoNeeds(StreamPath),
}

impl From<Refusal> for Verdict {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

pub struct Batch<'a> {
    pub(super) rules: &'a Rules,
    pub(super) moment: Moment,
    /// How long appends have been possible, as far as the node knows.
    pub writable_for: Micros,
    pub sharding: Sharding,
    /// The time in each other shard that has a source of this one's forks.
    pub other_clocks: Vec<(usize, Micros)>,
    pub(super) random: fastrand::Rng,
    /// Counts up from the time in microseconds, so that a new stream never takes the id of a deleted one
    /// whose rows are still to be freed. The primary key stops two batches that began at the same instant.
    pub(super) next_id: StreamId,
    /// `None` for a path that is known to be free. A path that is absent was not loaded.
    pub(super) streams: HashMap<StreamPath, Option<Change>>,
    pub(super) producers: HashMap<(StreamId, Bytes), ProducerState>,
    pub(super) keys: HashMap<(StreamId, Digest), UsedKey>,
    pub(super) quota_left: HashMap<StreamPath, Usage>,
    pub(super) removed: Vec<StreamId>,
    pub(super) unforked: Vec<(StreamId, StreamId)>,
    pub(super) released: Vec<StreamId>,
    pub(super) delivered: Vec<Delivered>,
    pub(super) must_flush: bool,
}

impl<'a> Batch<'a> {
    /// `seed` must be fresh randomness: ids, versions and history tokens come from it.
    pub fn new(rules: &'a Rules, moment: Moment, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            rules,
            moment,
            next_id: (moment.now << 11) + random.i64(0..1 << 11),
            writable_for: Micros::MAX,
            sharding: Sharding::ONE,
            other_clocks: Vec::new(),
            random,
            streams: HashMap::default(),
            producers: HashMap::default(),
            keys: HashMap::default(),
            quota_left: HashMap::default(),
            removed: Vec::new(),
            unforked: Vec::new(),
            released: Vec::new(),
            delivered: Vec::new(),
            must_flush: false,
        }
    }

    /// Makes room for this many streams, which are costly to move.
    pub fn reserve(&mut self, streams: usize) {
        self.streams.reserve(streams);
    }

    pub fn load(&mut self, path: StreamPath, head: Option<Head>) {
        self.streams.insert(path, head.map(|head| Change::new(Some(head.clone()), head)));
    }

    pub fn holds(&self, path: &StreamPath) -> bool {
        self.streams.contains_key(path)
    }

    /// Every stored producer that an append of the batch names must be loaded, unless its head lists it.
    pub fn load_producer(&mut self, stream: StreamId, id: Bytes, state: ProducerState) {
        self.producers.insert((stream, id), state);
    }

    /// So must every stored key that an append names.
    pub fn load_key(&mut self, stream: StreamId, used: UsedKey) {
        self.keys.insert((stream, used.key.name), used);
    }

    /// Decides in the order given, except that a producer's batch may wait for one that it overtook.
    pub fn decide_all(&mut self, ops: &[(&StreamPath, &Op)]) -> Vec<Verdict> {
        let mut verdicts: Vec<_> = ops.iter().map(|(path, op)| self.decide(path, op)).collect();
        let early_seq = |(index, verdict): (usize, &Verdict)| match verdict {
            Verdict::Refused(refusal) => Some((refusal.missing_seqs()?.end, index)),
            _ => None,
        };
        let mut early: Vec<_> = verdicts.iter().enumerate().filter_map(early_seq).collect();
        early.sort_unstable();
        for (_, index) in early {
            verdicts[index] = self.decide(ops[index].0, ops[index].1);
        }
        verdicts
    }

    pub fn decide(&mut self, path: &StreamPath, op: &Op) -> Verdict {
        if !self.holds(path) {
            return Verdict::AlsoNeeds(path.clone());
        }
        let outcome = match op {
            Op::Create(create) => self.create(path, create, true),
            Op::Append(append) => self.post(path, append).map(Outcome::Appended),
            Op::Publish(messages) => self.publish(path, messages).map(Outcome::Published),
            Op::Delete => self.delete(path, None).map(|()| Outcome::Done),
            Op::DeleteIf(stream) => self.delete(path, Some(*stream)).map(|()| Outcome::Done),
            Op::Erase(stream) => self.erase(path, *stream).map(|()| Outcome::Done),
            Op::Renew => self.renew(path).map(|()| Outcome::Done).map_err(Verdict::from),
            Op::Forget(idle) => self.forget(path, idle).map(|()| Outcome::Done).map_err(Verdict::from),
            Op::Reap => self.reap(path).map(|()| Outcome::Done),
            Op::Rest(stream, tail) => {
                self.rest(path, *stream, *tail).map(|()| Outcome::Done).map_err(Verdict::from)
            }
            Op::Trim(trim) => self.trim(path, trim).map(|()| Outcome::Done).map_err(Verdict::from),
        };
        outcome.map_or_else(|verdict| verdict, Verdict::Accepted)
    }

    pub fn finish(mut self) -> Changes {
        let mut streams = Vec::with_capacity(self.streams.len());
        streams.extend(
            std::mem::take(&mut self.streams).into_values().flatten().filter(|change| !change.is_empty()),
        );
        streams.sort_by_cached_key(|change| change.head.id());
        let mut save_by = Micros::MAX;
        for change in &mut streams {
            let now = self.now_for(change.head.id());
            change.queue_work(self.rules, now);
            change.seal(now, self.random.i64(..));
            if let Some(deadline) =
                change.before.as_ref().and_then(|before| before.deadline).filter(|it| *it > now)
            {
                save_by = save_by.min(deadline - now + self.moment.now);
            }
        }
        let Self { moment, removed, unforked, released, delivered, must_flush, .. } = self;
        Changes { moment, removed, unforked, released, delivered, streams, must_flush, save_by }
    }

    /// On the clock of the stream's own shard.
    pub(super) fn now_for(&self, stream: StreamId) -> Micros {
        let clock = self.other_clocks.iter().find(|(shard, _)| *shard == self.sharding.of(stream));
        clock.map_or(self.moment.now, |(_, now)| *now)
    }

    pub(super) fn head(&self, path: &StreamPath) -> Option<&Head> {
        Some(&self.streams.get(path)?.as_ref()?.head)
    }

    pub(super) fn change(&mut self, path: &StreamPath) -> Option<&mut Change> {
        self.streams.get_mut(path)?.as_mut()
    }

    pub(super) fn head_mut(&mut self, path: &StreamPath) -> Option<&mut Head> {
        Some(&mut self.change(path)?.head)
    }
}
