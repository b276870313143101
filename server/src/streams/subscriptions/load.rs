//! Loads views of many subscriptions and saves their revisions, in a few statements however many they are.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};

use super::shared::Subscriptions;
use crate::{
    model::{
        Glob, MAX_PATH_BYTES, StreamPath,
        subscription::{Link, MAX_LISTED, Phase, Revision, SubscriptionId, View},
    },
    store::{LiveHeads, Reach, Result, StoreError},
    streams::read::with_current_token,
};

/// Sorts after every path.
pub static LAST_PATH: LazyLock<String> =
    LazyLock::new(|| char::MAX.to_string().repeat(MAX_PATH_BYTES / 4 + 1));
const BACKFILL_PAGE: usize = 2000;

/// A view, and the streams to load into it.
pub struct Wanted {
    pub view: View,
    pub paths: Vec<StreamPath>,
    /// Also those that a wake would list, and one more to tell whether that is all.
    pub listed: bool,
}

/// Where the page after a full one begins. Paths hold no NUL, so nothing sorts in between.
pub fn next_page(page: &[StreamPath], limit: usize) -> Option<String> {
    page.last().filter(|_| page.len() >= limit).map(|last| format!("{}\u{1}", last.as_str()))
}

impl Subscriptions {
    /// The subscriptions must have been read first: a save then fails if the links read here have changed.
    /// Streams whose shard is down are left out.
    pub(super) async fn fill(&self, wanted: Vec<Wanted>) -> Result<Vec<View>> {
        let (mut named, mut listed) = (Vec::new(), Vec::new());
        let mut links = HashMap::<SubscriptionId, HashMap<StreamPath, Option<Link>>>::default();
        for Wanted { view, paths, listed: is_listed } in &wanted {
            let id = view.subscription.id;
            named.extend(paths.iter().map(|path| (id, path.clone())));
            listed.extend(is_listed.then_some(id));
            links.insert(id, paths.iter().map(|path| (path.clone(), None)).collect());
        }
        let mut live = LiveHeads::default();
        if !(named.is_empty() && listed.is_empty()) {
            for (id, path, link) in self.node.store.links(&named, &listed, MAX_LISTED + 1).await? {
                links.entry(id).or_default().insert(path, Some(link));
            }
            let paths: HashSet<_> = links.values().flat_map(HashMap::keys).cloned().collect();
            live = self.node.shards.live_heads(paths).await?;
        }
        let LiveHeads { heads, unknown } = live;
        for (path, link) in links.values_mut().flatten() {
            let acked = link.as_mut().and_then(|link| link.acked.as_mut());
            if let Some((head, (stream, offset))) = heads.get(path).zip(acked)
                && *stream == head.id()
            {
                *offset = with_current_token(&self.node.shards, head, *offset).await?;
            }
        }
        let fill = |Wanted { mut view, .. }| {
            for (path, link) in links.remove(&view.subscription.id).unwrap_or_default() {
                match unknown.contains(&path) {
                    true => view.is_partial = true,
                    false => view.load(path.clone(), link, heads.get(&path).cloned()),
                }
            }
            view
        };
        Ok(wanted.into_iter().map(fill).collect())
    }

    /// Fails if any of `paths` would be left out.
    pub(super) async fn fill_one(&self, view: View, paths: Vec<StreamPath>, listed: bool) -> Result<View> {
        let view = self.fill(vec![Wanted { view, paths: paths.clone(), listed }]).await?.remove(0);
        if paths.iter().all(|path| view.has_loaded(path)) { Ok(view) } else { Err(StoreError::worker_down()) }
    }

    /// The matching streams among the next `limit` under the pattern's prefix, and where the rest begin.
    pub(super) async fn matching(
        &self,
        reach: Reach,
        pattern: Option<&Glob>,
        from: &str,
        limit: usize,
    ) -> Result<(Vec<StreamPath>, Option<String>)> {
        let Some(pattern) = pattern else { return Ok((Vec::new(), None)) };
        let prefix = pattern.prefix();
        // `0` is the character after `/`.
        let end = if prefix.is_empty() { LAST_PATH.clone() } else { format!("{prefix}0") };
        let mut paths = self.node.shards.paths(reach, from.max(prefix)..&end, limit).await?;
        let next = next_page(&paths, limit);
        paths.retain(|path| pattern.matches(path.as_str()));
        Ok((paths, next))
    }

    /// Links the next page of existing streams, if any is left, and adds these explicit ones.
    pub(super) async fn backfill(&self, view: View, explicit: &[StreamPath]) -> Result<View> {
        let Some(from) = view.backfill_from() else { return Ok(view) };
        let pattern = view.subscription.spec.terms.pattern.as_ref();
        let (mut paths, next) = self.matching(Reach::All, pattern, from, BACKFILL_PAGE).await?;
        paths.extend_from_slice(explicit);
        // Streams of earlier pages may have become pending meanwhile, and nothing else would wake for them.
        let listed = next.is_none() && !from.is_empty();
        let mut view = self.fill_one(view, paths, listed).await?;
        view.backfilled(next);
        Ok(view)
    }

    /// Returns the subscriptions that had changed since they were loaded, and so were not saved.
    pub(super) async fn save(&self, revisions: &[Revision]) -> Result<HashSet<SubscriptionId>> {
        let mut missed: HashSet<_> = revisions.iter().map(|revision| revision.subscription.id).collect();
        if revisions.is_empty() {
            return Ok(missed);
        }
        for id in self.node.store.revise(revisions).await? {
            missed.remove(&id);
        }
        for Revision { subscription, links, .. } in revisions {
            if missed.contains(&subscription.id) {
                continue;
            }
            self.set_in_use(true);
            if subscription.state.phase == Phase::Idle && subscription.due_at.is_some() {
                self.due.notify_one();
            }
            // An append since the heads were read was passed over, if the link was still pending or absent.
            let caught_up =
                links.iter().filter(|(_, link)| link.as_ref().is_none_or(|l| l.pending_since.is_none()));
            self.changed.add(caught_up.map(|(path, _)| path));
        }
        Ok(missed)
    }
}
