//! Finds out what became of the stream while the producer sends nothing.

use std::time::Duration;

use http::{HeaderValue, Method};

use crate::{Error, ErrorKind, StreamHandle, wire};

/// The pause between an answer of any kind and the next check.
pub const INTERVAL: Duration = Duration::from_millis(500);

/// A refusal is unlikely to pass soon, but a token may be renewed.
const INTERVAL_AFTER_REFUSAL: Duration = Duration::from_secs(10);

pub enum Finding {
    Stopped(Error),
    AskAgainIn(Duration),
}

/// `epoch` is `None` until the producer has stored a batch.
pub async fn check(stream: &StreamHandle, id: &HeaderValue, epoch: Option<u64>) -> Finding {
    let mut request = stream.request(Method::HEAD);
    request.headers.insert(wire::PRODUCER_ID, id.clone());
    let stopped = |kind, facts| Finding::Stopped(Error::from_facts(kind, facts).at(&stream.url));
    match stream.transport.send(&request).await.map(|response| response.facts()) {
        Ok(facts) if epoch.is_some() && facts.epoch > epoch => stopped(ErrorKind::Fenced, facts),
        Ok(facts) if facts.closed => stopped(ErrorKind::StreamClosed, facts),
        Ok(_) => Finding::AskAgainIn(INTERVAL),
        // The answer to a HEAD has no body, so a gateway's 404 looks like a deleted stream. The next batch will tell.
        Err(error) if error.kind() == ErrorKind::NotFound => Finding::AskAgainIn(INTERVAL),
        Err(error) if error.is_temporary() => {
            Finding::AskAgainIn(INTERVAL.max(error.retry_after().unwrap_or_default()))
        }
        // Writing may be allowed all the same, so this must not stop the producer.
        Err(error) => {
            tracing::warn!(%error, "an idle producer cannot find out whether its stream is closed");
            Finding::AskAgainIn(INTERVAL_AFTER_REFUSAL)
        }
    }
}
