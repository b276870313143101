use std::{error::Error as StdError, fmt, sync::Arc, time::Duration};

use url::Url;

use crate::{Offset, secrets::public_url, wire::Facts};

/// The result of a call to this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) type BoxError = Box<dyn StdError + Send + Sync>;

/// What went wrong, in the terms that a caller acts on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, path, header or setting is not usable. Nothing was sent.
    #[error("invalid input")]
    InvalidInput,
    /// The message is empty, nested too deeply, or not JSON though the stream is. Nothing was sent.
    #[error("invalid message")]
    InvalidMessage,
    /// A message, request, page or event is over a limit, here or on the server.
    #[error("too large")]
    TooLarge,
    /// [`Producer::try_append`](crate::Producer::try_append) found no room.
    #[error("the producer's buffer is full")]
    BufferFull,
    /// The producer was closed, or its runtime shut down.
    #[error("the producer is closed")]
    ProducerClosed,
    /// The function that computes headers failed. Its error is this one's `source`.
    #[error("could not compute headers")]
    Headers,
    /// The connection could not be made, or was dropped.
    #[error("connection failed")]
    Connection,
    /// The server did not answer in time.
    #[error("timed out")]
    Timeout,
    /// The server is busy or failing: 408, 429 or 5xx.
    #[error("the server is unavailable")]
    Unavailable,
    /// The credentials were refused (401).
    #[error("credentials refused")]
    Unauthorized,
    /// The credentials do not allow this (403).
    #[error("not allowed")]
    Forbidden,
    /// The stream does not exist: it never did, was deleted, or has expired.
    #[error("stream not found")]
    NotFound,
    /// The stream is closed, and takes no more data. [`Error::close_reason`] may say why.
    #[error("the stream is closed")]
    StreamClosed,
    /// The stream has another content type.
    #[error("wrong content type")]
    ContentTypeMismatch,
    /// The stream exists with other settings, or a `Stream-Seq` did not increase (409).
    #[error("conflict")]
    Conflict,
    /// A conditional append found data after its offset. [`Error::next_offset`] is the tail.
    #[error("the stream has moved on")]
    OffsetMismatch,
    /// The offset's data was trimmed ([`Error::start_offset`] is the earliest kept), or its stream replaced.
    #[error("the offset is no longer valid")]
    OffsetGone,
    /// Any other refusal. See [`Error::status`] and [`Error::code`].
    #[error("refused")]
    Refused,
    /// A newer producer has taken this id.
    #[error("fenced by a newer producer")]
    Fenced,
    /// The server has batches under this id and epoch that this producer did not store.
    #[error("the epoch is already in use")]
    EpochReused,
    /// The server no longer has data that it acknowledged.
    #[error("the server lost acknowledged data")]
    DataLost,
    /// A batch was not acknowledged within the delivery deadline.
    #[error("the delivery deadline passed")]
    DeadlineExceeded,
    /// The data read does not fit the requested type.
    #[error("could not decode a message")]
    Decode,
    /// A webhook was not signed by the server, or not lately.
    #[error("bad webhook signature")]
    BadSignature,
    /// The server's answer breaks the protocol.
    #[error("unexpected answer from the server")]
    Protocol,
    /// The producer was idle for longer than the server remembers producers, and could not show that it is safe
    /// to go on.
    #[error("the server has forgotten this producer")]
    ProducerExpired,
    /// The [`request_key`](crate::Append::request_key) belongs to an earlier append that differs from this one.
    #[error("the key was used for another append")]
    IdempotencyConflict,
    /// The server ignored an extension: it is an older Tailwater, or another server.
    #[error("not supported by this server")]
    Unsupported,
    /// The write would take its tenant past a quota. It may succeed once streams have been deleted or trimmed.
    #[error("over quota")]
    QuotaExceeded,
}

/// What became of the data of a write that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It was not stored and never will be, so it is safe to send again.
    NotStored,
    /// It may be stored, now or when a delayed request arrives. Sending it again may store it twice.
    Unknown,
}

/// A failure, with what the server said about it. It is cheap to clone, and shows no credential.
#[derive(Clone)]
pub struct Error {
    detail: Arc<Detail>,
    outcome: Outcome,
    /// Where the request went, without user, password or query.
    url: Option<Arc<str>>,
}

pub(crate) struct Detail {
    pub kind: ErrorKind,
    pub status: Option<u16>,
    pub code: Option<String>,
    pub reason: String,
    pub facts: Facts,
    pub source: Option<BoxError>,
}

impl Detail {
    pub fn new(kind: ErrorKind, reason: impl Into<String>) -> Self {
        Self { kind, status: None, code: None, reason: reason.into(), facts: Facts::default(), source: None }
    }

    pub fn into_error(self) -> Error {
        Error { detail: Arc::new(self), outcome: Outcome::NotStored, url: None }
    }
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.detail.kind
    }

    /// For a write, whether its data may have been stored all the same.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }

    /// The HTTP status, if the server answered with a refusal.
    pub fn status(&self) -> Option<u16> {
        self.detail.status
    }

    /// The server's error code, such as `STREAM_NOT_FOUND`, from a response or an SSE `error` event.
    pub fn code(&self) -> Option<&str> {
        self.detail.code.as_deref()
    }

    /// The explanation: the server's own, where it gave one.
    pub fn reason(&self) -> &str {
        &self.detail.reason
    }

    /// The stream's tail, which comes with `OffsetMismatch` and `StreamClosed`.
    pub fn next_offset(&self) -> Option<&Offset> {
        self.detail.facts.next_offset.as_ref()
    }

    /// The earliest offset kept, which comes with `OffsetGone` after trimming.
    pub fn start_offset(&self) -> Option<&Offset> {
        self.detail.facts.start_offset.as_ref()
    }

    /// Why the stream was closed, which comes with `StreamClosed` if the close gave a reason.
    pub fn close_reason(&self) -> Option<&str> {
        self.detail.facts.close_reason.as_deref()
    }

    /// The server's epoch for this producer id, which comes with `Fenced`.
    pub fn current_epoch(&self) -> Option<u64> {
        self.detail.facts.epoch
    }

    /// How long the server asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        self.detail.facts.retry_after
    }

    /// Whether the cause may pass by itself. For a write, check [`outcome`](Self::outcome) before repeating it.
    pub fn is_temporary(&self) -> bool {
        use ErrorKind::{Connection, Headers, Timeout, Unavailable};
        matches!(self.kind(), Connection | Headers | Timeout | Unavailable)
    }

    pub(crate) fn new(kind: ErrorKind, reason: impl Into<String>) -> Self {
        Detail::new(kind, reason).into_error()
    }

    pub(crate) fn invalid_input(reason: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, reason)
    }

    pub(crate) fn protocol(reason: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, reason)
    }

    /// For a write that the server carried out without one of its headers.
    pub(crate) fn ignored(reason: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, reason).with_outcome(Outcome::Unknown)
    }

    /// For what the headers of a successful answer show.
    pub(crate) fn from_facts(kind: ErrorKind, facts: Facts) -> Self {
        Detail { facts, ..Detail::new(kind, "") }.into_error()
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.detail.facts
    }

    pub(crate) fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.outcome = outcome;
        self
    }

    /// Names the stream, so that a program with many can tell from its log which one failed.
    pub(crate) fn at(mut self, url: &Url) -> Self {
        self.url = Some(public_url(url).into());
        self
    }

    /// The conclusion drawn from this error, which keeps the URL and the server's status and code.
    pub(crate) fn leads_to(&self, kind: ErrorKind, reason: impl Into<String>) -> Self {
        let (status, code, facts) = (self.status(), self.detail.code.clone(), self.facts().clone());
        let conclusion = Detail { status, code, facts, ..Detail::new(kind, reason) }.into_error();
        Self { url: self.url.clone(), ..conclusion }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(url) = &self.url {
            write!(f, "{url}: ")?;
        }
        write!(f, "{}", self.kind())?;
        if !self.reason().is_empty() {
            write!(f, ": {}", self.reason())?;
        }
        if let Some(reason) = self.close_reason() {
            write!(f, " (close reason {reason:?})")?;
        }
        match (self.status(), self.code()) {
            (Some(status), Some(code)) => write!(f, " (HTTP {status} {code})"),
            (Some(status), None) => write!(f, " (HTTP {status})"),
            (None, Some(code)) => write!(f, " ({code})"),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    // The source is left out: it is the caller's own, and may quote a credential.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("outcome", &self.outcome)
            .field("url", &self.url)
            .field("status", &self.status())
            .field("code", &self.code())
            .field("reason", &self.reason())
            .finish_non_exhaustive()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.detail.source.as_deref().map(|source| source as _)
    }
}
