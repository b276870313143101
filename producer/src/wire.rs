//! The protocol's headers: their names, and what a response says through them.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue, header::RETRY_AFTER};
use jiff::{SignedDuration, civil::DateTime, fmt::temporal::Pieces};

use crate::{Durability, Error, Offset, Result};

pub const CLOSED: HeaderName = HeaderName::from_static("stream-closed");
pub const CLOSE_REASON: HeaderName = HeaderName::from_static("stream-close-reason");
pub const CREATE: HeaderName = HeaderName::from_static("stream-create");
pub const CURSOR: HeaderName = HeaderName::from_static("stream-cursor");
pub const DURABILITY: HeaderName = HeaderName::from_static("stream-durability");
pub const EXPIRES_AT: HeaderName = HeaderName::from_static("stream-expires-at");
pub const FIRST_MESSAGE: HeaderName = HeaderName::from_static("stream-first-message");
pub const FIRST_OFFSET: HeaderName = HeaderName::from_static("stream-first-offset");
pub const FORKED_FROM: HeaderName = HeaderName::from_static("stream-forked-from");
pub const FORK_SOURCE: HeaderName = HeaderName::from_static("stream-fork-source");
pub const FORK_OFFSET: HeaderName = HeaderName::from_static("stream-fork-offset");
pub const FORK_SUB_OFFSET: HeaderName = HeaderName::from_static("stream-fork-sub-offset");
pub const GAP: HeaderName = HeaderName::from_static("stream-gap");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const IDLE_CLOSE: HeaderName = HeaderName::from_static("stream-idle-close");
pub const NEXT_OFFSET: HeaderName = HeaderName::from_static("stream-next-offset");
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
pub const SSE_ENCODING: HeaderName = HeaderName::from_static("stream-sse-data-encoding");
pub const START_OFFSET: HeaderName = HeaderName::from_static("stream-start-offset");
pub const STREAM_SEQ: HeaderName = HeaderName::from_static("stream-seq");
pub const TRIM_BEFORE: HeaderName = HeaderName::from_static("stream-trim-before");
pub const TTL: HeaderName = HeaderName::from_static("stream-ttl");
pub const UP_TO_DATE: HeaderName = HeaderName::from_static("stream-up-to-date");
pub const PRODUCER_ID: HeaderName = HeaderName::from_static("producer-id");
pub const PRODUCER_EPOCH: HeaderName = HeaderName::from_static("producer-epoch");
pub const PRODUCER_SEQ: HeaderName = HeaderName::from_static("producer-seq");
pub const EXPECTED_SEQ: HeaderName = HeaderName::from_static("producer-expected-seq");
pub const MAX_AGE: HeaderName = HeaderName::from_static("producer-max-age");

pub const TRUE: HeaderValue = HeaderValue::from_static("true");

/// The largest epoch or seq that the protocol allows.
pub const MAX_NUMBER: u64 = (1 << 53) - 1;

/// What the headers of a response say about the stream and the producer.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub next_offset: Option<Offset>,
    pub start_offset: Option<Offset>,
    pub closed: bool,
    pub close_reason: Option<String>,
    pub durability: Option<Durability>,
    pub epoch: Option<u64>,
    /// The highest seq stored in `epoch`.
    pub highest_seq: Option<u64>,
    pub expected_seq: Option<u64>,
    /// The server does not know the producer, and forgets those that are idle for this long.
    pub max_age: Option<Duration>,
    pub retry_after: Option<Duration>,
}

impl Facts {
    pub fn of(headers: &HeaderMap) -> Self {
        let number = |name| text(headers, name)?.parse().ok().filter(|number| *number <= MAX_NUMBER);
        Self {
            next_offset: text(headers, NEXT_OFFSET).map(Offset::from),
            start_offset: text(headers, START_OFFSET).map(Offset::from),
            closed: flag(headers, CLOSED),
            close_reason: close_reason(headers),
            durability: text(headers, DURABILITY).and_then(|mode| mode.parse().ok()),
            epoch: number(PRODUCER_EPOCH),
            highest_seq: number(PRODUCER_SEQ),
            expected_seq: number(EXPECTED_SEQ),
            max_age: number(MAX_AGE).map(Duration::from_secs),
            retry_after: text(headers, RETRY_AFTER).and_then(retry_after),
        }
    }

    pub fn require_offset(&self) -> Result<Offset> {
        self.next_offset.clone().ok_or_else(|| Error::protocol("the response has no Stream-Next-Offset"))
    }
}

pub fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
}

pub fn flag(headers: &HeaderMap, name: HeaderName) -> bool {
    text(headers, name).is_some_and(|text| text.eq_ignore_ascii_case("true"))
}

pub fn seconds(headers: &HeaderMap, name: HeaderName) -> Option<Duration> {
    text(headers, name)?.parse().ok().map(Duration::from_secs)
}

/// Rounds up, so that nothing happens sooner than was asked.
pub fn seconds_value(duration: Duration) -> HeaderValue {
    duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into()).into()
}

/// Unlike the other headers, it is UTF-8.
fn close_reason(headers: &HeaderMap) -> Option<String> {
    let reason = headers.get(CLOSE_REASON).filter(|reason| !reason.is_empty())?;
    Some(String::from_utf8_lossy(reason.as_bytes()).into_owned())
}

/// Times go through calendar dates, since jiff's timestamps end a day before the year 9999 does.
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// Reads an RFC 3339 time.
pub fn time(text: &str) -> Option<SystemTime> {
    let pieces = Pieces::parse(text).ok()?;
    let zone = SignedDuration::from_secs(pieces.to_numeric_offset()?.seconds().into());
    let since_epoch = pieces.date().to_datetime(pieces.time()?).duration_since(EPOCH) - zone;
    SystemTime::UNIX_EPOCH.checked_add(since_epoch.try_into().ok()?)
}

/// `None` after the year 9999.
pub fn time_text(time: SystemTime) -> Option<String> {
    let since_epoch = SignedDuration::system_until(SystemTime::UNIX_EPOCH, time).ok()?;
    Some(format!("{}Z", EPOCH.checked_add(since_epoch).ok()?))
}

pub fn set_durability(headers: &mut HeaderMap, durability: Option<Durability>) {
    if let Some(durability) = durability {
        headers.insert(DURABILITY, HeaderValue::from_static(durability.as_str()));
    }
}

pub fn set_producer(headers: &mut HeaderMap, id: HeaderValue, epoch: u64, seq: u64) {
    headers.insert(PRODUCER_ID, id);
    headers.insert(PRODUCER_EPOCH, epoch.into());
    headers.insert(PRODUCER_SEQ, seq.into());
}

pub fn set_closed(headers: &mut HeaderMap, reason: Option<HeaderValue>) {
    headers.insert(CLOSED, TRUE);
    headers.extend(reason.map(|reason| (CLOSE_REASON, reason)));
}

pub fn reason_value(reason: &str) -> Result<HeaderValue> {
    utf8_value("the close reason", reason)
}

/// Unlike [`value`], it takes any UTF-8, but no tab.
pub fn utf8_value(what: &str, text: &str) -> Result<HeaderValue> {
    let is_valid = !text.is_empty() && text.trim() == text && !text.contains(char::is_control);
    HeaderValue::from_bytes(text.as_bytes()).ok().filter(|_| is_valid).ok_or_else(|| {
        Error::invalid_input(format!("{what} is empty, has spaces at an end, or has a control character"))
    })
}

/// Makes a header value of the caller's text. HTTP would drop spaces at its ends, and so change it.
pub fn value(what: &str, text: &str) -> Result<HeaderValue> {
    HeaderValue::from_str(text).ok().filter(|_| !text.is_empty() && text.trim() == text).ok_or_else(|| {
        Error::invalid_input(format!("{what} is empty, has spaces at an end, or has a control character"))
    })
}

/// Reads seconds, or an HTTP date.
fn retry_after(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
    SystemTime::try_from(date).ok()?.duration_since(SystemTime::now()).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(retry_after("7"), Some(Duration::from_secs(7)));
        assert!(retry_after("Fri, 01 Jan 2100 00:00:00 GMT").unwrap() > Duration::from_secs(86_400));
        for useless in ["Sun, 06 Nov 1994 08:49:37 GMT", "-1", "soon"] {
            assert_eq!(retry_after(useless), None);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_number_is_read_only_within_the_protocols_range(number in prop_oneof![0..9u64, MAX_NUMBER - 2..MAX_NUMBER + 2, any::<u64>()], tail in "(x|\\.0)?") {
            let value = HeaderValue::try_from(format!("{number}{tail}")).unwrap();
            let facts = Facts::of(&HeaderMap::from_iter([(PRODUCER_SEQ, value.clone()), (RETRY_AFTER, value)]));
            prop_assert_eq!(facts.highest_seq, (tail.is_empty() && number <= MAX_NUMBER).then_some(number));
            prop_assert_eq!(facts.retry_after, tail.is_empty().then(|| Duration::from_secs(number)));
        }
    }
}
