use aws_lc_rs::digest::{SHA256, digest};
use futures_util::future::BoxFuture;
use http::{
    Method, StatusCode,
    header::{CONTENT_TYPE, IF_MATCH},
};

use crate::{
    Durability, Error, ErrorKind, Message, Offset, Outcome, Result, StreamHandle,
    message::Body,
    transport::Request,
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
    /// Whether this call is the one that stored it. Always `New` without an idempotency key.
    pub novelty: Novelty,
    /// The mode that the server used. Only Tailwater states it.
    pub durability: Option<Durability>,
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
    seq: Option<String>,
    if_match: Option<Offset>,
    close: bool,
}

impl Append {
    pub(crate) fn new(stream: StreamHandle, messages: Vec<Message>) -> Self {
        Self { stream, messages, producer_id: None, seq: None, if_match: None, close: false }
    }

    /// Makes the append safe to repeat, here and from other processes: the first under `key` wins.
    ///
    /// It is sent with `Producer-Id: once:<hex SHA-256 of the key>`, epoch 0 and seq 0. A key lasts as
    /// long as the server keeps a producer's state.
    pub fn idempotency_key(mut self, key: impl AsRef<[u8]>) -> Self {
        let hash = digest(&SHA256, key.as_ref());
        let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.producer_id = Some(format!("{ONCE_PREFIX}{hex}"));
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

    /// Closes the stream in the same step.
    pub fn and_close(mut self) -> Self {
        self.close = true;
        self
    }

    fn request(&self) -> Result<Request> {
        let Some(first) = self.messages.first() else {
            return Err(Error::new(ErrorKind::InvalidMessage, "an append needs at least one message"));
        };
        if self.messages.iter().any(|message| message.durability != first.durability) {
            return Err(Error::invalid_input("the messages of one append must have the same durability"));
        }
        let (content_type, framing) = self.stream.write_format()?;
        let mut request = self.stream.request(Method::POST);
        request.body = Body::of(framing, &self.messages)?;
        let headers = &mut request.headers;
        headers.insert(CONTENT_TYPE, content_type);
        wire::set_durability(headers, first.durability);
        if let Some(id) = &self.producer_id {
            wire::set_producer(headers, wire::value("the producer id", id)?, 0, 0);
        }
        if let Some(seq) = &self.seq {
            headers.insert(wire::STREAM_SEQ, wire::value("the Stream-Seq", seq)?);
        }
        if let Some(offset) = &self.if_match {
            headers.insert(IF_MATCH, wire::value("the offset to match", &format!("\"{offset}\""))?);
        }
        if self.close {
            headers.insert(wire::CLOSED, wire::TRUE);
        }
        Ok(request)
    }

    async fn send(self) -> Result<Appended> {
        let keyed = self.producer_id.is_some();
        let repeatable = keyed || self.seq.is_some();
        let mut in_doubt = false;
        let answer = self.stream.transport.send_retrying(&self.request()?, repeatable, &mut in_doubt).await;
        let taken = if in_doubt { Novelty::Unknown } else { Novelty::Repeat };
        let (facts, novelty) = match answer {
            Ok(response) if !keyed => (response.facts(), Novelty::New),
            Ok(response) if response.facts().epoch.is_none() => {
                let error = Error::protocol("the server ignored the producer headers, and so the key");
                return Err(error.with_outcome(Outcome::Unknown));
            }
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
            Err(error) => return Err(error),
        };
        let Facts { next_offset, durability, .. } = facts;
        Ok(Appended { offset: next_offset, novelty, durability })
    }
}

impl IntoFuture for Append {
    type Output = Result<Appended>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}
