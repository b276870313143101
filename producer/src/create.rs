use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode, header::CONTENT_TYPE};

use crate::{
    Durability, Error, ErrorKind, Message, Offset, Outcome, Result, StreamHandle, message::Body, wire,
};

/// A request to create a stream or a fork. Await it to send it. It is safe to repeat.
#[derive(Debug, Clone)]
#[must_use = "nothing is sent until this is awaited"]
pub struct Create {
    stream: StreamHandle,
    ttl: Option<Duration>,
    expires_at: Option<SystemTime>,
    idle_close: Option<Duration>,
    durability: Option<Durability>,
    messages: Vec<Message>,
    closed: bool,
    close_reason: Option<String>,
    source: Option<StreamHandle>,
    fork_offset: Option<Offset>,
    fork_sub_offset: Option<u64>,
}

/// The answer to a [`Create`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Created {
    /// False if the stream was there already, which includes a retry after a lost answer.
    pub is_new: bool,
    /// The tail.
    pub next_offset: Offset,
    /// Whether the stream is closed.
    pub closed: bool,
    /// The default for its appends. Only Tailwater states it.
    pub durability: Option<Durability>,
    /// Why it was closed, if the close gave a reason.
    pub close_reason: Option<String>,
}

impl Create {
    pub(crate) fn new(stream: StreamHandle) -> Self {
        Self {
            stream,
            ttl: None,
            expires_at: None,
            idle_close: None,
            durability: None,
            messages: Vec::new(),
            closed: false,
            close_reason: None,
            source: None,
            fork_offset: None,
            fork_sub_offset: None,
        }
    }

    /// Expires the stream once nobody has read or written it for this long, rounded up to a second.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Expires the stream at this time. It cannot have a TTL as well.
    pub fn expires_at(mut self, time: SystemTime) -> Self {
        self.expires_at = Some(time);
        self
    }

    /// Has the server close the stream, with the reason `idle`, once it has had no append for this long,
    /// rounded up to a second. The data stays.
    ///
    /// A Tailwater extension. A server that creates the stream without it gives [`ErrorKind::Unsupported`].
    pub fn idle_close(mut self, idle: Duration) -> Self {
        self.idle_close = Some(idle);
        self
    }

    /// Sets the default for the stream's appends, in place of the server's rules. A Tailwater extension.
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = Some(durability);
        self
    }

    /// Gives a new stream its first messages, in the stream's own mode. An existing stream ignores them.
    pub fn messages(mut self, messages: impl IntoIterator<Item = Message>) -> Self {
        self.messages.extend(messages);
        self
    }

    /// Creates the stream closed, so that its first messages are all it will have.
    pub fn closed(mut self) -> Self {
        self.closed = true;
        self
    }

    /// Like [`closed`](Self::closed), and tells readers why. A Tailwater extension.
    pub fn closed_with_reason(mut self, reason: impl Into<String>) -> Self {
        self.close_reason = Some(reason.into());
        self.closed()
    }

    /// Makes it a fork, which starts with the data of `source` on the same server.
    pub fn fork_of(mut self, source: &StreamHandle) -> Self {
        self.source = Some(source.clone());
        self
    }

    /// Forks at this offset of the source, and not at its tail.
    pub fn fork_offset(mut self, offset: impl Into<Offset>) -> Self {
        self.fork_offset = Some(offset.into());
        self
    }

    /// Also takes this many JSON messages, or bytes, of the append that follows the fork offset.
    pub fn fork_sub_offset(mut self, count: u64) -> Self {
        self.fork_sub_offset = Some(count);
        self
    }

    async fn send(mut self) -> Result<Created> {
        if self.messages.iter().any(|m| m.durability.is_some() && m.durability != self.durability) {
            return Err(Error::invalid_input(
                "a stream's first messages cannot have a durability of their own",
            ));
        }
        if let Some(source) = &self.source {
            self.stream.content_type = self.stream.content_type.or_else(|| source.content_type.clone());
        }
        let (content_type, framing) = self.stream.write_format()?;
        let mut request = self.stream.request(Method::PUT);
        request.body = Body::of(framing, &self.messages)?;
        let inherits_type =
            self.source.is_some() && self.stream.content_type.is_none() && request.body.is_empty();
        if !inherits_type {
            request.headers.insert(CONTENT_TYPE, content_type);
        }
        if self.closed {
            let reason = self.close_reason.as_deref().map(wire::reason_value).transpose()?;
            wire::set_closed(&mut request.headers, reason);
        }
        wire::set_durability(&mut request.headers, self.durability);
        self.set_lifetime(&mut request.headers)?;
        self.set_fork(&mut request.headers)?;

        let response = self.stream.transport.send_idempotent(&request).await?;
        if self.idle_close.is_some() && !response.headers().contains_key(wire::IDLE_CLOSE) {
            let error = Error::ignored("the stream exists, but the server will not close it when it is idle");
            return Err(error.at(&request.url));
        }
        let facts = response.facts();
        Ok(Created {
            is_new: response.status() == StatusCode::CREATED,
            next_offset: facts.require_offset()?,
            closed: facts.closed,
            durability: facts.durability,
            close_reason: facts.close_reason,
        })
    }

    fn set_lifetime(&self, headers: &mut HeaderMap) -> Result<()> {
        headers.extend(self.idle_close.map(|idle| (wire::IDLE_CLOSE, wire::seconds_value(idle))));
        match (self.ttl, self.expires_at) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid_input("a stream has a TTL or an expiry, not both"));
            }
            (Some(ttl), None) => {
                headers.insert(wire::TTL, wire::seconds_value(ttl));
            }
            (None, Some(time)) => {
                let time = wire::time_text(time)
                    .ok_or_else(|| Error::invalid_input("the expiry is out of range"))?;
                headers.insert(wire::EXPIRES_AT, wire::value("the expiry", &time)?);
            }
            (None, None) => {}
        }
        Ok(())
    }

    fn set_fork(&self, headers: &mut HeaderMap) -> Result<()> {
        let Some(source) = &self.source else {
            if self.fork_offset.is_some() || self.fork_sub_offset.is_some() {
                return Err(Error::invalid_input("a fork offset needs a source: call fork_of"));
            }
            return Ok(());
        };
        if source.url.origin() != self.stream.url.origin() {
            return Err(Error::invalid_input("a fork must be on the same server as its source"));
        }
        headers.insert(wire::FORKED_FROM, wire::value("the source's path", source.url.path())?);
        if let Some(offset) = &self.fork_offset {
            headers.insert(wire::FORK_OFFSET, wire::value("the fork offset", offset.as_str())?);
        }
        if let Some(count) = self.fork_sub_offset {
            headers.insert(wire::FORK_SUB_OFFSET, count.into());
        }
        Ok(())
    }
}

impl IntoFuture for Create {
    type Output = Result<Created>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

/// How an append creates its stream if that is missing.
pub(crate) struct OrCreate {
    create: Create,
    headers: HeaderMap,
}

impl OrCreate {
    pub fn new(create: &Create, stream: &StreamHandle) -> Result<Self> {
        if create.stream.url != stream.url {
            return Err(Error::invalid_input("or_create was given the settings of another stream"));
        }
        let mut headers = HeaderMap::new();
        create.set_fork(&mut headers)?;
        if create.closed || create.source.is_some() || !create.messages.is_empty() {
            return Err(Error::invalid_input("or_create takes no first messages, close or fork"));
        }
        headers.insert(wire::CREATE, wire::TRUE);
        create.set_lifetime(&mut headers)?;
        // The writer's handle has the content type.
        Ok(Self { create: Create { stream: stream.clone(), ..create.clone() }, headers })
    }

    /// Lets an append create the stream. A POST cannot give the stream's mode, so with one this adds nothing, and
    /// leaves the stream to [`create_separately`](Self::create_separately).
    pub fn add_to(&self, headers: &mut HeaderMap) {
        if self.create.durability.is_none() {
            headers.extend(self.headers.clone());
        }
    }

    /// For an append that got 404, which also comes from a server that ignores `Stream-Create`.
    pub async fn create_separately(&self) -> Result<()> {
        match self.create.clone().await {
            // A conflict is another writer's stream, whose settings are left alone.
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error.with_outcome(Outcome::NotStored)),
            _ => Ok(()),
        }
    }
}
