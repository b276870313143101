use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{HeaderValue, Method, header::CONTENT_TYPE};
use url::Url;

use crate::{
    Append, Create, Durability, ErrorKind, Message, Offset, ProducerBuilder, Read, Result,
    message::Framing,
    secrets::public_url,
    transport::{Request, Transport},
    wire,
};

/// One stream of a [`Client`](crate::Client). It holds no connection, and is cheap to clone.
#[derive(Clone)]
pub struct StreamHandle {
    pub(crate) transport: Arc<Transport>,
    pub(crate) url: Url,
    /// `None` is JSON, except that a fork then takes its source's type.
    pub(crate) content_type: Option<Arc<str>>,
}

/// A stream's settings and state.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// The content type that it was created with.
    pub content_type: String,
    /// The tail, where the next data will go.
    pub next_offset: Offset,
    /// Whether it takes no more data.
    pub closed: bool,
    /// How long it may be idle before it expires.
    pub ttl: Option<Duration>,
    /// When it expires.
    pub expires_at: Option<SystemTime>,
    /// The default for its appends. Only Tailwater states it.
    pub durability: Option<Durability>,
}

impl StreamHandle {
    pub(crate) fn new(transport: Arc<Transport>, url: Url) -> Self {
        Self { transport, url, content_type: None }
    }

    /// Sets the content type to create and write with. The default is `application/json`.
    ///
    /// Reading does not need it.
    #[must_use]
    pub fn content_type(mut self, content_type: impl AsRef<str>) -> Self {
        self.content_type = Some(content_type.as_ref().into());
        self
    }

    /// The stream's URL without user, password or query, so that it is safe to show.
    pub fn url(&self) -> String {
        public_url(&self.url)
    }

    /// Creates the stream, or confirms that it exists with the same settings. Await the result.
    pub fn create(&self) -> Create {
        Create::new(self.clone())
    }

    /// Fetches the stream's settings and state.
    pub async fn head(&self) -> Result<StreamInfo> {
        let response = self.transport.send_idempotent(&self.request(Method::HEAD)).await?;
        let (headers, facts) = (response.headers(), response.facts());
        Ok(StreamInfo {
            content_type: wire::text(headers, CONTENT_TYPE).unwrap_or("application/octet-stream").to_owned(),
            next_offset: facts.require_offset()?,
            closed: facts.closed,
            ttl: wire::text(headers, wire::TTL).and_then(|ttl| ttl.parse().ok()).map(Duration::from_secs),
            expires_at: wire::text(headers, wire::EXPIRES_AT).and_then(wire::time),
            durability: facts.durability,
        })
    }

    /// Whether the stream exists. Any other failure than its absence is an error.
    pub async fn exists(&self) -> Result<bool> {
        match self.head().await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Appends one message in a request of its own. Await the result.
    ///
    /// It is not repeated once it may have reached the server. For that, and for speed, see
    /// [`append_once`](Self::append_once) and [`producer`](Self::producer).
    pub fn append(&self, message: Message) -> Append {
        self.append_all([message])
    }

    /// Appends all of `messages` or none. They must have the same durability.
    pub fn append_all(&self, messages: impl IntoIterator<Item = Message>) -> Append {
        Append::new(self.clone(), messages.into_iter().collect())
    }

    /// Appends `message` unless this stream has taken one under `key` before, from any process.
    ///
    /// This is [`append`](Self::append) with an [`idempotency_key`](Append::idempotency_key).
    pub fn append_once(&self, key: impl AsRef<[u8]>, message: Message) -> Append {
        self.append(message).idempotency_key(key)
    }

    /// Starts an exactly-once producer. `id` names the writer, and stays the same when it restarts.
    pub fn producer(&self, id: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder::new(self.clone(), id.into())
    }

    /// Starts a read: by default from the beginning to the present tail.
    pub fn read(&self) -> Read {
        Read::new(self.clone())
    }

    /// Closes the stream for good, and returns its final offset. Closing it again is harmless.
    pub async fn close(&self) -> Result<Offset> {
        let mut request = self.request(Method::POST);
        request.headers.insert(wire::CLOSED, wire::TRUE);
        self.transport.send_idempotent(&request).await?.facts().require_offset()
    }

    /// Deletes the stream. One that does not exist gives [`ErrorKind::NotFound`].
    pub async fn delete(&self) -> Result<()> {
        let mut in_doubt = false;
        match self.transport.send_retrying(&self.request(Method::DELETE), true, &mut in_doubt).await {
            // An earlier attempt, whose answer was lost, may be what removed it.
            Err(error) if in_doubt && error.kind() == ErrorKind::NotFound => Ok(()),
            answer => answer.map(drop),
        }
    }

    pub(crate) fn request(&self, method: Method) -> Request {
        Request::new(method, &self.url)
    }

    pub(crate) fn write_format(&self) -> Result<(HeaderValue, Framing)> {
        let content_type = self.content_type.as_deref().unwrap_or("application/json");
        Ok((wire::value("the content type", content_type)?, Framing::of(content_type)))
    }
}

impl fmt::Debug for StreamHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamHandle")
            .field("url", &self.url())
            .field("content_type", &self.content_type)
            .finish()
    }
}
