mod page;
mod session;
mod sse;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::SystemTime,
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream, FusedStream},
};
use page::Content;
use serde::de::DeserializeOwned;
use session::Session;

use crate::{Error, Offset, Result, StreamHandle};

/// Where a read begins.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the earliest data kept.
    #[default]
    Beginning,
    /// At the tail, as it is when the reader is first polled.
    Now,
    /// At an offset from an earlier batch or acknowledgement.
    Offset(Offset),
    /// This many durable messages before the tail of a JSON stream. A Tailwater extension.
    Last(u64),
    /// At the durable message of a JSON stream with this number. The first is 0. A Tailwater extension.
    Message(u64),
    /// At the first durable data committed at this time or later, or else at the tail. A Tailwater extension.
    Since(SystemTime),
    /// This many durable messages before an offset of a JSON stream. A Tailwater extension.
    ///
    /// The read is one batch, which ends at that offset, and cannot be live. A limit leaves out the oldest
    /// messages. For older ones, read before its [`first_offset`](Batch::first_offset).
    LastBefore(u64, Offset),
}

impl From<Offset> for Start {
    fn from(offset: Offset) -> Self {
        Self::Offset(offset)
    }
}

/// A saved checkpoint, or the beginning if there is none yet.
impl From<Option<Offset>> for Start {
    fn from(checkpoint: Option<Offset>) -> Self {
        checkpoint.map_or(Self::Beginning, Self::Offset)
    }
}

/// What a reader does at the tail. Up to there, every mode reads pages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadMode {
    /// It ends.
    #[default]
    CatchUp,
    /// It waits for more, one request at a time, until the stream is closed.
    LongPoll,
    /// It waits for more on one connection of server-sent events, until the stream is closed.
    Sse,
}

/// Data that was read, and where to resume after it.
///
/// The data is empty when there is only news: the first offset, the tail reached, a gap, the close, or
/// an offset past messages that do not [match](Read::matching).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch<T> {
    /// The bytes or the messages.
    pub data: T,
    /// The checkpoint: save it once `data` is dealt with, and a read from it brings what follows.
    pub offset: Offset,
    /// Whether this reached the tail.
    pub up_to_date: bool,
    /// Whether this reached the end of a closed stream. No batch follows.
    pub closed: bool,
    /// Whether ephemeral or trimmed data since the last batch was gone before it could be read.
    pub gap: bool,
    /// With `closed`, why the stream was closed, if the close gave a reason. The server's own is `idle`.
    pub close_reason: Option<String>,
    /// Where this batch begins. For a read's first batch, only Tailwater states it.
    pub first_offset: Option<Offset>,
    /// The number of its first durable JSON message. Only Tailwater states it, and not in a live SSE
    /// event or with [`matching`](Read::matching).
    pub first_message: Option<u64>,
}

impl<T> Batch<T> {
    fn decode<U>(self, decode: fn(T) -> Result<U>) -> Result<Batch<U>> {
        let Self { data, offset, up_to_date, closed, gap, close_reason, first_offset, first_message } = self;
        Ok(Batch {
            data: decode(data)?,
            offset,
            up_to_date,
            closed,
            gap,
            close_reason,
            first_offset,
            first_message,
        })
    }
}

/// The settings of a read. Finish with [`bytes`](Self::bytes), [`json`](Self::json) or
/// [`json_results`](Self::json_results).
#[derive(Debug, Clone)]
#[must_use]
pub struct Read {
    stream: StreamHandle,
    start: Start,
    mode: ReadMode,
    matching: Option<String>,
    limit: Option<u64>,
    max_bytes: Option<u64>,
    max_event_bytes: usize,
    max_batch_bytes: usize,
}

impl Read {
    pub(crate) fn new(stream: StreamHandle) -> Self {
        Self {
            stream,
            start: Start::default(),
            mode: ReadMode::default(),
            matching: None,
            limit: None,
            max_bytes: None,
            max_event_bytes: 32 << 20,
            max_batch_bytes: 256 << 20,
        }
    }

    /// Where to begin: a [`Start`], an [`Offset`], or an `Option` of one.
    pub fn start(mut self, start: impl Into<Start>) -> Self {
        self.start = start.into();
        self
    }

    /// Whether to end at the tail, which is the default, or how to follow it.
    pub fn mode(mut self, mode: ReadMode) -> Self {
        self.mode = mode;
        self
    }

    /// Reads only the JSON messages that have all the top-level fields of `object`, with equal values.
    /// Give it as JSON text or as a `serde_json::Value`.
    ///
    /// A Tailwater extension. A server that would send every message gives
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn matching(mut self, object: impl fmt::Display) -> Self {
        self.matching = Some(object.to_string());
        self
    }

    /// Asks for at most this many JSON messages in each batch. A Tailwater extension.
    pub fn limit(mut self, messages: u64) -> Self {
        self.limit = Some(messages);
        self
    }

    /// Asks for at most this many bytes in each batch, but never less than a message. A Tailwater extension.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Fails on an SSE line or event over this size. The default, 32 MiB, is twice Tailwater's largest message.
    pub fn max_event_bytes(mut self, bytes: usize) -> Self {
        self.max_event_bytes = bytes;
        self
    }

    /// Fails on a batch over this size, since each is held in memory whole. The default is 256 MiB.
    pub fn max_batch_bytes(mut self, bytes: usize) -> Self {
        self.max_batch_bytes = bytes;
        self
    }

    /// Reads bytes. From a JSON stream, each batch that has data is one JSON array of messages.
    pub fn bytes(self) -> Reader<Bytes> {
        self.reader(Content::into_bytes)
    }

    /// Reads the messages of a JSON stream. `Box<serde_json::value::RawValue>` keeps their text as it is.
    ///
    /// A message that does not fit `T` ends the read with [`Decode`](crate::ErrorKind::Decode). To go on past
    /// it, use [`json_results`](Self::json_results).
    pub fn json<T: DeserializeOwned + Send + 'static>(self) -> Reader<Vec<T>> {
        self.reader(Content::into_messages)
    }

    /// Like [`json`](Self::json), with a result for each message. One that does not fit `T` is a
    /// [`Decode`](crate::ErrorKind::Decode) error in its place, and the read goes on.
    pub fn json_results<T: DeserializeOwned + Send + 'static>(self) -> Reader<Vec<Result<T>>> {
        self.reader(Content::into_results)
    }

    fn reader<T: Send + 'static>(self, decode: fn(Content) -> Result<T>) -> Reader<T> {
        let url = self.stream.url.clone();
        let batches = stream::try_unfold(Session::new(self), move |mut session| async move {
            let Some(batch) = session.next().await? else { return Ok(None) };
            Ok(Some((batch.decode(decode)?, session)))
        });
        Reader(batches.map_err(move |error: Error| error.at(&url)).boxed().fuse())
    }
}

/// A [`Stream`] of batches, in which each message comes once and in order.
///
/// It reconnects by itself. An error is permanent, or has outlasted the [`RetryPolicy`](crate::RetryPolicy),
/// and is the last item. Waiting for the next batch is cancel safe. Dropping the reader releases its
/// connection.
#[must_use = "nothing is read until this is polled"]
pub struct Reader<T>(stream::Fuse<BoxStream<'static, Result<Batch<T>>>>);

impl<T> Reader<T> {
    /// The next batch, or `None` at the end or after an error. This saves importing `TryStreamExt`.
    pub async fn next_batch(&mut self) -> Result<Option<Batch<T>>> {
        self.0.next().await.transpose()
    }
}

impl<T> Stream for Reader<T> {
    type Item = Result<Batch<T>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl<T> FusedStream for Reader<T> {
    fn is_terminated(&self) -> bool {
        self.0.is_terminated()
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}
