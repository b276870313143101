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
    /// Why it was closed, if the close gave a reason. The server's own is `idle`.
    pub close_reason: Option<String>,
    /// How long it may go without an append before the server closes it.
    pub idle_close: Option<Duration>,
    /// The earliest offset that is kept, once the stream has been trimmed. Only Tailwater states it.
    pub start_offset: Option<Offset>,
    /// The path of the stream that it is a fork of, if the caller may read that. Only Tailwater states it.
    pub forked_from: Option<String>,
}

/// The answer to [`StreamHandle::close_with_reason`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Closed {
    /// The final offset.
    pub offset: Offset,
    /// The reason that the stream has, which is that of its first close. `None` also from a server that keeps none.
    pub reason: Option<String>,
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
            ttl: wire::seconds(headers, wire::TTL),
            expires_at: wire::text(headers, wire::EXPIRES_AT).and_then(wire::time),
            durability: facts.durability,
            close_reason: facts.close_reason,
            idle_close: wire::seconds(headers, wire::IDLE_CLOSE),
            start_offset: facts.start_offset,
            forked_from: wire::text(headers, wire::FORK_SOURCE)
                .and_then(|source| source.strip_prefix("/v1/stream/"))
                .map(|path| percent_encoding::percent_decode_str(path).decode_utf8_lossy().into()),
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
    /// This is [`append`](Self::append) with an [`idempotency_key`](Append::idempotency_key). It drops
    /// a different message under the same key without an error, which [`Append::request_key`] does not.
    pub fn append_once(&self, key: impl AsRef<[u8]>, message: Message) -> Append {
        self.append(message).idempotency_key(key)
    }

    /// Removes all that comes before `offset`. Await the result. A Tailwater extension.
    ///
    /// This is [`Append::trim_before`] with no messages, so it can be made conditional in the same way.
    pub fn trim_before(&self, offset: impl Into<Offset>) -> Append {
        self.append_all([]).trim_before(offset)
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
        Ok(self.send_close(None).await?.offset)
    }

    /// Like [`close`](Self::close), and tells readers and writers why. A Tailwater extension.
    pub async fn close_with_reason(&self, reason: impl AsRef<str>) -> Result<Closed> {
        self.send_close(Some(wire::reason_value(reason.as_ref())?)).await
    }

    async fn send_close(&self, reason: Option<HeaderValue>) -> Result<Closed> {
        let mut request = self.request(Method::POST);
        wire::set_closed(&mut request.headers, reason);
        let facts = self.transport.send_idempotent(&request).await?.facts();
        Ok(Closed { offset: facts.require_offset()?, reason: facts.close_reason })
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
