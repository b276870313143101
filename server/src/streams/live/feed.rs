//! One stream's latest head and pages, shared by all its readers on this node.
//!
//! A reader that falls behind the pages goes back to the store. Nobody waits for it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    model::{Change, Head, Lifetime, Micros, Op, Point, Refusal, SECOND, StreamId, micros},
    streams::{Budget, Failure, Page, PageLimits, Slices, Streams},
};

const PAGE_BYTES: i64 = 256 << 10;
/// Of durable pages. Ephemeral ones are bounded only by the hub's budget, since a reader that has to load
/// a large one for itself may not find the memory before it is dropped.
const MAX_BYTES: i64 = 4 << 20;
const MAX_PAGES: usize = 512;
/// Short enough that no ephemeral message is served from a page much after its window has ended.
const PAGE_LIFE: Duration = Duration::from_secs(1);
/// How long a feed outlives its last reader, so that long-pollers find it again.
const LINGER: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(200);

struct State {
    head: Arc<Head>,
    /// The head was the latest at some time after this, where that is known.
    current_at: Option<Instant>,
    /// Oldest first, each with when it was made.
    pages: VecDeque<(Instant, Arc<Page>)>,
    bytes: i64,
    ended: Option<Refusal>,
}

fn weight(page: &Page) -> i64 {
    if page.has_ephemeral { 0 } else { page.len }
}

impl State {
    fn push(&mut self, page: Page) {
        self.bytes += weight(&page);
        self.pages.push_back((Instant::now(), Arc::new(page)));
        self.drop_old_pages();
    }

    fn drop_old_pages(&mut self) {
        while let Some((made, page)) = self.pages.front()
            && (self.bytes > MAX_BYTES || self.pages.len() > MAX_PAGES || made.elapsed() > PAGE_LIFE)
        {
            self.bytes -= weight(page);
            self.pages.pop_front();
        }
    }
}

pub(super) struct Feed {
    stream: StreamId,
    state: watch::Sender<State>,
    poke: Notify,
    last_read: Mutex<Instant>,
    retired: CancellationToken,
}

impl Feed {
    pub fn new(head: Arc<Head>) -> Self {
        let stream = head.id();
        let state = State { head, current_at: None, pages: VecDeque::new(), bytes: 0, ended: None };
        let feed = Self {
            stream,
            state: watch::Sender::new(state),
            poke: Notify::new(),
            last_read: Mutex::new(Instant::now()),
            retired: CancellationToken::new(),
        };
        // The stream may have changed between the loading of the head and now.
        feed.poke();
        feed
    }

    pub fn stream(&self) -> StreamId {
        self.stream
    }

    /// Has the feed look at the database.
    pub fn poke(&self) {
        self.poke.notify_one();
    }

    /// `version` is `None` for a stream that has ended. Returns whether it poked.
    pub fn poke_unless_at(&self, version: Option<i64>) -> bool {
        let state = self.state.borrow();
        let differs = version != state.ended.is_none().then_some(state.head.version);
        if differs {
            self.poke();
        }
        differs
    }

    pub fn subscribe(self: &Arc<Self>, head: &Head, loaded_at: Instant) -> Subscription {
        *self.last_read.lock() = Instant::now();
        // One look settles both, or a commit in between would leave the reader waiting for a poke never sent.
        let is_level = !self.poke_unless_at(Some(head.version));
        Subscription {
            state: self.state.subscribe(),
            newer_than: (!is_level).then_some(loaded_at),
            _feed: self.clone(),
        }
    }

    /// Returns whether the feed is still wanted.
    pub fn tidy(&self) -> bool {
        self.state.send_if_modified(|state| {
            state.drop_old_pages();
            false
        });
        let mut last_read = self.last_read.lock();
        if self.state.receiver_count() > 0 {
            *last_read = Instant::now();
        } else if last_read.elapsed() > LINGER {
            self.retired.cancel();
        }
        !self.retired.is_cancelled()
    }

    /// Passes on a commit of this node without reading it back, if it directly follows the feed's head.
    pub fn committed(
        &self,
        change: &Change,
        now: Micros,
        sent_at: Instant,
        page_messages: i64,
        budget: &Budget,
    ) {
        let Some(before) = &change.before else { return };
        let head = Arc::new(change.head.clone());
        let page = Page::of_commit(change, &head, limits(page_messages), budget);
        let is_complete = (page.is_some() || before.tail == head.tail) && !head.has_ended(now);
        let applied = is_complete
            && self.state.send_if_modified(|state| {
                // Not by version, which a change that was moved to a later tail never saw.
                let follows = (state.head.terms, state.head.tail) == (before.terms, before.tail);
                if follows {
                    (state.head, state.current_at) = (head, state.current_at.max(Some(sent_at)));
                    page.into_iter().for_each(|page| state.push(page));
                }
                follows
            });
        if !applied {
            self.poke();
        }
    }

    /// `clock` is one reading of the database's clock, and this node's time then.
    /// What it seldom waits for is boxed, since a node can have tens of thousands of feeds.
    pub async fn run(self: Arc<Self>, streams: Arc<Streams>, clock: (Micros, Instant)) {
        let refresh = async {
            loop {
                self.poke.notified().await;
                if Box::pin(self.refresh(&streams)).await.is_err() {
                    Box::pin(sleep(RETRY)).await;
                    self.poke();
                }
            }
        };
        tokio::select! {
            () = refresh => {}
            () = self.keep_alive(&streams, clock) => {}
            () = self.retired.cancelled() => {}
        }
    }

    /// Renews a TTL that is half used, for as long as there are readers. Never returns.
    async fn keep_alive(&self, streams: &Streams, (read, read_at): (Micros, Instant)) {
        let spec = self.state.borrow().head.spec.clone();
        let Some(Lifetime::Idle(seconds)) = spec.lifetime else { return std::future::pending().await };
        loop {
            let deadline = self.state.borrow().head.deadline.unwrap_or_default();
            let due_in = deadline - seconds * SECOND / 2 - (read + micros(read_at.elapsed()));
            if due_in > 0 {
                Box::pin(sleep(Duration::from_micros(due_in.min(3600 * SECOND) as u64))).await;
                continue;
            }
            if self.state.receiver_count() > 0 && self.state.borrow().ended.is_none() {
                Box::pin(streams.submit(&spec.path, Op::Renew, None)).await.ok();
            }
            Box::pin(sleep(RETRY / 2)).await;
        }
    }

    async fn refresh(&self, streams: &Streams) -> Result<(), Failure> {
        let (known, asked_at) = (self.state.borrow().head.clone(), Instant::now());
        let found = match streams.head(&known.spec.path).await {
            // The copy that readers already hold.
            Ok(found) if found.head == known => Ok(known.clone()),
            Ok(found) if found.head.id() == self.stream => Ok(found.head),
            Ok(_) => Err(Refusal::NotFound),
            Err(Failure::Refused(refusal)) => Err(refusal),
            Err(failure) => return Err(failure),
        };
        let head = match found {
            Ok(head) => head,
            Err(refusal) => {
                self.state.send_modify(|state| state.ended = Some(refusal));
                return Ok(());
            }
        };
        let continues = head.resolve(known.tail_offset()).is_ok() && head.tail.tick >= known.tail.tick;
        let has_readers = self.state.receiver_count() > 0;
        // Without these pages the readers only have to ask the store themselves.
        let pages = match continues && has_readers {
            true => load_pages(streams, &known, &head).await.unwrap_or_default(),
            false => Vec::new(),
        };
        self.state.send_modify(|state| {
            if state.head.version != known.version {
                return self.poke();
            }
            if !continues {
                (state.pages, state.bytes) = (VecDeque::new(), 0);
            }
            (state.head, state.current_at, state.ended) = (head, Some(asked_at), None);
            pages.into_iter().for_each(|page| state.push(page));
        });
        Ok(())
    }
}

fn limits(page_messages: i64) -> PageLimits {
    PageLimits { bytes: PAGE_BYTES, messages: page_messages, hold_unfinished: false }
}

/// What was appended between two heads, as far as a feed can keep it.
async fn load_pages(streams: &Streams, known: &Head, head: &Arc<Head>) -> Result<Vec<Page>, Failure> {
    let backlog = head.tail.position - known.tail.position;
    let (mut pages, mut at, budget) = (Vec::new(), known.tail, &streams.hub.budget);
    while backlog <= MAX_BYTES && at.point() < head.tail.point() {
        let page =
            Arc::new(streams.data.plan(head, at, limits(streams.config.limits.page_messages as i64)).await?);
        let room = budget.try_take(page.len as usize + size_of::<Page>());
        let Some(room) = room.filter(|_| !page.is_empty()) else { break };
        let (mut data, mut slices) =
            (Vec::with_capacity(page.len as usize), Slices::new(streams.data.clone(), page.clone()));
        while let Some(slice) = slices.next().await {
            data.extend_from_slice(&slice?);
        }
        at = page.next;
        pages.push(page.shared(data, room, budget));
    }
    Ok(pages)
}

/// One reader's view of a feed.
pub struct Subscription {
    state: watch::Receiver<State>,
    /// When the reader loaded its own head, until the feed's is known to be at least as new.
    newer_than: Option<Instant>,
    /// Keeps the sender alive, so that waiting never fails.
    _feed: Arc<Feed>,
}

pub struct News {
    pub page: Option<Arc<Page>>,
    pub ended: Option<Refusal>,
}

fn is_usable(state: &State, head: &Head, newer_than: Option<Instant>) -> bool {
    newer_than.is_none() || state.head.version == head.version || state.current_at >= newer_than
}

impl Subscription {
    /// Replaces `head` with the feed's unless that may be older, and finds the page that starts `at`.
    pub fn look(&mut self, head: &mut Arc<Head>, at: Point) -> News {
        let state = self.state.borrow_and_update();
        if !is_usable(&state, head, self.newer_than) {
            return News { page: None, ended: state.ended.clone() };
        }
        self.newer_than = None;
        head.clone_from(&state.head);
        let index = state.pages.binary_search_by_key(&at, |(_, page)| page.from.point()).ok();
        let fresh = index.map(|index| &state.pages[index]).filter(|(made, _)| made.elapsed() <= PAGE_LIFE);
        News { page: fresh.map(|(_, page)| page.clone()), ended: state.ended.clone() }
    }

    /// Returns once the feed has something newer than `head`, or the stream has ended.
    pub async fn changed(&mut self, head: &Head) {
        let newer_than = &mut self.newer_than;
        let has_news = |state: &State| {
            if is_usable(state, head, *newer_than) {
                *newer_than = None;
            }
            state.ended.is_some() || (newer_than.is_none() && state.head.version != head.version)
        };
        self.state.wait_for(has_news).await.ok();
    }
}
