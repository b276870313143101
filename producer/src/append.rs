use aws_lc_rs::digest::{SHA256, digest};
use futures_util::future::BoxFuture;
use http::{
    Method, StatusCode,
    header::{CONTENT_TYPE, IF_MATCH},
};

use crate::{
    Create, Durability, Error, ErrorKind, Message, Offset, Outcome, Result, StreamHandle,
    create::OrCreate,
    message::Body,
    transport::{Request, Response},
    wire::{self, Facts},
};

/// Starts the producer ids that stand for idempotency keys.
pub(crate) const ONCE_PREFIX: &str = "once:";

/// The answer to an [`Append`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Appended {
    /// An offset at or after the end of the data. Some servers give none for a repeated key.
    pub offset: Option<Offset>,
    /// Whether this call is the one that stored it. Always `New` without a key.
    pub novelty: Novelty,
    /// The mode that the server used. Only Tailwater states it.
    pub durability: Option<Durability>,
    /// After a trim, the earliest offset kept. A repeat may have none.
    pub start_offset: Option<Offset>,
}

/// Which call stored the one message that an idempotency key has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Novelty {
    /// This call stored it.
    New,
    /// An earlier call did, and this call's message was dropped.
    Repeat,
    /// This call or another did: an answer was lost, and the retry found the key taken.
    Unknown,
}

/// A request to append. Await it to send it.
///
/// If it is dropped while it is being awaited, its outcome is unknown.
#[derive(Debug)]
#[must_use = "nothing is sent until this is awaited"]
pub struct Append {
    stream: StreamHandle,
    messages: Vec<Message>,
    producer_id: Option<String>,
    request_key: Option<String>,
    seq: Option<String>,
    if_match: Option<Offset>,
    trim_before: Option<Offset>,
    create: Option<Create>,
    close: bool,
    close_reason: Option<String>,
}

impl Append {
    pub(crate) fn new(stream: StreamHandle, messages: Vec<Message>) -> Self {
        Self {
            stream,
            messages,
            producer_id: None,
            request_key: None,
            seq: None,
            if_match: None,
            trim_before: None,
            create: None,
            close: false,
            close_reason: None,
        }
    }

    /// Makes the append safe to repeat, here and from other processes: the first under `key` wins.
    ///
    /// It is sent with `Producer-Id: once:<hex SHA-256 of the key>`, epoch 0 and seq 0. A key lasts as
    /// long as the server keeps a producer's state, and a different message under it is dropped without an
    /// error. Prefer [`request_key`](Self::request_key), unless the key must last or the server is another.
    pub fn idempotency_key(mut self, key: impl AsRef<[u8]>) -> Self {
        let hash = digest(&SHA256, key.as_ref());
        let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.producer_id = Some(format!("{ONCE_PREFIX}{hex}"));
        self
    }

    /// Sends `Idempotency-Key`, which makes the append safe to repeat, here and from other processes.
    ///
    /// A repeat gets the first answer's offset and [`Novelty::Repeat`]. A different append under the same key
    /// gets [`ErrorKind::IdempotencyConflict`]. The server keeps a key for 24 hours by default.
    ///
    /// A Tailwater extension. A server that appends without it gives [`ErrorKind::Unsupported`].
    pub fn request_key(mut self, key: impl Into<String>) -> Self {
        self.request_key = Some(key.into());
        self
    }

    /// Sends `Stream-Seq`, which must sort after the last one, as bytes. If not: [`ErrorKind::Conflict`].
    pub fn seq(mut self, seq: impl Into<String>) -> Self {
        self.seq = Some(seq.into());
        self
    }

    /// Appends only if no durable data follows `offset`. If some does: [`ErrorKind::OffsetMismatch`].
    ///
    /// A Tailwater extension: other servers ignore it, and append regardless.
    pub fn if_match(mut self, offset: impl Into<Offset>) -> Self {
        self.if_match = Some(offset.into());
        self
    }

    /// Removes all that comes before `offset` in the same step. `"now"` is the tail before these messages.
    ///
    /// With [`if_match`](Self::if_match), that stores a snapshot in place of all that it sums up.
    ///
    /// A Tailwater extension. A server that appends without trimming gives [`ErrorKind::Unsupported`].
    pub fn trim_before(mut self, offset: impl Into<Offset>) -> Self {
        self.trim_before = Some(offset.into());
        self
    }

    /// Creates the stream if it is missing, with the lifetime, idle close and durability of `create`. An
    /// existing stream keeps its settings, and a message's durability never becomes the stream's.
    ///
    /// That takes one request on Tailwater. If `create` has a durability, or the server is another, a missing
    /// stream is created by a request of its own.
    pub fn or_create(mut self, create: Create) -> Self {
        self.create = Some(create);
        self
    }

    /// Closes the stream in the same step.
    pub fn and_close(mut self) -> Self {
        self.close = true;
        self
    }

    /// Like [`and_close`](Self::and_close), and tells readers and writers why. A Tailwater extension.
    pub fn and_close_with_reason(mut self, reason: impl Into<String>) -> Self {
        self.close_reason = Some(reason.into());
        self.and_close()
    }

    fn request(&self, create: Option<&OrCreate>) -> Result<Request> {
        if self.messages.is_empty() && self.trim_before.is_none() {
            return Err(Error::new(ErrorKind::InvalidMessage, "an append needs at least one message"));
        }
        let durability = self.messages.first().and_then(|message| message.durability);
        if self.messages.iter().any(|message| message.durability != durability) {
            return Err(Error::invalid_input("the messages of one append must have the same durability"));
        }
        if self.producer_id.is_some() && self.request_key.is_some() {
            return Err(Error::invalid_input("an append has an idempotency_key or a request_key, not both"));
        }
        let (content_type, framing) = self.stream.write_format()?;
        let mut request = self.stream.request(Method::POST);
        request.body = Body::of(framing, &self.messages)?;
        let headers = &mut request.headers;
        headers.insert(CONTENT_TYPE, content_type);
        wire::set_durability(headers, durability);
        if let Some(create) = create {
            create.add_to(headers);
        }
        if let Some(id) = &self.producer_id {
            wire::set_producer(headers, wire::value("the producer id", id)?, 0, 0);
        }
        if let Some(key) = &self.request_key {
            headers.insert(wire::IDEMPOTENCY_KEY, wire::utf8_value("the request key", key)?);
        }
        if let Some(seq) = &self.seq {
            headers.insert(wire::STREAM_SEQ, wire::value("the Stream-Seq", seq)?);
        }
        if let Some(offset) = &self.if_match {
            headers.insert(IF_MATCH, wire::value("the offset to match", &format!("\"{offset}\""))?);
        }
        if let Some(offset) = &self.trim_before {
            headers.insert(wire::TRIM_BEFORE, wire::value("the offset to trim before", offset.as_str())?);
        }
        if self.close {
            wire::set_closed(headers, self.close_reason.as_deref().map(wire::reason_value).transpose()?);
        }
        Ok(request)
    }

    fn is_repeatable(&self) -> bool {
        // A second trim before `now` would take what was appended since the first.
        let only_trims_to_fixed_offset =
            self.messages.is_empty() && self.trim_before.as_ref().is_some_and(|to| to.as_str() != "now");
        self.producer_id.is_some()
            || self.request_key.is_some()
            || self.seq.is_some()
            || only_trims_to_fixed_offset
    }

    async fn post(&self, in_doubt: &mut bool) -> Result<Response> {
        let create = self.create.as_ref().map(|create| OrCreate::new(create, &self.stream)).transpose()?;
        let (transport, request) = (&self.stream.transport, self.request(create.as_ref())?);
        match (transport.send_retrying(&request, self.is_repeatable(), in_doubt).await, create) {
            (Err(missing), Some(create)) if missing.status() == Some(404) => {
                create.create_separately().await.map_err(|error| error.with_outcome(missing.outcome()))?;
                transport.send_retrying(&request, self.is_repeatable(), in_doubt).await
            }
            (answer, _) => answer,
        }
    }

    async fn send(self) -> Result<Appended> {
        let keyed = self.producer_id.is_some();
        let mut in_doubt = false;
        let answer = self.post(&mut in_doubt).await;
        let taken = if in_doubt { Novelty::Unknown } else { Novelty::Repeat };
        let ignored = |reason| Err(Error::ignored(reason).at(&self.stream.url));
        let (facts, novelty) = match answer {
            Ok(response) if wire::flag(response.headers(), wire::REPLAYED) => (response.facts(), taken),
            Ok(response)
                if self.request_key.is_some() && !response.headers().contains_key(wire::REPLAYED) =>
            {
                return ignored("the server appended without the key, so a repeat is stored again");
            }
            Ok(response) if !keyed => (response.facts(), Novelty::New),
            Ok(response) if response.facts().epoch.is_none() => {
                let error = Error::protocol("the server ignored the producer headers, and so the key");
                return Err(error.with_outcome(Outcome::Unknown));
            }
            // Without data, a new request gets 204 too.
            Ok(response) if self.messages.is_empty() => (response.facts(), Novelty::Unknown),
            Ok(response) if response.status() == StatusCode::NO_CONTENT => (response.facts(), taken),
            Ok(response) => (response.facts(), Novelty::New),
            // Tailwater tells a key that was stored before the close from one that came too late.
            Err(error)
                if keyed
                    && error.kind() == ErrorKind::StreamClosed
                    && error.facts().highest_seq.is_some() =>
            {
                (error.facts().clone(), taken)
            }
            Err(error)
                if self.messages.is_empty()
                    && error.status() == Some(400)
                    && matches!(error.code(), None | Some("EMPTY_BODY")) =>
            {
                return Err(error.leads_to(ErrorKind::Unsupported, "the server cannot trim a stream"));
            }
            Err(error) => return Err(error),
        };
        let Facts { next_offset, durability, start_offset, .. } = facts;
        if self.trim_before.is_some() && novelty == Novelty::New && start_offset.is_none() {
            return ignored("the server took the request, but did not trim the stream");
        }
        Ok(Appended { offset: next_offset, novelty, durability, start_offset })
    }
}

impl IntoFuture for Append {
    type Output = Result<Appended>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}
