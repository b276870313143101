//! A subscription with some of its streams at one moment: which belong to it, and what must be saved.

use std::collections::BTreeMap;

use super::{
    Cursor, Definition, Link, Name, Phase, Rejection, Spec, State, Subscription, definition::invalid, link,
};
use crate::model::{Head, Micros, Offset, SECOND, StreamPath};

pub const MAX_EXPLICIT: usize = 10_000;
/// The most streams in one wake. Those that have waited longest come first.
pub const MAX_LISTED: usize = 256;

/// All that one decision changed. It is saved whole, and only if the version is still `was`.
#[derive(Debug, Clone)]
pub struct Revision {
    /// `None` for a new subscription, which is saved only if its name is free.
    pub was: Option<i64>,
    pub subscription: Subscription,
    /// `None` removes a link.
    pub links: Vec<(StreamPath, Option<Link>)>,
}

#[derive(Debug)]
pub(super) struct Member {
    stored: Option<Link>,
    /// `None` if the stream is not part of the subscription.
    pub link: Option<Link>,
    pub head: Option<Head>,
}

impl Member {
    fn pending_since(&self) -> Option<Micros> {
        self.link.as_ref()?.pending_since
    }

    /// Moves the cursor to a place in the stream, which sends the stream to the back of the queue.
    pub fn move_to(&mut self, offset: Offset, now: Micros) {
        if let Some((link, head)) = self.link.as_mut().zip(self.head.as_ref()) {
            link.acked = Some((head.id(), offset));
            // Positions count durable bytes only, so ephemeral messages are never pending.
            link.pending_since = (offset.point.position < head.tail.position).then_some(now);
        }
    }
}

#[derive(Debug)]
pub struct View {
    pub subscription: Subscription,
    pub(super) now: Micros,
    pub(super) random: fastrand::Rng,
    pub(super) members: BTreeMap<StreamPath, Member>,
    /// Some stream was left out because its shard is down, and may have work.
    pub is_partial: bool,
    /// The state and due time as loaded; `None` for a new subscription.
    stored: Option<(State, Option<Micros>)>,
}

impl View {
    /// `seed` must be fresh randomness: ids and versions come from it.
    pub fn new(subscription: Subscription, now: Micros, seed: u64) -> Self {
        let stored = Some((subscription.state.clone(), subscription.due_at));
        Self {
            subscription,
            now,
            random: fastrand::Rng::with_seed(seed),
            members: BTreeMap::new(),
            is_partial: false,
            stored,
        }
    }

    /// A new subscription, whose explicit streams must then be loaded and added.
    pub fn create(
        name: Name,
        definition: &Definition,
        base_url: String,
        secret: String,
        (now, seed): (Micros, u64),
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let subscription = Subscription {
            id: random.i64(0..i64::MAX),
            version: 0,
            name,
            spec: Spec {
                terms: definition.terms.clone(),
                digest: definition.digest(),
                secret,
                created_at: now,
                first_stream: definition
                    .streams
                    .first()
                    .filter(|_| definition.terms.names_no_path())
                    .map(|path| path.as_str().into()),
            },
            state: State {
                phase: Phase::Backfilling { from: String::new() },
                generation: 0,
                wake_id: String::new(),
                failures: 0,
                last_error: None,
                base_url,
            },
            due_at: Some(now),
        };
        Self { subscription, now, random, members: BTreeMap::new(), is_partial: false, stored: None }
    }

    /// Accepts a request that repeats the one which created the subscription.
    pub fn confirm(&mut self, definition: &Definition, base_url: &str) -> Result<(), Rejection> {
        if definition.digest() != self.subscription.spec.digest {
            return Err(Rejection::Exists);
        }
        base_url.clone_into(&mut self.subscription.state.base_url);
        Ok(())
    }

    /// Takes in a stream, and brings its link up to date. A matching stream without a link was created
    /// after the backfill, so all of it is work: no append has to record anything for it to be found.
    /// A stream that has ended, by its own shard's clock, comes without a head.
    pub fn load(&mut self, path: StreamPath, stored: Option<Link>, head: Option<Head>) {
        let explicit = stored.as_ref().is_some_and(|link| link.explicit);
        let belongs = explicit || (head.is_some() && self.subscription.matches(&path));
        let cursor = head.as_ref().map(|head| match &stored {
            None if self.backfill_from().is_some() => head.tail_offset(),
            _ => link::resume(head, stored.as_ref().and_then(|link| link.acked)),
        });
        let since = stored.as_ref().and_then(|link| link.pending_since).unwrap_or(self.now);
        let link = belongs.then_some(Link { explicit, acked: None, pending_since: None });
        let mut member = Member { stored, link, head };
        cursor.into_iter().for_each(|cursor| member.move_to(cursor, since));
        self.members.insert(path, member);
    }

    pub fn loaded(&self) -> usize {
        self.members.len()
    }

    pub fn has_loaded(&self, path: &StreamPath) -> bool {
        self.members.contains_key(path)
    }

    pub fn head(&self, path: &StreamPath) -> Option<&Head> {
        self.members.get(path)?.head.as_ref()
    }

    pub fn backfill_from(&self) -> Option<&str> {
        if let Phase::Backfilling { from } = &self.subscription.state.phase { Some(from) } else { None }
    }

    /// Records that all streams before `next` have been loaded; with `None`, that all have.
    pub fn backfilled(&mut self, next: Option<String>) {
        // Another node takes over if the request that is doing this goes quiet.
        self.subscription.due_at = next.is_some().then_some(self.now + 2 * SECOND);
        self.subscription.state.phase = next.map_or(Phase::Idle, |from| Phase::Backfilling { from });
    }

    /// Links loaded streams explicitly, at their tails unless the pattern had taken them in already.
    pub fn add(&mut self, paths: &[StreamPath], explicit_before: usize) -> Result<(), Rejection> {
        let mut explicit = explicit_before;
        for path in paths {
            if self.subscription.spec.terms.wakes_into(path) {
                return Err(invalid("a subscription cannot watch its own wake_stream"));
            }
            let Some(member) = self.members.get_mut(path) else { continue };
            let acked = member.head.as_ref().map(|head| (head.id(), head.tail_offset()));
            let link = member.link.get_or_insert(Link { explicit: false, acked, pending_since: None });
            explicit += usize::from(!std::mem::replace(&mut link.explicit, true));
        }
        if explicit > MAX_EXPLICIT { Err(Rejection::TooManyStreams) } else { Ok(()) }
    }

    /// Removes a loaded stream's explicit link. The cursor stays if the pattern matches.
    pub fn remove(&mut self, path: &StreamPath) {
        if let Some(member) = self.members.get_mut(path) {
            let stays = member.head.is_some() && self.subscription.matches(path);
            member.link = member.link.take().filter(|_| stays).map(|link| Link { explicit: false, ..link });
        }
    }

    pub fn has_pending(&self) -> bool {
        self.members.values().any(|member| member.pending_since().is_some())
    }

    /// The loaded streams that belong to the subscription, by path.
    pub fn cursors(&self) -> Vec<Cursor> {
        self.members.iter().filter_map(cursor).collect()
    }

    pub(super) fn listed(&self) -> Vec<Cursor> {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(_, member)| member.pending_since().unwrap_or(Micros::MAX));
        members.into_iter().filter_map(cursor).take(MAX_LISTED).collect()
    }

    /// What must be saved, if anything.
    pub fn finish(mut self) -> Option<Revision> {
        let was_pending =
            |member: &&Member| member.stored.as_ref().is_some_and(|l| l.pending_since.is_some());
        // Past a full list there may be pending links that were not loaded.
        let may_have_work =
            self.has_pending() || self.members.values().filter(was_pending).count() > MAX_LISTED;
        if self.subscription.state.phase == Phase::Idle && (may_have_work || self.is_partial) {
            self.subscription.due_at.get_or_insert(self.now + if may_have_work { 0 } else { SECOND });
        }
        let changed = self.members.into_iter().filter(|(_, member)| member.link != member.stored);
        let links: Vec<_> = changed.map(|(path, member)| (path, member.link)).collect();
        let mut subscription = self.subscription;
        let is_same =
            |(state, due_at): &(State, _)| *state == subscription.state && *due_at == subscription.due_at;
        if links.is_empty() && self.stored.as_ref().is_some_and(is_same) {
            return None;
        }
        let was = std::mem::replace(&mut subscription.version, self.random.i64(..));
        Some(Revision { was: self.stored.map(|_| was), subscription, links })
    }
}

fn cursor((path, member): (&StreamPath, &Member)) -> Option<Cursor> {
    let link = member.link.as_ref()?;
    let text = |offset: Option<Offset>| offset.map_or_else(|| "-1".into(), |offset| offset.to_string());
    Some(Cursor {
        path: path.as_str().into(),
        link_type: if link.explicit { "explicit" } else { "glob" },
        acked_offset: text(link.acked.map(|(_, offset)| offset)),
        tail_offset: text(member.head.as_ref().map(Head::tail_offset)),
        has_pending: link.pending_since.is_some(),
    })
}
