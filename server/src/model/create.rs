//! Creating streams and forks, and recognising a request that repeats an earlier one.

use std::sync::Arc;

use super::{
    Ancestor, Batch, Change, CloseReason, ContentType, Head, History, Lifetime, Mark, Mode, Offset, Origin,
    Outcome, Payload, Position, Producers, Refusal, Spec, Start, StreamId, StreamPath, Verdict, quota,
};

#[derive(Debug)]
pub struct Create {
    pub content_type: Option<ContentType>,
    pub mode: Option<Mode>,
    pub lifetime: Option<Lifetime>,
    pub idle_close: Option<i64>,
    pub closed: bool,
    pub close_reason: Option<CloseReason>,
    pub body: Result<Payload, Refusal>,
    pub fork: Option<Fork>,
}

impl Create {
    /// An empty, open stream that takes all else from its rule.
    pub fn plain(content_type: Option<ContentType>) -> Self {
        let (mode, lifetime, idle_close, closed, close_reason, fork) = Default::default();
        Self {
            content_type,
            mode,
            lifetime,
            idle_close,
            closed,
            close_reason,
            body: Ok(Payload::default()),
            fork,
        }
    }
}

#[derive(Debug)]
pub struct Fork {
    pub source: StreamPath,
    pub from: Start,
    pub sub_offset: i64,
    pub max_depth: usize,
    /// Found beforehand, since that takes reads. A failure matters only if the fork does not yet exist.
    pub point: Result<ForkPoint, Refusal>,
}

#[derive(Debug, Clone, Copy)]
pub struct ForkPoint {
    pub source_id: StreamId,
    /// The position before the sub-offset was added.
    pub anchor: Position,
    pub at: Offset,
    pub messages: i64,
}

impl Batch<'_> {
    pub(super) fn create(
        &mut self,
        path: &StreamPath,
        create: &Create,
        has_quota: bool,
    ) -> Result<Outcome, Verdict> {
        let now = self.moment.now;
        match self.head(path).map(|head| (head, head.check_alive(now))) {
            Some((head, Ok(()))) => {
                return match difference(head, create) {
                    Some(difference) => Err(Refusal::Exists(difference).into()),
                    None => Ok(Outcome::Created { head: Box::new(head.clone()), new: false }),
                };
            }
            Some((_, Err(Refusal::Deleted))) => return Err(Refusal::PathHeldByForks.into()),
            Some(_) => self.reap(path)?,
            None => {}
        }

        let source = create.fork.as_ref().map(|fork| self.source(fork, create)).transpose()?;
        let body = create.body.as_ref().map_err(Refusal::clone)?;
        let mut change = Change::new(None, self.new_head(path, create, source.as_ref()));
        if !body.is_empty() {
            let (mode, window) = (change.head.spec.mode, || self.rules.policy(path).window);
            change.add(body, mode, window, self.moment, &mut self.random);
        }
        quota::take(self.quota_left.get_mut(path).filter(|_| has_quota), change.growth())?;
        if let Some(source) = create.fork.as_ref().and_then(|fork| self.head_mut(&fork.source)) {
            source.forks += 1;
        }
        let head = Box::new(change.head.clone());
        self.streams.insert(path.clone(), Some(change));
        self.must_flush = true;
        Ok(Outcome::Created { head, new: true })
    }

    /// Whether a write that creates its stream must do so. One that is kept for its forks is not missing.
    pub(super) fn is_missing(&self, path: &StreamPath) -> bool {
        self.head(path).is_none_or(|head| head.check_alive(self.moment.now) == Err(Refusal::NotFound))
    }

    /// Takes back the [`Self::create`] that was decided last.
    pub(super) fn undo_create(&mut self, path: &StreamPath, create: &Create) {
        self.streams.insert(path.clone(), None);
        self.quota_left.get_mut(path).into_iter().for_each(|left| left.streams += 1);
        if let Some(source) = create.fork.as_ref().and_then(|fork| self.head_mut(&fork.source)) {
            source.forks -= 1;
        }
    }

    /// The source of a fork, if it can still be forked where the request was found to mean.
    fn source<'f>(&self, fork: &'f Fork, create: &Create) -> Result<(Head, &'f Fork, ForkPoint), Verdict> {
        if !self.holds(&fork.source) {
            return Err(Verdict::AlsoNeeds(fork.source.clone()));
        }
        let source = self.head(&fork.source).ok_or(Refusal::SourceNotFound)?;
        source.check_alive(self.now_for(source.id())).map_err(Refusal::about_source)?;
        if let Some(sent) = create.content_type.clone().filter(|sent| *sent != source.spec.content_type) {
            return Err(
                Refusal::ContentTypeMismatch { stream: source.spec.content_type.clone(), sent }.into()
            );
        }
        let point = fork.point.clone()?;
        if point.source_id != source.id() {
            return Err(Refusal::SourceNotFound.into());
        }
        source.resolve(point.at)?;
        if source.lineage().len() >= fork.max_depth {
            return Err(Refusal::ForkTooDeep { max_depth: fork.max_depth }.into());
        }
        Ok((source.clone(), fork, point))
    }

    fn new_head(
        &mut self,
        path: &StreamPath,
        create: &Create,
        source: Option<&(Head, &Fork, ForkPoint)>,
    ) -> Head {
        let (now, policy, token) = (self.moment.now, self.rules.policy(path), self.random.u64(..));
        let inherited = source.map(|(source, ..)| &source.spec);
        let lifetime = create
            .lifetime
            .or(inherited.and_then(|spec| spec.lifetime))
            .or(policy.ttl_seconds.map(Lifetime::Idle));
        let content_type = create.content_type.as_ref().or(inherited.map(|spec| &spec.content_type));
        let id = self.sharding.id_in(self.sharding.of_path(path), self.next_id);
        self.next_id = id + 1;
        let spec = Spec {
            id,
            path: path.clone(),
            content_type: content_type.cloned().unwrap_or_default(),
            mode: create.mode.unwrap_or(policy.mode),
            created_at: now,
            lifetime,
            lifetime_implied: create.lifetime.is_none(),
            idle_close: create.idle_close.or(policy.idle_close),
            origin: source.map(|(source, fork, point)| origin(source, fork, point)),
        };
        let mut head = Head {
            spec: Arc::new(spec),
            version: 0,
            tail: Mark::default(),
            start: Mark::default(),
            oldest_at: now,
            ephemeral_bytes: 0,
            forks: 0,
            boot: self.moment.boot,
            deadline: None,
            appended_at: None,
            closed: create.closed,
            close_reason: create.close_reason.clone(),
            closed_by: None,
            stream_seq: None,
            producers: Producers::default(),
            has_producer_rows: false,
            history: History::new(token),
            is_queued: false,
        };
        head.deadline = lifetime.and_then(Lifetime::expires_at).map(|time| time.max(Head::TOMBSTONE + 1));
        head.extend_deadline(now);
        head.note_append(now);
        if let Some((source, _, point)) = source {
            head.tail = Mark { position: point.at.point.position, tick: 0, messages: point.messages };
            head.start = Mark { tick: 0, ..source.start };
            head.oldest_at = source.oldest_at;
            head.history = source.history.fork(head.tail.position, token);
        }
        head
    }
}

impl Refusal {
    /// Rewords a refusal about a stream that was named as the source of a fork.
    pub fn about_source(self) -> Self {
        match self {
            Self::NotFound => Self::SourceNotFound,
            Self::Deleted => Self::SourceDeleted,
            other => other,
        }
    }
}

fn origin(source: &Head, fork: &Fork, point: &ForkPoint) -> Origin {
    let end = point.at.point.position;
    let older = source.lineage().iter().map(|ancestor| Ancestor { end: ancestor.end.min(end), ..*ancestor });
    Origin {
        source: fork.source.clone(),
        anchor: point.anchor,
        sub_offset: fork.sub_offset,
        lineage: older.chain([Ancestor { id: source.id(), end }]).collect(),
    }
}

/// How an existing stream differs from the one requested, in words that follow "exists with".
fn difference(head: &Head, create: &Create) -> Option<String> {
    let spec = &head.spec;
    let same_origin = match (&spec.origin, &create.fork) {
        (None, None) => true,
        (Some(origin), Some(fork)) => {
            let same_anchor = match fork.from {
                Start::At(offset) => {
                    // The source may know a token that the head no longer has room for.
                    let is_known = head.history.covers(offset.token, origin.anchor) || fork.point.is_ok();
                    offset.point.position == origin.anchor && is_known
                }
                Start::Beginning => origin.anchor == fork.point.as_ref().map_or(0, |point| point.anchor),
                _ => true,
            };
            let same_sub_offset = fork.from == Start::Now || origin.sub_offset == fork.sub_offset;
            origin.source == fork.source && same_anchor && same_sub_offset
        }
        _ => false,
    };
    let same_type = match &create.content_type {
        Some(sent) => *sent == spec.content_type,
        None => create.fork.is_some() || spec.content_type == ContentType::default(),
    };
    let same_lifetime =
        create.lifetime == spec.lifetime || (create.lifetime.is_none() && spec.lifetime_implied);

    if !same_type {
        Some(format!("the content type {}", spec.content_type))
    } else if !same_origin {
        Some("another fork source or offset".into())
    } else if !same_lifetime {
        Some("another TTL or expiry".into())
    } else if create.mode.is_some_and(|mode| mode != spec.mode) {
        Some(format!("the mode {}", spec.mode.as_str()))
    } else if create.idle_close.is_some_and(|seconds| Some(seconds) != spec.idle_close) {
        Some("another Stream-Idle-Close".into())
    } else if create.closed != head.closed {
        Some(format!("another state: it is {}", if head.closed { "closed" } else { "open" }))
    } else {
        None
    }
}
