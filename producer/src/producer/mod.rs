mod batcher;
mod builder;
mod driver;
mod idle_check;
mod machine;
#[cfg(test)]
mod simulation;
mod ticket;

use std::{fmt, sync::Arc};

pub use builder::ProducerBuilder;
use driver::Shared;
use http::HeaderValue;
use serde::Serialize;
pub use ticket::{Ack, Progress, Ticket};
use tokio::sync::{SemaphorePermit, TryAcquireError};

use crate::{Error, ErrorKind, Message, Outcome, Result, message::Framing, wire};

/// Stands for a message's bookkeeping, so that tiny messages cannot hold much more memory than the buffer.
const MESSAGE_OVERHEAD: usize = 64;

/// Writes to one stream. Each message is stored exactly once and in order, or its [`Ticket`] says
/// truthfully that it was not stored, or that this is unknown.
///
/// The first failure that cannot be retried stops the producer for good, so that no message is stored
/// after one that was lost. Build a new one to go on.
///
/// Clones are cheap and feed the same sequence. When the last is dropped, what is buffered is still
/// delivered and tickets still resolve, for as long as the runtime runs. Call [`close`](Self::close) before
/// the program exits.
#[derive(Clone)]
pub struct Producer(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    id: String,
    framing: Framing,
    max_message_bytes: usize,
    max_json_depth: usize,
    buffer_bytes: usize,
}

impl Producer {
    /// Buffers `message`, waiting only for room. Await the ticket to learn its fate.
    ///
    /// An error here means that the message was not taken. An invalid or oversized one harms nothing else.
    ///
    /// Cancel safe: if the call is dropped before it returns, the message was not taken.
    pub async fn append(&self, message: Message) -> Result<Ticket> {
        let room = self.0.shared.room.acquire_many(self.room_for(&message)?).await;
        self.push(&message, room.ok())
    }

    /// Serialises `value` now, and [appends](Self::append) it as one message.
    pub fn append_json<'a, T: Serialize + ?Sized>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<Ticket>> + Send + use<'a, T> {
        let message = Message::json(value);
        async move { self.append(message?).await }
    }

    /// Like [`append`](Self::append), but gives [`ErrorKind::BufferFull`] where that would wait.
    pub fn try_append(&self, message: Message) -> Result<Ticket> {
        match self.0.shared.room.try_acquire_many(self.room_for(&message)?) {
            Err(TryAcquireError::NoPermits) => Err(Error::new(ErrorKind::BufferFull, "")),
            room => self.push(&message, room.ok()),
        }
    }

    /// Sends what is buffered, and returns when every message taken before the call is acknowledged.
    ///
    /// The error's outcome is unknown if that of any message is; [`progress`](Self::progress) has the counts.
    ///
    /// Cancel safe: delivery goes on.
    pub async fn flush(&self) -> Result<()> {
        let newest = {
            let mut state = self.0.shared.lock();
            state.machine.batcher.flush();
            state.ledger.newest()
        };
        self.0.shared.wake.notify_one();
        match newest {
            Some(ticket) => self.wait_for_all(ticket).await.map(drop),
            None => Ok(()),
        }
    }

    /// Takes no more messages, from any clone, and [flushes](Self::flush). The stream stays open.
    ///
    /// Cancel safe: delivery goes on, and the call can be repeated.
    pub async fn close(&self) -> Result<()> {
        self.0.shared.close(&mut self.0.shared.lock());
        self.flush().await
    }

    /// Closes the producer and then the stream, storing `last` in the same step, exactly once.
    ///
    /// The stream is closed only after all earlier messages are stored. Without a last message, a stream
    /// that somebody else has closed counts as success. An error is reported as by [`flush`](Self::flush).
    ///
    /// Cancel safe: the close goes on, and the same call again gives its result.
    pub async fn close_stream(&self, last: Option<Message>) -> Result<Ack> {
        self.send_close(last, None).await
    }

    /// Like [`close_stream`](Self::close_stream), and tells readers and writers why. The reason of the
    /// stream's first close stays. A Tailwater extension.
    pub async fn close_stream_with_reason(
        &self,
        last: Option<Message>,
        reason: impl AsRef<str>,
    ) -> Result<Ack> {
        self.send_close(last, Some(wire::reason_value(reason.as_ref())?)).await
    }

    /// Waits until the producer can take no more messages, and says why. Use it to stop the work that feeds it.
    ///
    /// | Kind | Cause |
    /// |---|---|
    /// | [`StreamClosed`](ErrorKind::StreamClosed) | anyone closed the stream; see [`Error::close_reason`] |
    /// | [`Fenced`](ErrorKind::Fenced) | a newer producer took the id |
    /// | [`NotFound`](ErrorKind::NotFound) | a batch found the stream deleted or expired |
    /// | [`ProducerClosed`](ErrorKind::ProducerClosed) | [`close`](Self::close) has finished |
    /// | any other | the failure that stopped it |
    ///
    /// While the producer writes, its answers tell it. While it is idle and this is awaited, it asks the server
    /// twice a second, however many wait. If that fails, it goes on asking. Only Tailwater reports fencing
    /// to an idle producer, and answers one whose token may not read.
    ///
    /// The fate of messages is told by their tickets and by [`flush`](Self::flush), not by this error.
    ///
    /// Cancel safe, and cheap enough to call anew in each round of a `select!`.
    pub async fn stopped(&self) -> Error {
        let shared = &self.0.shared;
        let mut stop = shared.stop.subscribe();
        shared.wake.notify_one();
        let cause = stop.wait_for(Option::is_some).await;
        cause.ok().and_then(|cause| cause.clone()).unwrap_or_else(ticket::abandoned)
    }

    async fn send_close(&self, last: Option<Message>, reason: Option<HeaderValue>) -> Result<Ack> {
        let only_closes = last.is_none();
        last.as_ref().map(|message| self.room_for(message)).transpose()?;
        let ticket = {
            let shared = &self.0.shared;
            let mut state = shared.lock();
            match (&state.stream_close, state.refusal()) {
                (Some((sent, ticket)), _) if last.is_none() || last == *sent => Ok(ticket.clone()),
                (_, Some(refusal)) => Err(refusal),
                (_, None) => {
                    let placed = state.machine.batcher.push_close(last.as_ref());
                    let ticket = state.ledger.record(placed.seq, last.is_some().into(), 0);
                    state.stream_close = Some((last, ticket.clone()));
                    state.close_reason = reason;
                    shared.close(&mut state);
                    Ok(ticket)
                }
            }
        };
        match ticket {
            Ok(ticket) => self.wait_for_all(ticket).await,
            Err(refusal) if only_closes && refusal.kind() == ErrorKind::StreamClosed => {
                self.flush().await.map(|()| Ack { offset: refusal.next_offset().cloned() })
            }
            Err(refusal) => self.flush().await.and(Err(refusal)),
        }
    }

    /// How many messages are stored, unknown, not stored and pending.
    pub fn progress(&self) -> Progress {
        self.0.shared.lock().ledger.progress
    }

    /// The epoch in use. It is `None` before the first batch, and final once that is acknowledged.
    pub fn epoch(&self) -> Option<u64> {
        self.0.shared.lock().machine.epoch()
    }

    /// Checks the message, and returns how much of the buffer it needs.
    fn room_for(&self, message: &Message) -> Result<u32> {
        let (len, limit) = (message.data.len(), self.0.max_message_bytes);
        if len > limit {
            let reason = format!("the message has {len} bytes, and the limit is {limit}");
            return Err(Error::new(ErrorKind::TooLarge, reason));
        }
        message.check(self.0.framing)?;
        if self.0.framing == Framing::JsonArray {
            message.check_depth(self.0.max_json_depth)?;
        }
        Ok(u32::try_from((len + MESSAGE_OVERHEAD).min(self.0.buffer_bytes)).unwrap_or(u32::MAX))
    }

    /// `room` is `None` if the buffer is closed, which happens only once there is a refusal.
    fn push(&self, message: &Message, room: Option<SemaphorePermit<'_>>) -> Result<Ticket> {
        let shared = &self.0.shared;
        let mut state = shared.lock();
        if let Some(refusal) = state.refusal() {
            return Err(refusal);
        }
        let room = room.ok_or_else(|| Error::new(ErrorKind::ProducerClosed, ""))?;
        let placed = state.machine.batcher.push(message, shared.now());
        let ticket = state.ledger.record(placed.seq, 1, room.num_permits());
        // The verdict gives the room back.
        room.forget();
        if placed.hastened {
            shared.wake.notify_one();
        }
        Ok(ticket)
    }

    /// A ticket succeeds only if all before it did, so the newest speaks for them all.
    async fn wait_for_all(&self, newest: Ticket) -> Result<Ack> {
        newest.await.map_err(|error| match self.progress().unknown {
            0 => error,
            _ => error.with_outcome(Outcome::Unknown),
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.close(&mut self.shared.lock());
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("id", &self.0.id)
            .field("epoch", &self.epoch())
            .field("progress", &self.progress())
            .finish()
    }
}
