//! Appending and closing: dedupe, fencing, sequence checks, and the rows that result.

use bytes::Bytes;

use super::{
    Batch, Change, Chunk, CloseReason, ContentType, Create, EphemeralRow, Head, Key, Mark, Micros, Mode,
    Moment, Offset, Payload, Producer, ProducerState, Refusal, StreamId, StreamPath, Usage, Verdict, Window,
    micros, quota, rows::Block,
};

/// A crash and restart take far longer, so ticks this close to the clock are never handed out twice.
const SAFE_TICK_LEAD: Micros = 10_000;

/// What `If-Match` asks of the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precondition {
    Empty,
    EndsAt(Offset),
}

/// What `Stream-Trim-Before` asks for.
#[derive(Debug, Clone)]
pub enum TrimBefore {
    /// The tail, before the request's own data.
    Now,
    /// An offset, and the number of messages before it. That takes reads, so it was found beforehand, and a failure
    /// matters only if the request is not a repeat.
    At(Result<(Offset, i64), Refusal>),
    /// The stream already started there, or later.
    Done,
}

#[derive(Debug, Default)]
pub struct Append {
    /// `None` only for a close or a trim without data. A bad body is refused after the checks that outrank it.
    pub body: Option<(ContentType, Result<Payload, Refusal>)>,
    pub mode: Option<Mode>,
    pub close: bool,
    pub close_reason: Option<CloseReason>,
    pub stream_seq: Option<Bytes>,
    pub producer: Option<Producer>,
    pub precondition: Option<Precondition>,
    /// The stream that the request is meant for, in case its path has gone to another.
    pub if_id: Option<StreamId>,
    /// These three are rare, and boxed to keep an append small.
    pub key: Option<Box<Key>>,
    pub trim: Option<Box<TrimBefore>>,
    /// How to create the stream if it is missing.
    pub create: Option<Box<Create>>,
}

impl Append {
    pub fn len(&self) -> usize {
        self.body.as_ref().and_then(|(_, payload)| payload.as_ref().ok()).map_or(0, Payload::len)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Appended {
    pub tail: Offset,
    /// Given if the request asked for a trim.
    pub start: Option<Offset>,
    pub closed: bool,
    pub close_reason: Option<CloseReason>,
    pub mode: Mode,
    /// The request repeated one that was already applied, and stored nothing.
    pub duplicate: bool,
    /// This is the answer to an earlier request with the same key.
    pub replayed: bool,
    pub producer: Option<ProducerState>,
}

impl Appended {
    pub(super) fn new(head: &Head, append: &Append) -> Self {
        Self {
            tail: head.tail_offset(),
            start: append.trim.as_ref().map(|_| head.offset(head.start)),
            closed: head.closed,
            close_reason: head.close_reason.clone(),
            mode: append.mode.unwrap_or(head.spec.mode),
            duplicate: false,
            replayed: false,
            producer: None,
        }
    }
}

enum Admission<'a> {
    Duplicate,
    New(Option<&'a Payload>),
}

impl Batch<'_> {
    /// Also does what the request asks for around its append: creating the stream, and keeping or repeating an answer.
    pub(super) fn post(&mut self, path: &StreamPath, append: &Append) -> Result<Appended, Verdict> {
        self.check_id(path, append.if_id)?;
        if let Some(first_answer) = self.replay(path, append)? {
            return Ok(first_answer);
        }
        let create = append.create.as_deref().filter(|_| self.is_missing(path));
        if let Some(create) = create {
            self.create(path, create, true)?;
        }
        let mut appended = self.append(path, append, true);
        match (&mut appended, create) {
            (Ok(appended), _) => self.use_key(path, append, appended),
            (Err(_), Some(create)) => self.undo_create(path, create),
            (Err(_), None) => {}
        }
        Ok(appended?)
    }

    pub(super) fn append(
        &mut self,
        path: &StreamPath,
        append: &Append,
        has_quota: bool,
    ) -> Result<Appended, Refusal> {
        let change = self.streams.get_mut(path).and_then(Option::as_mut).ok_or(Refusal::NotFound)?;
        change.head.check_alive(self.moment.now)?;
        let mode = append.mode.unwrap_or(change.head.spec.mode);
        let mut known = append.producer.as_ref().and_then(|producer| {
            let in_table = || self.producers.get(&(change.head.id(), producer.id.clone())).copied();
            change.head.producers.get(&producer.id).or_else(in_table)
        });

        let admission = admit(&change.head, append, mode, known).map_err(|refusal| {
            match (refusal, self.rules.policy(path).producer_max_age) {
                (Refusal::SeqGap { expected: 0, received }, Some(max_age)) => {
                    Refusal::UnknownProducer { received, max_age, tail: change.head.tail_offset() }
                }
                (refusal, _) => refusal,
            }
        })?;
        if let Admission::New(payload) = admission {
            let start = append.trim.as_ref().map(|trim| trim.start_in(&change.head)).transpose()?;
            let bytes = payload.filter(|_| mode == Mode::Durable).map_or(0, |payload| payload.len() as i64)
                - start.map_or(0, |start| change.head.bytes_freed_before(start.position));
            quota::take(self.quota_left.get_mut(path).filter(|_| has_quota), Usage { streams: 0, bytes })?;
            if let Some(start) = start {
                self.released.extend(change.head.start_at(start));
                self.must_flush = true;
            }
            if let Some(payload) = payload {
                let window = || self.rules.policy(path).window;
                self.must_flush |= change.add(payload, mode, window, self.moment, &mut self.random);
            }
            if let Some(producer) = &append.producer {
                change.head.producers.set(&producer.id, producer.state, self.moment.now);
                known = Some(producer.state);
            }
            if append.stream_seq.is_some() {
                change.head.stream_seq.clone_from(&append.stream_seq);
            }
            if append.close && !change.head.closed {
                (change.head.closed, change.head.close_reason) = (true, append.close_reason.clone());
                change.head.closed_by = append.producer.as_ref().map(|producer| producer.id.clone());
            }
            self.must_flush |= append.producer.is_some() || append.stream_seq.is_some() || append.close;
        }
        if change.head.needs_renewal(self.moment.now) {
            change.head.extend_deadline(self.moment.now);
        }
        let duplicate = matches!(admission, Admission::Duplicate);
        Ok(Appended { duplicate, producer: known, ..Appended::new(&change.head, append) })
    }
}

/// The checks, in the protocol's order of precedence. `known` is the stored state of the producer.
fn admit<'a>(
    head: &Head,
    append: &'a Append,
    mode: Mode,
    known: Option<ProducerState>,
) -> Result<Admission<'a>, Refusal> {
    let producer = append.producer.as_ref();
    if let (Some(producer), Some(known)) = (producer, known)
        && producer.state.epoch < known.epoch
    {
        return Err(Refusal::Fenced { current: known.epoch });
    }
    // A closed stream can still be trimmed. A producer's request would change more than that.
    let only_trims = append.trim.is_some() && append.body.is_none() && producer.is_none();
    if head.closed && !only_trims {
        let repeats_close = match producer {
            Some(producer) => head.closed_by.as_ref() == Some(&producer.id) && known == Some(producer.state),
            None => append.body.is_none(),
        };
        let closed = || Refusal::Closed {
            tail: head.tail_offset(),
            reason: head.close_reason.clone(),
            producer: known,
        };
        return repeats_close.then_some(Admission::Duplicate).ok_or_else(closed);
    }
    let payload = append.body.as_ref().map(|(sent, payload)| check_body(head, sent, payload)).transpose()?;
    let needs_durable =
        append.precondition.map(|_| "If-Match").or(append.trim.as_ref().map(|_| "Stream-Trim-Before"));
    if let Some(header) = needs_durable.filter(|_| payload.is_some() && mode == Mode::Ephemeral) {
        return Err(Refusal::NeedsDurable(header));
    }
    if let Some(producer) = producer
        && is_duplicate(producer.state, known)?
    {
        return Ok(Admission::Duplicate);
    }
    if append.precondition.is_some_and(|precondition| !precondition.holds(head)) {
        return Err(Refusal::OffsetMismatch { tail: head.tail_offset() });
    }
    if append.stream_seq.is_some() && append.stream_seq <= head.stream_seq {
        return Err(Refusal::SeqConflict);
    }
    Ok(Admission::New(payload))
}

fn check_body<'a>(
    head: &Head,
    sent: &ContentType,
    payload: &'a Result<Payload, Refusal>,
) -> Result<&'a Payload, Refusal> {
    if *sent != head.spec.content_type {
        return Err(Refusal::ContentTypeMismatch {
            stream: head.spec.content_type.clone(),
            sent: sent.clone(),
        });
    }
    let payload = payload.as_ref().map_err(Refusal::clone)?;
    if payload.is_empty() { Err(Refusal::EmptyArray) } else { Ok(payload) }
}

/// For a batch whose epoch is not stale.
fn is_duplicate(sent: ProducerState, known: Option<ProducerState>) -> Result<bool, Refusal> {
    let received = sent.seq;
    let expected = match known {
        Some(known) if known.epoch == sent.epoch => known.seq + 1,
        Some(_) if received != 0 => return Err(Refusal::EpochStart { received }),
        _ => 0,
    };
    if received > expected { Err(Refusal::SeqGap { expected, received }) } else { Ok(received < expected) }
}

impl Precondition {
    fn holds(self, head: &Head) -> bool {
        match self {
            Self::Empty => head.tail.position == 0,
            Self::EndsAt(offset) => head.resolve(offset).is_ok_and(|at| at.position == head.tail.position),
        }
    }
}

impl TrimBefore {
    /// Where the stream is to start. Never earlier than it does.
    fn start_in(&self, head: &Head) -> Result<Mark, Refusal> {
        match self {
            Self::Now => Ok(head.tail),
            Self::Done => Ok(head.start),
            Self::At(found) => {
                let (offset, messages) = found.clone()?;
                match head.resolve(offset) {
                    Ok(at) if at > head.start.point() => {
                        Ok(Mark { position: at.position, tick: at.tick, messages })
                    }
                    Ok(_) | Err(Refusal::Trimmed { .. }) => Ok(head.start),
                    Err(refusal) => Err(refusal),
                }
            }
        }
    }
}

impl Change {
    /// Adds data at the tail. Returns whether the commit must reach the disk.
    pub(super) fn add(
        &mut self,
        payload: &Payload,
        mode: Mode,
        window: impl FnOnce() -> Window,
        moment: Moment,
        random: &mut fastrand::Rng,
    ) -> bool {
        self.head.note_append(moment.now);
        if mode == Mode::Ephemeral {
            self.add_ephemeral(payload, window(), moment.now);
            return self.head.tail.tick > moment.now + SAFE_TICK_LEAD;
        }
        let head = &mut self.head;
        if head.boot != moment.boot {
            head.history = head.history.resume(head.tail.position, random.u64(..));
            self.old_tokens = head.history.shorten();
            head.boot = moment.boot;
        }
        head.extend_deadline(moment.now);
        self.add_durable(payload);
        true
    }

    fn add_durable(&mut self, payload: &Payload) {
        let tail = &mut self.head.tail;
        // A row has one tick, so an ephemeral message in between ends it.
        let open = self.chunks.last_mut().filter(|chunk| chunk.start.tick == tail.tick);
        if open.is_some_and(|chunk| chunk.block.try_add(payload)) {
            tail.position += payload.len() as i64;
            tail.messages += payload.piece_count() as i64;
            return;
        }
        for (block, pieces) in Block::cut(payload) {
            let start = *tail;
            tail.position += block.data.len() as i64;
            tail.messages += pieces;
            self.chunks.push(Chunk::new(start, block));
        }
    }

    fn add_ephemeral(&mut self, payload: &Payload, window: Window, now: Micros) {
        let tail = &mut self.head.tail;
        let pieces = payload.piece_count() as i64;
        // Each piece has a tick of its own, so that a page can end after any of them. None is behind the
        // clock, where it could repeat one that a crash has lost.
        let last_tick = tail.tick.max(now - 1) + pieces;
        // The same for every row of an append, which is therefore dropped whole.
        let kept_until_bytes = self.head.ephemeral_bytes.saturating_add(window.max_bytes);
        self.head.ephemeral_bytes += payload.len() as i64;

        if let Some(open) = self.ephemeral.last_mut()
            && open.start.position == tail.position
            && open.block.try_add(payload)
        {
            open.last_tick = last_tick;
            tail.tick = last_tick;
            return;
        }
        let mut tick = last_tick - pieces;
        for (block, pieces) in Block::cut(payload) {
            tick += pieces;
            self.ephemeral.push(EphemeralRow {
                start: *tail,
                last_tick: tick,
                safe_until: now + micros(Window::MIN_AGE),
                expires_at: now + micros(window.max_age.max(Window::MIN_AGE)),
                kept_until_bytes,
                block,
            });
            tail.tick = tick;
        }
    }
}
