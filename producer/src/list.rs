use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http::Method;
use serde::{Deserialize, Deserializer, de::Error as _};
use url::Url;

use crate::{
    Durability, Error, Offset, Result,
    retry::Retries,
    transport::{Request, Transport},
    wire,
};

const MAX_PAGE_BYTES: usize = 64 << 20;

/// A request for the streams that the caller may read, in the order of their paths.
#[derive(Clone)]
#[must_use = "nothing is sent until `page` or `all` is used"]
pub struct List {
    transport: Arc<Transport>,
    url: Url,
    prefix: Option<String>,
    after: Option<String>,
    limit: Option<u64>,
}

/// One page of a [`List`].
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct ListPage {
    /// The streams on this page.
    pub streams: Vec<ListedStream>,
    /// What to pass to [`List::after`] for the next page. `None` on the last one; any other page
    /// may be short, or even empty.
    pub next: Option<String>,
}

/// One stream in a listing.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct ListedStream {
    /// Its path, as [`Client::stream`](crate::Client::stream) takes it.
    pub path: String,
    /// The content type that it was created with.
    pub content_type: String,
    /// The default for its appends.
    pub durability: Durability,
    /// The size of its durable data in bytes.
    pub size: u64,
    /// The tail.
    pub next_offset: Offset,
    /// Whether it takes no more data.
    pub closed: bool,
    /// How long it may be idle before it expires.
    #[serde(default, rename = "ttl_seconds", deserialize_with = "seconds")]
    pub ttl: Option<Duration>,
    /// When it expires.
    #[serde(default, deserialize_with = "time")]
    pub expires_at: Option<SystemTime>,
    /// Why it was closed, if the close gave a reason.
    #[serde(default)]
    pub close_reason: Option<String>,
    /// How long it may go without an append before the server closes it.
    #[serde(default, rename = "idle_close_seconds", deserialize_with = "seconds")]
    pub idle_close: Option<Duration>,
    /// The path of the stream that it is a fork of, if the caller may read that.
    #[serde(default)]
    pub forked_from: Option<String>,
}

impl List {
    pub(crate) fn new(transport: Arc<Transport>, url: Url) -> Self {
        Self { transport, url, prefix: None, after: None, limit: None }
    }

    /// Lists only paths that start with `prefix`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = Some(prefix.into());
        self
    }

    /// Lists only paths that sort after `path`, or goes on from a page's [`ListPage::next`].
    pub fn after(mut self, path: impl Into<String>) -> Self {
        self.after = Some(path.into());
        self
    }

    /// Asks for at most this many streams on a page.
    pub fn limit(mut self, limit: u64) -> Self {
        self.limit = Some(limit);
        self
    }

    /// Fetches one page.
    pub async fn page(&self) -> Result<ListPage> {
        let mut request = Request::new(Method::GET, &self.url);
        request.query.extend(self.prefix.clone().map(|prefix| ("prefix", prefix)));
        request.query.extend(self.after.clone().map(|path| ("after", path)));
        request.query.extend(self.limit.map(|limit| ("limit", limit.to_string())));
        let mut retries = Retries::new(self.transport.retry);
        let body = loop {
            match async { self.transport.send(&request).await?.body(MAX_PAGE_BYTES).await }.await {
                Err(error) if error.is_temporary() => retries.wait(error).await?,
                answer => break answer?,
            }
        };
        serde_json::from_slice(&body).map_err(|error| Error::protocol(format!("not a listing: {error}")))
    }

    /// Follows the pages to the end. An error ends it.
    pub fn all(self) -> BoxStream<'static, Result<ListedStream>> {
        let pages = stream::try_unfold(Some(self), |list| async move {
            let Some(list) = list else { return Ok(None) };
            let page = list.page().await?;
            if page.next.is_some() && page.next == list.after {
                return Err(Error::protocol("the listing's next page does not move on"));
            }
            Ok(Some((stream::iter(page.streams).map(Ok), page.next.map(|next| list.after(next)))))
        });
        pages.try_flatten().boxed()
    }
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("List")
            .field("prefix", &self.prefix)
            .field("after", &self.after)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    Ok(Option::deserialize(input)?.map(Duration::from_secs))
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SystemTime>, D::Error> {
    Option::<String>::deserialize(input)?
        .map(|text| wire::time(&text).ok_or_else(|| D::Error::custom("expires_at is not an RFC 3339 time")))
        .transpose()
}
