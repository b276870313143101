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
    model::{Change, Head, Lifetime, Micros, Op, Point, Refusal, SECOND, micros},
    streams::{
        budget::Budget,
        failure::Failure,
        read::{Data, Page, PageLimits, Slices},
        write::Writes,
    },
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

/// What all feeds work with.
pub(super) struct Source {
    pub data: Arc<Data>,
    pub writes: Arc<Writes>,
    /// For the pages that feeds keep. Apart from that of catch-up reads, which slow readers can use up.
    pub budget: Budget,
    pub page_messages: i64,
}

impl Source {
    fn limits(&self) -> PageLimits {
        PageLimits { bytes: PAGE_BYTES, messages: self.page_messages, hold_unfinished: false }
    }
}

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
    state: watch::Sender<State>,
    reload: Notify,
    last_read: Mutex<Instant>,
    retired: CancellationToken,
}

impl Feed {
    pub fn new(head: Arc<Head>) -> Self {
        let state = State { head, current_at: None, pages: VecDeque::new(), bytes: 0, ended: None };
        Self {
            state: watch::Sender::new(state),
            reload: Notify::new(),
            last_read: Mutex::new(Instant::now()),
            retired: CancellationToken::new(),
        }
    }

    pub fn head(&self) -> Arc<Head> {
        self.state.borrow().head.clone()
    }

    pub fn has_ended(&self) -> bool {
        self.state.borrow().ended.is_some()
    }

    /// Has the feed load its head, and then its new pages.
    pub fn reload(&self) {
        self.reload.notify_one();
    }

    pub fn subscribe(self: &Arc<Self>, head: &Head, loaded_at: Instant) -> Subscription {
        *self.last_read.lock() = Instant::now();
        // One look settles both, or a commit in between would leave the reader waiting for a reload that never comes.
        let is_level =
            matches!(&*self.state.borrow(), State { head: own, ended: None, .. } if own.is_level_with(head));
        if !is_level {
            self.reload();
        }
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

    /// Passes on a commit without reading it back. Returns false if it does not directly follow the feed's head.
    /// With `current_at`, the change left the stream's latest head at some time after that.
    pub fn apply(&self, change: &Change, now: Micros, current_at: Option<Instant>, source: &Source) -> bool {
        let Some(before) = &change.before else { return false };
        let head = Arc::new(change.head.clone());
        let page = Page::of_commit(change, &head, source.limits(), &source.budget);
        if (page.is_none() && before.tail != head.tail) || head.has_ended(now) {
            self.reload();
            return true;
        }
        self.state.send_if_modified(|state| {
            let follows = state.head.is_level_with(before);
            if follows {
                (state.head, state.current_at) = (head, state.current_at.max(current_at));
                page.into_iter().for_each(|page| state.push(page));
            }
            follows
        })
    }

    /// `clock` is one reading of the database's clock, and this node's time then.
    /// What it seldom waits for is boxed, since a node can have tens of thousands of feeds.
    pub async fn run(self: Arc<Self>, source: Arc<Source>, clock: (Micros, Instant)) {
        let refresh = async {
            loop {
                self.reload.notified().await;
                if Box::pin(self.refresh(&source)).await.is_err() {
                    Box::pin(sleep(RETRY)).await;
                    self.reload();
                }
            }
        };
        tokio::select! {
            () = refresh => {}
            () = self.keep_alive(&source, clock) => {}
            () = self.retired.cancelled() => {}
        }
    }

    /// Renews a TTL that is half used, for as long as there are readers. Never returns.
    async fn keep_alive(&self, source: &Source, (read, read_at): (Micros, Instant)) {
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
                Box::pin(source.writes.submit(&spec.path, Op::Renew)).await.ok();
            }
            Box::pin(sleep(RETRY / 2)).await;
        }
    }

    async fn refresh(&self, source: &Source) -> Result<(), Failure> {
        let (known, asked_at) = (self.state.borrow().head.clone(), Instant::now());
        let found = match source.data.head(&known.spec.path).await {
            // The copy that readers already hold.
            Ok(found) if found.head.is_level_with(&known) => Ok(known.clone()),
            Ok(found) if found.head.id() == known.id() => Ok(found.head),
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
        // A snapshot trims the messages just before it, perhaps before this node has heard of them. They are not freed at once.
        let has_same_history =
            matches!(head.resolve(known.tail_offset()), Ok(_) | Err(Refusal::Trimmed { .. }));
        let continues = has_same_history && head.tail.tick >= known.tail.tick;
        let has_readers = self.state.receiver_count() > 0;
        // Without these pages the readers only have to ask the store themselves.
        let pages = match continues && has_readers {
            true => load_pages(source, &known, &head).await.unwrap_or_default(),
            false => Vec::new(),
        };
        self.state.send_modify(|state| {
            if !state.head.is_level_with(&known) {
                return self.reload();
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

/// What was appended between two heads, as far as a feed can keep it.
async fn load_pages(source: &Source, known: &Head, head: &Arc<Head>) -> Result<Vec<Page>, Failure> {
    let backlog = head.tail.position - known.tail.position;
    let (mut pages, mut at, budget) = (Vec::new(), known.tail, &source.budget);
    while backlog <= MAX_BYTES && at.point() < head.tail.point() {
        let page = Arc::new(source.data.plan(head, at, source.limits()).await?);
        let permit = budget.try_take(page.len as usize + size_of::<Page>());
        let Some(permit) = permit.filter(|_| !page.is_empty()) else { break };
        let data = Slices::new(source.data.clone(), page.clone()).urgent().all().await?;
        at = page.next;
        pages.push(page.shared(data, permit, budget));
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
    newer_than.is_none() || state.head.is_level_with(head) || state.current_at >= newer_than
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
            state.ended.is_some() || (newer_than.is_none() && !state.head.is_level_with(head))
        };
        self.state.wait_for(has_news).await.ok();
    }
}
