//! Commits on this node reach a feed at once. Those of other nodes are announced by a hint, and fetched in one query
//! for all of a shard's feeds that are behind. Hints may be lost, so all feeds are also checked about once a second.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::feed::{Feed, Source, Subscription};
use crate::{
    model::{Change, Changes, Head, Micros, StreamId},
    store::{NewRows, StoreError, Watcher},
    streams::{budget::Budget, failure::in_time, node::Node, read::Data, write::Writes},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// While no hints arrive, the check is all that readers have.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
/// These bound one fetch. A feed that is further behind loads its pages by itself.
const FEEDS_PER_FETCH: usize = 512;
const BYTES_PER_FEED: i64 = 32 << 10;

pub struct Hub {
    node: Arc<Node>,
    source: Arc<Source>,
    shards: Vec<ShardFeeds>,
}

#[derive(Default)]
struct ShardFeeds {
    feeds: Mutex<HashMap<StreamId, Arc<Feed>>>,
    /// The feeds that may have missed an append, and the signal that there are some.
    behind: Mutex<HashSet<StreamId>>,
    fetch: Notify,
    check: Notify,
}

impl Hub {
    pub fn start(node: &Arc<Node>, data: &Arc<Data>, writes: &Arc<Writes>) -> Arc<Self> {
        let limits = &node.config.limits;
        let source = Arc::new(Source {
            data: data.clone(),
            writes: writes.clone(),
            budget: Budget::new(limits.live_buffer_bytes),
            page_messages: limits.page_messages as i64,
        });
        let shards = node.shards.sharding.all().map(|_| ShardFeeds::default()).collect();
        let hub = Arc::new(Self { node: node.clone(), source, shards });
        node.spawn(hub.clone().relay_hints());
        for shard in node.shards.sharding.all() {
            node.spawn(hub.clone().fetch_forever(shard));
            node.spawn(hub.clone().check_forever(shard));
        }
        hub
    }

    fn of(&self, stream: StreamId) -> &ShardFeeds {
        &self.shards[self.node.shards.sharding.of(stream)]
    }

    /// Whether readers are waiting on this node, and no hints arrive for them.
    pub fn is_polled(&self) -> bool {
        self.node.store.peers().is_some_and(|peers| !peers.hints_arrive()) && self.has_readers()
    }

    /// `loaded` is when the head was read: by the database's clock, and just afterwards by this node's.
    pub fn subscribe(&self, head: &Arc<Head>, loaded: (Micros, Instant)) -> Subscription {
        let mut feeds = self.of(head.id()).feeds.lock();
        let feed = feeds.entry(head.id()).or_insert_with(|| {
            let feed = Arc::new(Feed::new(head.clone()));
            self.node.spawn(feed.clone().run(self.source.clone(), loaded));
            // The stream may have changed between the loading of the head and now.
            self.mark_behind(head.id());
            feed
        });
        let subscription = feed.subscribe(head, loaded.1);
        drop(feeds);
        if let Some(peers) = self.node.store.peers() {
            peers.ask_for_hints();
        }
        subscription
    }

    /// Tells this node's feeds, and the other nodes. `sent_at` is from before the commit.
    pub fn committed(&self, changes: &Changes, sent_at: Instant) {
        if let Some(peers) = self.node.store.peers() {
            let changed = changes.streams.iter().map(|change| change.head.id());
            peers.announce(&mut changed.chain(changes.removed.iter().copied()));
        }
        let feed_of = |stream| self.of(stream).feeds.lock().get(&stream).cloned();
        changes.removed.iter().filter_map(|stream| feed_of(*stream)).for_each(|feed| feed.reload());
        for (change, feed) in changes.streams.iter().filter_map(|it| Some((it, feed_of(it.head.id())?))) {
            if !feed.apply(change, changes.moment.now, Some(sent_at), &self.source) {
                self.mark_behind(change.head.id());
            }
        }
    }

    fn mark_behind(&self, stream: StreamId) {
        self.of(stream).behind.lock().insert(stream);
        self.of(stream).fetch.notify_one();
    }

    async fn relay_hints(self: Arc<Self>) {
        if let Some(peers) = self.node.store.peers() {
            peers.run(self.clone()).await;
        }
    }

    async fn fetch_forever(self: Arc<Self>, shard: usize) {
        let own = &self.shards[shard];
        loop {
            own.fetch.notified().await;
            let behind = std::mem::take(&mut *own.behind.lock());
            let feeds: Vec<_> = {
                let feeds = own.feeds.lock();
                behind.iter().filter_map(|stream| feeds.get(stream).cloned()).collect()
            };
            for feeds in feeds.chunks(FEEDS_PER_FETCH) {
                if self.catch_up(shard, feeds, BYTES_PER_FEED, Feed::reload).await.is_err() {
                    own.check.notify_one();
                    break;
                }
            }
        }
    }

    async fn check_forever(self: Arc<Self>, shard: usize) {
        let own = &self.shards[shard];
        let mut boot = self.node.due(shard).boot;
        loop {
            let hints_arrive = self.node.store.peers().is_none_or(|peers| peers.hints_arrive());
            sleep(LEAST_INTERVAL).await;
            let interval = if hints_arrive { CHECK_INTERVAL } else { POLL_INTERVAL };
            timeout(interval - LEAST_INTERVAL, own.check.notified()).await.ok();

            let feeds: Vec<_> = {
                let mut feeds = own.feeds.lock();
                feeds.retain(|_, feed| feed.tidy());
                feeds.values().cloned().collect()
            };
            // A stream that has lost its last rows looks like one without new ones.
            if std::mem::replace(&mut boot, self.node.due(shard).boot) != boot {
                feeds.iter().for_each(|feed| feed.reload());
            }
            // No row fits in one byte, so this fetches no data, however many the feeds are.
            let mark_behind = |feed: &Feed| self.mark_behind(feed.head().id());
            if !feeds.is_empty() && self.catch_up(shard, &feeds, 1, mark_behind).await.is_err() {
                // A connection that died unnoticed must not cost a whole interval.
                sleep(POLL_INTERVAL / 2).await;
                own.check.notify_one();
            }
        }
    }

    /// Gives each feed its new rows, or calls `too_far_behind` if it has more than `max_bytes` of them.
    async fn catch_up(
        &self,
        shard: usize,
        feeds: &[Arc<Feed>],
        max_bytes: i64,
        too_far_behind: impl Fn(&Feed),
    ) -> Result<(), StoreError> {
        let heads: Vec<_> = feeds.iter().map(|feed| feed.head()).collect();
        let tails: Vec<_> = heads.iter().map(|head| (head.id(), head.tail.position)).collect();
        let (now, found) = in_time(
            Instant::now() + QUERY_TIMEOUT,
            self.node.shards.with_home[shard].new_rows(&tails, max_bytes),
        )
        .await?;
        let mut found: HashMap<_, _> = found.into_iter().map(|new| (new.stream, new)).collect();
        for (feed, head) in feeds.iter().zip(heads) {
            match found.remove(&head.id()).filter(|new| new.version == head.version) {
                Some(NewRows { rows: None, .. }) => too_far_behind(feed),
                Some(NewRows { rows: Some(rows), .. }) if !rows.is_empty() => {
                    match Change::of_rows(&head, rows) {
                        Some(change) if feed.apply(&change, now, None, &self.source) => {}
                        Some(_) => self.mark_behind(head.id()),
                        None => feed.reload(),
                    }
                }
                Some(_) if head.has_ended(now) == feed.has_ended() => {}
                // It was closed, trimmed or deleted, or it has expired.
                _ => feed.reload(),
            }
        }
        Ok(())
    }
}

impl Watcher for Hub {
    fn has_readers(&self) -> bool {
        self.shards.iter().any(|shard| !shard.feeds.lock().is_empty())
    }

    fn changed(&self, stream: StreamId) {
        if self.of(stream).feeds.lock().contains_key(&stream) {
            self.mark_behind(stream);
        }
    }

    fn check_all(&self) {
        self.shards.iter().for_each(|shard| shard.check.notify_one());
    }
}
