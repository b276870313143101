//! The protocol's headers: their names, and how their values are written. `fields` parses them.

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header};

use crate::model::{Format, Head, Lifetime, Mode, Offset, ProducerState, rfc3339};

const fn name(name: &'static str) -> HeaderName {
    HeaderName::from_static(name)
}

pub const NEXT_OFFSET: HeaderName = name("stream-next-offset");
pub const START_OFFSET: HeaderName = name("stream-start-offset");
pub const FIRST_OFFSET: HeaderName = name("stream-first-offset");
pub const FIRST_MESSAGE: HeaderName = name("stream-first-message");
pub const NEXT_MESSAGE: HeaderName = name("stream-next-message");
pub const COMMIT_TIMES: HeaderName = name("stream-commit-times");
pub const ID: HeaderName = name("stream-id");
pub const IF_ID: HeaderName = name("stream-if-id");
pub const UP_TO_DATE: HeaderName = name("stream-up-to-date");
pub const CLOSED: HeaderName = name("stream-closed");
pub const CLOSE_REASON: HeaderName = name("stream-close-reason");
pub const IDLE_CLOSE: HeaderName = name("stream-idle-close");
pub const CREATE: HeaderName = name("stream-create");
pub const TRIM_BEFORE: HeaderName = name("stream-trim-before");
pub const CURSOR: HeaderName = name("stream-cursor");
pub const GAP: HeaderName = name("stream-gap");
pub const DURABILITY: HeaderName = name("stream-durability");
pub const SEQ: HeaderName = name("stream-seq");
pub const TTL: HeaderName = name("stream-ttl");
pub const EXPIRES_AT: HeaderName = name("stream-expires-at");
pub const FORKED_FROM: HeaderName = name("stream-forked-from");
/// Has a name of its own, since the official suite forbids `Stream-Forked-From` in a response.
pub const FORK_SOURCE: HeaderName = name("stream-fork-source");
pub const FORK_OFFSET: HeaderName = name("stream-fork-offset");
pub const FORK_SUB_OFFSET: HeaderName = name("stream-fork-sub-offset");
pub const SSE_DATA_ENCODING: HeaderName = name("stream-sse-data-encoding");
pub const PRODUCER_ID: HeaderName = name("producer-id");
pub const PRODUCER_EPOCH: HeaderName = name("producer-epoch");
pub const PRODUCER_SEQ: HeaderName = name("producer-seq");
pub const PRODUCER_EXPECTED_SEQ: HeaderName = name("producer-expected-seq");
pub const PRODUCER_RECEIVED_SEQ: HeaderName = name("producer-received-seq");
pub const PRODUCER_MAX_AGE: HeaderName = name("producer-max-age");
pub const IDEMPOTENCY_KEY: HeaderName = name("idempotency-key");
pub const REPLAYED: HeaderName = name("idempotent-replayed");
pub const LAST_EVENT_ID: HeaderName = name("last-event-id");
pub const REQUEST_ID: HeaderName = name("x-request-id");
pub const RESOURCE_POLICY: HeaderName = name("cross-origin-resource-policy");

pub const TRUE: HeaderValue = HeaderValue::from_static("true");
pub const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");

/// For text that this server made or has checked, which has no control character.
pub fn value(text: impl AsRef<[u8]>) -> HeaderValue {
    HeaderValue::from_bytes(text.as_ref()).unwrap_or(HeaderValue::from_static(""))
}

pub fn offset(offset: Offset) -> HeaderValue {
    value(offset.to_ascii())
}

pub fn mode(mode: Mode) -> HeaderValue {
    HeaderValue::from_static(mode.as_str())
}

/// What every response says that tells of a close.
pub fn closed(reason: Option<&str>) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    std::iter::once((CLOSED, TRUE)).chain(reason.map(|reason| (CLOSE_REASON, value(reason))))
}

pub fn producer(state: ProducerState) -> [(HeaderName, HeaderValue); 2] {
    [(PRODUCER_EPOCH, state.epoch.into()), (PRODUCER_SEQ, state.seq.into())]
}

/// What PUT and HEAD say about a stream.
pub fn describe(head: &Head, headers: &mut HeaderMap) {
    headers.insert(header::CONTENT_TYPE, value(head.spec.content_type.as_str()));
    headers.insert(NEXT_OFFSET, offset(head.tail_offset()));
    headers.extend((head.format() == Format::Json).then(|| (NEXT_MESSAGE, head.tail.messages.into())));
    headers.insert(ID, head.id().into());
    headers.insert(DURABILITY, mode(head.spec.mode));
    headers.insert(header::CACHE_CONTROL, NO_STORE);
    if head.closed {
        headers.extend(closed(head.close_reason.as_deref()));
    }
    headers.extend(head.spec.idle_close.map(|seconds| (IDLE_CLOSE, seconds.into())));
    headers.extend((head.start.position > 0).then(|| (START_OFFSET, offset(head.offset(head.start)))));
    headers.extend(head.spec.lifetime.map(|lifetime| match lifetime {
        Lifetime::Idle(seconds) => (TTL, seconds.into()),
        Lifetime::Until(time) => (EXPIRES_AT, value(rfc3339::format(time))),
    }));
}

/// Clients send a header that has no value to mean that it is not set. The protocol makes one exception: an
/// empty `Producer-Id` is an error.
pub fn remove_empty(headers: &mut HeaderMap) {
    let is_empty = |(name, value): &(&HeaderName, &HeaderValue)| {
        value.as_bytes().trim_ascii().is_empty() && *name != PRODUCER_ID
    };
    if headers.iter().any(|header| is_empty(&header)) {
        let kept = headers.iter().filter(|header| !is_empty(header));
        *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}

/// HTTP/2 has the host in the URI.
pub fn host<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Option<&'a str> {
    uri.authority().map(|authority| authority.as_str()).or_else(|| headers.get(header::HOST)?.to_str().ok())
}
