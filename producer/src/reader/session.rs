//! One read from start to end: which request comes next, and which pages are news.

use std::{cmp::Ordering, mem, time::Duration};

use http::{
    HeaderValue, Method,
    header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE},
};
use tokio::time::Instant;

use super::{
    Batch, Read, ReadMode, Start,
    page::{Content, Page},
    sse::Events,
};
use crate::{
    Error, ErrorKind, Offset, Result,
    message::Framing,
    retry::Retries,
    transport::{Request, Response},
    wire,
};

/// Live requests that bring nothing start at least this far apart, however fast the server answers.
const EMPTY_ROUND: Duration = Duration::from_millis(250);

pub struct Session {
    /// Its `start` becomes the offset of each batch as that is delivered.
    read: Read,
    /// Every read begins with plain pages. They tell the content type, and fix `now` before a live request
    /// can fail and move it.
    live: bool,
    framing: Framing,
    cursor: Option<String>,
    connection: Option<(Response, Events)>,
    retries: Retries,
    /// When the next live request may start, unless a page moves the offset first.
    not_before: Option<Instant>,
    /// The `up_to_date` and `gap` of the last batch, or `None` before the first.
    told: Option<(bool, bool)>,
    /// An SSE connection was ended for its credentials, and nothing has been read since.
    reauthorizing: bool,
    finished: bool,
}

impl Session {
    pub fn new(read: Read) -> Self {
        Self {
            retries: Retries::new(read.stream.transport.retry),
            read,
            live: false,
            framing: Framing::Concatenated,
            cursor: None,
            connection: None,
            not_before: None,
            told: None,
            reauthorizing: false,
            finished: false,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Batch<Content>>> {
        while !self.finished {
            match self.fetch().await {
                Ok(Some(page)) => match self.accept(page) {
                    Ok(Some(batch)) => return Ok(Some(batch)),
                    Ok(None) => {}
                    // A cache or a lagging node may do better next time.
                    Err(stalled) => self.retry(stalled).await?,
                },
                Ok(None) => {}
                Err(error) if error.is_temporary() || self.may_reauthorize(&error) => {
                    self.retry(error).await?
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn retry(&mut self, error: Error) -> Result<()> {
        self.connection = None;
        self.retries.wait(error).await
    }

    /// A token that expires under an SSE connection gets the one retry that a 401 gets.
    fn may_reauthorize(&mut self, error: &Error) -> bool {
        error.kind() == ErrorKind::Unauthorized
            && error.status().is_none()
            && !mem::replace(&mut self.reauthorizing, true)
    }

    /// Gives `None` when an SSE connection has ended in good order.
    async fn fetch(&mut self) -> Result<Option<Page>> {
        if self.connection.is_some() {
            return self.next_event().await;
        }
        if self.live {
            if let Some(time) = self.not_before {
                tokio::time::sleep_until(time).await;
            }
            self.not_before = Some(Instant::now() + EMPTY_ROUND);
        }
        let response = self.read.stream.transport.send(&self.request()?).await?;
        let content_type = wire::text(response.headers(), CONTENT_TYPE).unwrap_or_default();
        if !self.live {
            self.check_understood(&response)?;
            self.framing = if content_type.is_empty() { self.framing } else { Framing::of(content_type) };
        } else if self.read.mode == ReadMode::Sse {
            if !content_type.to_ascii_lowercase().starts_with("text/event-stream") {
                return Err(Error::protocol(format!("an SSE request was answered with {content_type:?}")));
            }
            let base64 = wire::text(response.headers(), wire::SSE_ENCODING) == Some("base64");
            let events = Events::new(base64, self.read.max_event_bytes, self.read.max_batch_bytes);
            self.connection = Some((response, events));
            let dropped =
                || Error::new(ErrorKind::Connection, "the SSE response ended before any control event");
            return self.next_event().await?.ok_or_else(dropped).map(Some);
        }
        Page::read(response, self.read.max_batch_bytes).await.map(Some)
    }

    async fn next_event(&mut self) -> Result<Option<Page>> {
        while let Some((response, events)) = &mut self.connection {
            if let Some(page) = events.next_page(&response.secrets)? {
                return Ok(Some(page));
            }
            match response.chunk().await? {
                Some(chunk) => events.feed(chunk),
                None => self.connection = None,
            }
        }
        Ok(None)
    }

    /// A server that ignores these parameters would send other messages than were asked for. One that
    /// knows them says where each page begins.
    fn check_understood(&self, response: &Response) -> Result<()> {
        let feature = match self.read.start {
            _ if response.headers().contains_key(wire::FIRST_OFFSET) => return Ok(()),
            Start::Message(_) => "start at a message's number",
            Start::Since(_) => "start at a time",
            Start::LastBefore(..) => "read the messages before an offset",
            _ if self.read.matching.is_some() => "match messages",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unsupported, format!("it cannot {feature}")))
    }

    fn request(&self) -> Result<Request> {
        let mut request = self.read.stream.request(Method::GET);
        let query = &mut request.query;
        match &self.read.start {
            Start::Beginning => query.push(("offset", "-1".to_owned())),
            Start::Now => query.push(("offset", "now".to_owned())),
            Start::Offset(offset) => query.push(("offset", offset.to_string())),
            Start::Last(count) => query.push(("last", count.to_string())),
            Start::Message(number) => query.push(("from-message", number.to_string())),
            Start::Since(time) => {
                let time = wire::time_text(*time);
                query.push(("since", time.ok_or_else(|| Error::invalid_input("the time is out of range"))?));
            }
            Start::LastBefore(..) if self.read.mode != ReadMode::CatchUp => {
                return Err(Error::invalid_input("a read of the messages before an offset cannot be live"));
            }
            Start::LastBefore(count, offset) => {
                query.extend([("last", count.to_string()), ("before", offset.to_string())]);
            }
        }
        query.extend(self.read.matching.clone().map(|object| ("match", object)));
        query.extend(self.read.limit.map(|limit| ("limit", limit.to_string())));
        query.extend(self.read.max_bytes.map(|bytes| ("max-bytes", bytes.to_string())));
        if self.live {
            let sse = self.read.mode == ReadMode::Sse;
            query.push(("live", if sse { "sse" } else { "long-poll" }.to_owned()));
            query.extend(self.cursor.clone().map(|cursor| ("cursor", cursor)));
            if sse {
                request.headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
                // A proxy that compresses would hold events back.
                request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
                // SSE text cannot carry a CR. Asked like this, Tailwater sends any stream's exact bytes.
                query.extend((self.framing != Framing::JsonArray).then(|| ("encoding", "base64".to_owned())));
            }
            request.live = true;
        }
        Ok(request)
    }

    /// Gives the batch to deliver, if the page has news. Fails if the page should have moved on and did not.
    fn accept(&mut self, page: Page) -> Result<Option<Batch<Content>>> {
        let data = Content::new(self.framing, page.parts);
        let (closed, up_to_date) = (page.closed, page.up_to_date || page.closed);
        let offset = match &self.read.start {
            Start::Offset(current) if !follows(&page.offset, current) => current.clone(),
            _ => page.offset,
        };
        let moved = !matches!(&self.read.start, Start::Offset(current) if *current == offset);
        if !moved && (!data.is_empty() || (!up_to_date && self.read.mode == ReadMode::CatchUp)) {
            return Err(Error::protocol(format!("its pages do not move on from offset {offset}")));
        }

        self.retries.reset();
        self.reauthorizing = false;
        self.cursor = page.cursor.or(self.cursor.take());
        let start = mem::replace(&mut self.read.start, Start::Offset(offset.clone()));
        self.live |= up_to_date || !moved;
        self.finished = closed
            || (up_to_date && self.read.mode == ReadMode::CatchUp)
            || matches!(start, Start::LastBefore(..));
        if self.finished {
            self.connection = None;
        }
        if moved {
            self.not_before = None;
        }

        let (told_tail, told_gap) = self.told.filter(|_| !moved).unwrap_or_default();
        let gap = page.gap && !told_gap;
        if !(moved || closed || gap || (up_to_date && !told_tail) || self.told.is_none()) {
            return Ok(None);
        }
        let first_offset = match start {
            Start::Offset(previous) if self.told.is_some() => page.first_offset.or(Some(previous)),
            _ => page.first_offset,
        };
        self.told = Some((up_to_date || told_tail, gap || told_gap));
        let Page { close_reason, first_message, .. } = page;
        Ok(Some(Batch { data, offset, up_to_date, closed, gap, close_reason, first_offset, first_message }))
    }
}

/// Offsets sort as text. One of another length is of another form, such as `-1`, and cannot be compared.
fn follows(next: &Offset, current: &Offset) -> bool {
    next.as_str().len() != current.as_str().len() || next.cmp(current) == Ordering::Greater
}
