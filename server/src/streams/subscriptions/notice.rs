//! Finds the subscriptions that have new work: soon after this node's appends, and for all others by a
//! sweep over every stream, which needs nothing but stored state.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::sleep;

use super::{
    load::{LAST_PATH, next_page},
    shared::{BATCH, PATHS_PER_ROUND, Pace, Subscriptions, cost, step},
};
use crate::{
    model::{
        StreamPath,
        subscription::{Search, SubscriptionId},
    },
    store::Reach,
    streams::Failure,
};

/// Bounds a round's memory where many subscriptions watch the same streams.
const MAX_PAIRS: usize = 8192;
const SWEEP_REST: Duration = Duration::from_millis(1500);
const LINKS_FREED_PER_STEP: usize = 2000;

pub async fn follow_appends(subscriptions: Arc<Subscriptions>) {
    loop {
        let paths = subscriptions.changed.take();
        if paths.is_empty() {
            subscriptions.changed.filled.notified().await;
        } else if notice(&subscriptions, &paths, &subscriptions.pace).await.is_none() {
            subscriptions.changed.add(paths.iter());
        }
    }
}

pub async fn sweep(subscriptions: Arc<Subscriptions>) {
    // Its own, so that a long sweep does not delay the wakes of fresh appends.
    let pace = Pace::new(subscriptions.node.config.limits.wakes_per_second);
    // What the store had counted before the last sweep began. Until that moves, another would find nothing.
    let mut writes = None;
    loop {
        let after_a_write = async {
            sleep(SWEEP_REST).await;
            let node = &subscriptions.node;
            node.until_due(node.home(), |_| (Some(node.writes()) != writes).then_some(0)).await;
        };
        tokio::select! {
            () = subscriptions.sweep.notified() => {}
            () = after_a_write => {}
        }
        writes = Some(subscriptions.node.writes());
        let mut from = Some(String::new());
        while let Some(start) = from.as_deref().filter(|_| subscriptions.in_use.load(Relaxed)) {
            let page = async {
                let paths = subscriptions
                    .node
                    .shards
                    .paths(Reach::ThoseUp, start..&LAST_PATH, PATHS_PER_ROUND)
                    .await?;
                let next = next_page(&paths, PATHS_PER_ROUND);
                let range = start..next.as_deref().unwrap_or(&LAST_PATH);
                let freed = subscriptions.node.store.free_links(range, LINKS_FREED_PER_STEP).await?;
                Ok((paths, if freed < LINKS_FREED_PER_STEP { next } else { Some(start.to_owned()) }))
            };
            if let Some((paths, next)) = step(&subscriptions, "sweeping for pending work", page).await
                && notice(&subscriptions, &paths, &pace).await.is_some()
            {
                from = next;
            }
        }
    }
}

/// Brings the links to these streams up to date, and wakes the subscriptions that are idle.
async fn notice(subscriptions: &Arc<Subscriptions>, paths: &[StreamPath], pace: &Pace) -> Option<()> {
    let mut parts = vec![paths];
    while let Some(paths) = parts.pop() {
        let Some((behind, cost)) =
            step(subscriptions, "looking for pending work", find_behind(subscriptions, paths)).await?
        else {
            let (first, second) = paths.split_at(paths.len() / 2);
            parts.extend([second, first]);
            continue;
        };
        for batch in behind.chunks(BATCH) {
            let advanced = step(subscriptions, "waking subscriptions", subscriptions.advance(batch)).await?;
            let missed = batch.iter().filter(|(id, _)| advanced.missed.contains(id));
            subscriptions.changed.add(missed.flat_map(|(_, paths)| paths));
            pace.pay(advanced.cost).await;
        }
        pace.pay(cost).await;
    }
    Some(())
}

type Behind = Vec<(SubscriptionId, Vec<StreamPath>)>;

/// The subscriptions whose links to these streams are missing or out of date, and the cost of finding
/// them. `None` if the streams are too many for one look.
async fn find_behind(
    subscriptions: &Subscriptions,
    paths: &[StreamPath],
) -> Result<Option<(Behind, f64)>, Failure> {
    let limit = if paths.len() > 1 { MAX_PAIRS } else { i32::MAX as usize };
    let links = subscriptions.node.store.links_to(paths, limit).await?;
    let mut pairs: HashMap<_, _> = links.iter().map(|(id, path, link)| ((*id, path), Some(link))).collect();
    let (mut search, mut lookups) = (Search::new(paths), 0);
    while let starts @ [_, ..] = &search.starts()[..] {
        if starts.len() >= limit {
            return Ok(None);
        }
        let patterns = subscriptions.node.store.patterns(starts).await?;
        lookups += starts.len() + patterns.whole.len();
        for (id, pattern) in &patterns.whole {
            search.matched_by(pattern).for_each(|path| _ = pairs.entry((*id, path)).or_default());
            if pairs.len() >= limit {
                return Ok(None);
            }
        }
        search.descend(&patterns.continued);
    }
    if pairs.len() >= limit {
        return Ok(None);
    }

    pairs.retain(|_, link| link.is_none_or(|link| link.pending_since.is_none()));
    let unsure: HashSet<_> = pairs.keys().map(|(_, path)| (*path).clone()).collect();
    // The sweep comes back for those on a shard that is down.
    let heads = subscriptions.node.shards.live_heads(unsure).await?.heads;
    let mut behind = HashMap::<_, Vec<_>>::default();
    for ((id, path), link) in pairs {
        if heads.get(path).is_some_and(|head| link.is_none_or(|link| !link.is_current(head))) {
            behind.entry(id).or_default().push(path.clone());
        }
    }
    let cost = (links.len() + heads.len()) as f64 * cost::ROW + (paths.len() + lookups) as f64 * cost::PATH;
    Ok(Some((behind.into_iter().collect(), cost)))
}
