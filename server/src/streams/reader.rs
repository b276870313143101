//! One client's place in a stream, for any of the three read modes.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    budget::Budget,
    failure::Failure,
    live::{Hub, Subscription},
    read::{Data, Page, PageLimits, Slices},
    write::Writes,
};
use crate::model::{Filter, Head, Mark, Micros, Offset, Op, Position, Refusal, Start, StreamPath};

/// Long enough for a renewal to be seen by the client's next request. A read does not wait out a stalled writer.
const RENEWAL_WAIT: Duration = Duration::from_millis(500);

/// A page as one reader is to be told of it.
pub struct Delivery {
    pub page: Arc<Page>,
    /// Never before an offset that this stream gave the reader.
    pub next: Offset,
    pub gap: bool,
}

pub struct Reader {
    data: Arc<Data>,
    hub: Arc<Hub>,
    head: Arc<Head>,
    /// The database's time when the first head was read, and this node's just after.
    opened: (Micros, Instant),
    at: Mark,
    /// `at` as an offset, to tell whether a later head still has the same history.
    offset: Offset,
    /// What the client holds, which after a crash or in a fork can have a higher tick than `at`.
    told: Offset,
    /// A gap that the client has yet to be told of.
    gap: bool,
    /// Nothing is left to read under `head`.
    caught_up: bool,
    filter: Option<Arc<Filter>>,
    subscription: Option<Subscription>,
}

/// Opens readers.
pub struct Readers {
    data: Arc<Data>,
    hub: Arc<Hub>,
    writes: Arc<Writes>,
}

impl Readers {
    pub(super) fn new(data: &Arc<Data>, hub: &Arc<Hub>, writes: &Arc<Writes>) -> Self {
        Self { data: data.clone(), hub: hub.clone(), writes: writes.clone() }
    }

    /// Counts as use of the stream.
    pub async fn open(&self, path: &StreamPath, start: Start) -> Result<Reader, Failure> {
        let found = self.data.head(path).await?;
        let (head, opened) = (found.head, (found.now, Instant::now()));
        let (at, gap) = self.data.locate(&head, start).await?;
        if head.needs_renewal(found.now) {
            timeout(RENEWAL_WAIT, self.writes.submit(path, Op::Renew)).await.ok();
        }
        let offset = head.offset(at);
        let told = if let Start::At(sent) = start { sent } else { offset };
        Ok(Reader {
            data: self.data.clone(),
            hub: self.hub.clone(),
            head,
            opened,
            at,
            offset,
            told,
            gap,
            caught_up: false,
            filter: None,
            subscription: None,
        })
    }
}

impl Reader {
    pub fn head(&self) -> &Arc<Head> {
        &self.head
    }

    /// The database's time when the read began.
    pub fn opened_at(&self) -> Micros {
        self.opened.0
    }

    /// The memory for bytes on their way to readers.
    pub fn budget(&self) -> &Budget {
        &self.data.budget
    }

    /// The durable byte before the reader's place, if it is still kept.
    pub async fn previous_byte(&self) -> Result<Option<u8>, Failure> {
        match self.head.start.position < self.at.position {
            true => self.data.byte_at(&self.head, self.at.position - 1).await,
            false => Ok(None),
        }
    }

    /// From now on the reader sees new appends, and keeps the stream alive.
    pub fn follow(&mut self) {
        if self.subscription.is_none() {
            self.subscription = Some(self.hub.subscribe(&self.head, self.opened));
        }
    }

    /// From now on pages have only the messages that match, and so may be empty before the tail.
    pub fn keep_only(&mut self, filter: Arc<Filter>) {
        self.filter = Some(filter);
    }

    /// The `count` durable messages before the reader's place.
    pub async fn page_before(&self, count: i64, limits: PageLimits) -> Result<Delivery, Failure> {
        let scan = self.filter.as_ref().map(|_| self.data.scan_limits().bytes);
        let limits = PageLimits { bytes: scan.map_or(limits.bytes, |scan| scan.min(limits.bytes)), ..limits };
        let mut page = Arc::new(self.data.plan_before(&self.head, self.at, count, limits).await?);
        if let Some(filter) = &self.filter {
            page = self.data.matching(page, filter, limits).await?;
        }
        Ok(Delivery { next: self.told, gap: page.gap, page })
    }

    /// The durable bytes from `position` up to the reader's place.
    pub async fn bytes_before(&self, position: Position, limits: PageLimits) -> Result<Delivery, Failure> {
        let page = Arc::new(self.data.plan_bytes_before(&self.head, self.at, position, limits).await?);
        Ok(Delivery { next: self.told, gap: page.gap, page })
    }

    /// The next page, which is empty at the tail. The reader does not move until [`Reader::advance`].
    pub async fn page(&mut self, wanted: PageLimits) -> Result<Delivery, Failure> {
        let limits = if self.filter.is_some() { self.data.scan_limits() } else { wanted };
        let mut shared = self.shared_page(limits);
        if matches!(shared, Err(Refusal::StaleOffset)) {
            self.offset = Box::pin(self.data.with_current_token(&self.head, self.offset)).await?;
            shared = self.shared_page(limits);
        }
        let mut page = match shared? {
            Some(page) => page,
            None => Arc::new(Box::pin(self.data.plan(&self.head, self.at, limits)).await?),
        };
        let has_data = !page.is_empty();
        if let Some(filter) = self.filter.as_ref().filter(|_| has_data) {
            page = Box::pin(self.data.matching(page, filter, wanted)).await?;
        }
        let next = page.head.offset(page.next);
        // Data always moves the client, or it would be sent again: a source's tick can be ahead of its fork's.
        let next = if next.point > self.told.point || has_data { next } else { self.told };
        Ok(Delivery { next, gap: self.gap || page.gap, page })
    }

    /// Takes the feed's head, and its page for this place if it has one that suits.
    fn shared_page(&mut self, limits: PageLimits) -> Result<Option<Arc<Page>>, Refusal> {
        let Some(subscription) = &mut self.subscription else { return Ok(None) };
        let news = subscription.look(&mut self.head, self.at.point());
        let page = news.page.filter(|page| page.suits(limits));
        match (self.head.resolve(self.offset), news.ended) {
            (Ok(_) | Err(Refusal::Trimmed { .. }), _) if page.is_some() => Ok(page),
            (_, Some(ended)) => Err(ended),
            (Ok(_), None) => Ok(None),
            (Err(trimmed @ Refusal::Trimmed { .. }), None) => Err(trimmed),
            // It was a good offset under an earlier head, so the database has gone back in time.
            (Err(_), None) => Err(Refusal::StaleOffset),
        }
    }

    pub fn slices(&self, page: &Arc<Page>) -> Slices {
        Slices::new(self.data.clone(), page.clone())
    }

    /// Moves past a page that the client has been told of.
    pub fn advance(&mut self, delivery: &Delivery) {
        let page = &delivery.page;
        (self.at, self.offset, self.told) = (page.next, page.head.offset(page.next), delivery.next);
        self.caught_up = page.up_to_date && page.head.is_level_with(&self.head);
        self.gap = false;
    }

    /// Moves past an empty page without telling the client, which then hears of its gap with the next.
    pub fn skip(&mut self, delivery: &Delivery) {
        self.advance(delivery);
        self.gap = delivery.gap;
    }

    /// Returns once another page may hold something new. Safe to cancel.
    pub async fn wait(&mut self) {
        self.follow();
        if let Some(subscription) = &mut self.subscription
            && self.caught_up
        {
            subscription.changed(&self.head).await;
            self.caught_up = false;
        }
    }
}
