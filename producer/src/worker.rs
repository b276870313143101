use std::{fmt, time::Duration};

use bytes::Bytes;
use http::{
    HeaderValue, Method,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use url::Url;

use crate::{Client, Error, ErrorKind, Offset, Read, ReadMode, Reader, Result, transport::Request};

const MAX_BATCH_BYTES: u64 = 1 << 20;
/// How often to claim while the wake stream is missing or closed.
const POLL: Duration = Duration::from_secs(1);

/// Processes a pull-wake subscription, in competition with any number of other workers.
///
/// It waits on the wake stream, claims the subscription, reads each stream with pending work from its
/// cursor, and acknowledges each batch once the handler has returned. Meanwhile it keeps the lease alive.
/// Every durable message reaches some worker's handler at least once, in order within its stream.
#[derive(Clone)]
#[must_use = "nothing is sent until it is run"]
pub struct Worker {
    client: Client,
    url: Url,
    subscription: String,
    name: String,
}

/// A batch for a [`Worker`]'s handler.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work<T> {
    /// The path of the stream that it comes from.
    pub stream: String,
    /// The messages or the bytes. Never empty.
    pub data: T,
    /// Where the batch ends, and where the cursor will be.
    pub offset: Offset,
    /// Higher for each later holder of the lease, so other systems can use it to fence an earlier one.
    pub generation: u64,
}

#[derive(Deserialize)]
struct Claim {
    wake_id: String,
    generation: u64,
    token: String,
    streams: Vec<Cursor>,
    lease_ttl_ms: u32,
}

#[derive(Deserialize)]
struct Cursor {
    path: String,
    acked_offset: Offset,
    tail_offset: Offset,
    has_pending: bool,
}

/// How a stream's batches are decoded, and whether one holds nothing.
struct Decoder<T>(fn(Read) -> Reader<T>, fn(&T) -> bool);

impl Worker {
    pub(crate) fn new(client: Client, url: Url, subscription: String, name: String) -> Self {
        Self { client, url, subscription, name }
    }

    /// Hands the messages of JSON streams to `handler`, until an error ends it.
    ///
    /// That is the handler's own error, a permanent one, or one that has outlasted the
    /// [`RetryPolicy`](crate::RetryPolicy). The lease is then released, and the batch stays pending.
    /// A stream that cannot be decoded ends it only after the wake's other streams have been served.
    ///
    /// If the lease is lost, the handler's future is dropped and the worker waits for the next wake. The
    /// heartbeat shares a task with the handler, which therefore must not block. Dropping this future stops
    /// the worker, and another takes over when the lease has run out.
    pub async fn run_json<T, E, F>(&self, handler: impl FnMut(Work<Vec<T>>) -> F) -> E
    where
        T: DeserializeOwned + Send + 'static,
        E: From<Error>,
        F: Future<Output = Result<(), E>>,
    {
        let Err(error) = self.run(Decoder(Read::json, Vec::is_empty), handler).await;
        error
    }

    /// Like [`run_json`](Self::run_json), for streams of any type. JSON comes as one array of messages.
    pub async fn run_bytes<E, F>(&self, handler: impl FnMut(Work<Bytes>) -> F) -> E
    where
        E: From<Error>,
        F: Future<Output = Result<(), E>>,
    {
        let Err(error) = self.run(Decoder(Read::bytes, Bytes::is_empty), handler).await;
        error
    }

    async fn run<T, E: From<Error>, F: Future<Output = Result<(), E>>>(
        &self,
        decoder: Decoder<T>,
        mut handler: impl FnMut(Work<T>) -> F,
    ) -> Result<std::convert::Infallible, E> {
        let described: Value = self.client.transport.json(&Request::new(Method::GET, &self.url)).await?;
        let wake_stream = described["wake_stream"].as_str();
        let wake_stream =
            wake_stream.ok_or_else(|| Error::invalid_input("the subscription is not a pull-wake"))?;
        let wakes = self.client.stream(wake_stream)?;
        loop {
            // Before the claim, so that no wake after it can be missed.
            let tail = unless_gone(wakes.head().await)?.map(|info| info.next_offset);
            if let Some(claim) = self.claim().await? {
                let worked = tokio::select! {
                    worked = self.work(&claim, &decoder, &mut handler) => worked,
                    lost = self.keep_alive(&claim) => lost.map_err(E::from),
                };
                // Without retries: an unreleased lease runs out by itself.
                self.client.transport.send(&self.report(&claim, "release", None)?).await.ok();
                worked?;
            } else if let Some(tail) = tail {
                self.wait(wakes.read().start(tail).mode(ReadMode::LongPoll).json()).await?;
            } else {
                sleep(POLL).await;
            }
        }
    }

    async fn wait(&self, mut events: Reader<Vec<Value>>) -> Result<()> {
        while let Some(batch) = unless_gone(events.next_batch().await)?.flatten() {
            if batch.data.iter().any(|event| event["subscription_id"] == self.subscription) {
                return Ok(());
            }
        }
        sleep(POLL).await;
        Ok(())
    }

    async fn claim(&self) -> Result<Option<Claim>> {
        match self.client.transport.json(&self.post("claim", &json!({ "worker": self.name }))).await {
            Err(error) if error.status() == Some(409) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Ends early, and without an error, if the lease is lost.
    async fn work<T, E: From<Error>, F: Future<Output = Result<(), E>>>(
        &self,
        claim: &Claim,
        Decoder(decode, is_empty): &Decoder<T>,
        handler: &mut impl FnMut(Work<T>) -> F,
    ) -> Result<(), E> {
        let mut undecodable = None;
        for cursor in claim.streams.iter().filter(|cursor| cursor.has_pending) {
            let read = self.client.stream(&cursor.path)?.read().start(cursor.acked_offset.clone());
            let mut reader = decode(read.max_bytes(MAX_BATCH_BYTES));
            loop {
                // After a delete or a trim, the next wake has a cursor that fits.
                let batch = match unless_gone(reader.next_batch().await) {
                    // It stays first in every wake, so stopping here would starve the other streams.
                    Err(error)
                        if matches!(error.kind(), ErrorKind::Decode | ErrorKind::ContentTypeMismatch) =>
                    {
                        undecodable.get_or_insert(error);
                        None
                    }
                    batch => batch?.flatten(),
                };
                let Some(batch) = batch else { break };
                let (stream, offset) = (cursor.path.clone(), batch.offset);
                if !is_empty(&batch.data) {
                    let generation = claim.generation;
                    handler(Work { stream, data: batch.data, offset: offset.clone(), generation }).await?;
                }
                let ack = self.report(claim, "ack", Some((&cursor.path, &offset)))?;
                match self.client.transport.send_idempotent(&ack).await {
                    Err(error) if error.code() == Some("STREAM_NOT_LINKED") => break,
                    Err(error) if is_lost(&error) => return Ok(()),
                    Err(error) => return Err(error.into()),
                    // What came later waits, so that a busy stream cannot starve the others.
                    Ok(_) if offset >= cursor.tail_offset => break,
                    Ok(_) => {}
                }
            }
        }
        undecodable.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Returns once the lease is lost, or has gone unconfirmed for so long that it must be.
    async fn keep_alive(&self, claim: &Claim) -> Result<()> {
        let lease = Duration::from_millis(claim.lease_ttl_ms.into());
        let heartbeat = self.report(claim, "ack", None)?;
        let mut confirmed = Instant::now();
        loop {
            sleep_until(confirmed + lease / 3).await;
            let sent = Instant::now();
            match timeout_at(confirmed + lease, self.client.transport.send_idempotent(&heartbeat)).await {
                Ok(Ok(_)) => confirmed = sent,
                Ok(Err(error)) if !is_lost(&error) => return Err(error),
                _ => return Ok(()),
            }
        }
    }

    fn report(&self, claim: &Claim, action: &str, ack: Option<(&str, &Offset)>) -> Result<Request> {
        let mut body = json!({ "wake_id": claim.wake_id, "generation": claim.generation });
        if let Some((stream, offset)) = ack {
            body["acks"] = json!([{ "stream": stream, "offset": offset }]);
        }
        let mut token = HeaderValue::try_from(format!("Bearer {}", claim.token))
            .map_err(|_| Error::protocol("the claim's token does not fit in a header"))?;
        token.set_sensitive(true);
        let mut request = self.post(action, &body);
        request.headers.insert(AUTHORIZATION, token);
        Ok(request)
    }

    fn post(&self, action: &str, body: &Value) -> Request {
        let mut request = Request::new(Method::POST, &self.url);
        request.url.set_path(&format!("{}/{action}", self.url.path()));
        request.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request.body = body.to_string().into();
        request
    }
}

/// Fenced, or the subscription was deleted or replaced, which the next claim will tell.
fn is_lost(error: &Error) -> bool {
    matches!(error.status(), Some(404 | 409)) || error.code() == Some("UNAUTHORIZED")
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::OffsetGone) => Ok(None),
        result => result.map(Some),
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("subscription", &self.subscription)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
