//! Loading and saving subscriptions. No call leaves a lock held, so a frozen node holds up no other.

use std::ops::Range;

use async_trait::async_trait;

use super::{Result, StoreError, columns::Fields};
use crate::model::{
    Glob, Micros, Offset, StreamPath,
    subscription::{KeyChange, Link, Name, Revision, StoredKey, Subscription, SubscriptionId},
};

pub type StoredLink = (SubscriptionId, StreamPath, Link);

/// What the index of patterns has for some texts.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Patterns {
    /// Those that are a subscription's whole pattern.
    pub whole: Vec<(SubscriptionId, String)>,
    /// Those after which a pattern goes on, with a slash.
    pub continued: Vec<String>,
}

#[async_trait]
pub trait Subscriptions {
    async fn now(&self) -> Result<Micros>;

    /// With the time at which it was read.
    async fn subscription(&self, name: &Name) -> Result<Option<(Subscription, Micros)>>;

    async fn subscriptions(&self, ids: &[SubscriptionId]) -> Result<Vec<(Subscription, Micros)>>;

    /// Longest overdue first.
    async fn due_subscriptions(&self, limit: usize) -> Result<Vec<SubscriptionId>>;

    /// The first `limit` whose names come after this text, in order.
    async fn subscriptions_after(&self, name: &str, limit: usize) -> Result<Vec<Subscription>>;

    /// Counts no further than `limit`.
    async fn count_subscriptions(&self, limit: usize) -> Result<usize>;

    async fn patterns(&self, starts: &[&str]) -> Result<Patterns>;

    /// The links at `named`, and `each` more for each of `listed`: those pending longest, then any.
    /// While some shards have stalled, also that many from the others. A link may come twice.
    async fn links(
        &self,
        named: &[(SubscriptionId, StreamPath)],
        listed: &[SubscriptionId],
        each: usize,
    ) -> Result<Vec<StoredLink>>;

    /// The links of all subscriptions to these streams.
    async fn links_to(&self, paths: &[StreamPath], limit: usize) -> Result<Vec<StoredLink>>;

    /// In order, from `from` on.
    async fn linked_paths(&self, id: SubscriptionId, from: &str, limit: usize) -> Result<Vec<StreamPath>>;

    async fn explicit_paths(&self, id: SubscriptionId) -> Result<Vec<StreamPath>>;

    /// Saves each revision whole or not at all, and returns the subscriptions that were saved.
    async fn revise(&self, revisions: &[Revision]) -> Result<Vec<SubscriptionId>>;

    /// Returns once all that has been read is as safe as a save would be. See [`super::Loaded::has_standby`].
    async fn wait_until_safe(&self) -> Result<()> {
        Ok(())
    }

    /// Leaves its links to [`Subscriptions::free_links`].
    async fn delete_subscription(&self, id: SubscriptionId) -> Result<()>;

    /// Removes links at these paths whose subscription is gone, and glob links whose stream is. An explicit link
    /// loses only its cursor with its stream.
    async fn free_links(&self, range: Range<&str>, limit: usize) -> Result<usize>;

    /// Oldest first.
    async fn signing_keys(&self) -> Result<Vec<StoredKey>>;

    /// Does nothing if the key's number is taken.
    async fn add_signing_key(&self, change: &KeyChange) -> Result<()>;

    /// Stores a key's seed in another form, unless it has changed since it was read.
    async fn reseal_signing_key(&self, key: &StoredKey, seed: &[u8]) -> Result<()>;
}

/// The index of the first column that a query selects after a subscription's.
pub(super) const AFTER_SUBSCRIPTION: usize = 6;
/// In place of null, so that both databases sort it last.
const NOT_PENDING: Micros = Micros::MAX;

fn damaged(what: &str) -> StoreError {
    StoreError::Rejected(format!("a stored {what} is damaged"))
}

pub(super) fn subscription(row: &impl Fields) -> Result<Subscription> {
    Ok(Subscription {
        id: row.int(0)?,
        version: row.int(1)?,
        due_at: row.maybe_int(2)?,
        state: serde_json::from_str(row.text(3)?).map_err(|_| damaged("subscription"))?,
        name: Name::stored(row.text(4)?),
        spec: serde_json::from_str(row.text(5)?).map_err(|_| damaged("subscription"))?,
    })
}

pub(super) fn link(row: &impl Fields) -> Result<StoredLink> {
    let link = Link {
        pending_since: Some(row.int(2)?).filter(|since| *since != NOT_PENDING),
        acked: row.maybe_int(3)?.zip(row.maybe_text(5)?.and_then(Offset::parse)),
        explicit: row.flag(4)?,
    };
    Ok((row.int(0)?, StreamPath::stored(row.text(1)?), link))
}

pub(super) fn path(row: &impl Fields) -> Result<StreamPath> {
    row.text(0).map(StreamPath::stored)
}

/// From a text, and an id if it is a whole pattern.
pub(super) fn patterns(rows: &[impl Fields]) -> Result<Patterns> {
    let mut patterns = Patterns::default();
    for row in rows {
        match row.maybe_int(1)? {
            Some(id) => patterns.whole.push((id, row.text(0)?.into())),
            None => patterns.continued.push(row.text(0)?.into()),
        }
    }
    Ok(patterns)
}

/// From `number, signs_from, seed`.
pub(super) fn signing_key(row: &impl Fields) -> Result<StoredKey> {
    Ok(StoredKey { number: row.int(0)?, signs_from: row.int(1)?, seed: row.blob(2)?.to_vec() })
}

/// Revisions as two JSON arrays of objects, whose keys are the columns of the two tables. A subscription
/// has `was` unless it is new, and a link has nothing but its key if it is to be removed.
pub(super) fn encode(revisions: &[Revision]) -> (String, String) {
    use serde_json::{Value, json};
    let row = |Revision { was, subscription, .. }: &Revision| {
        let Subscription { id, version, name, spec, state, due_at } = subscription;
        let state = json!(state).to_string();
        let mut row = json!({ "id": id, "version": version, "was": was, "due_at": due_at, "state": state });
        if was.is_none() {
            row["name"] = json!(name);
            // So that a search takes no more than two steps for each segment of a path.
            row["pattern"] = json!(spec.terms.pattern.as_ref().map(Glob::shortest));
            row["spec"] = json!(spec).to_string().into();
        }
        row
    };
    let link_row = |id, (path, link): &(StreamPath, Option<Link>)| {
        let acked = link.as_ref().and_then(|link| link.acked);
        json!({
            "subscription_id": id,
            "path": path.as_str(),
            "pending_since": link.as_ref().map(|link| link.pending_since.unwrap_or(NOT_PENDING)),
            "stream_id": acked.map(|(stream, _)| stream),
            "explicit": link.as_ref().map(|link| link.explicit),
            "acked": acked.map(|(_, offset)| offset.to_string()),
        })
    };
    let links = revisions.iter().flat_map(|r| r.links.iter().map(|link| link_row(r.subscription.id, link)));
    (revisions.iter().map(row).collect::<Value>().to_string(), links.collect::<Value>().to_string())
}
