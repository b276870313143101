//! What a GET asks for, parsed from its query and headers.

use std::{sync::Arc, time::SystemTime};

use tokio::time::Instant;

use super::call::Call;
use crate::{
    http::{
        app::App,
        error::ApiError,
        headers::LAST_EVENT_ID,
        query::{Query, invalid},
    },
    model::{Filter, Format, Micros, Position, Refusal, Start, cursor, micros, rfc3339},
    streams::PageLimits,
};

/// The parameters that name a part of a stream.
pub const SELECTORS: [&str; 8] =
    ["offset", "last", "before", "from-message", "from-byte", "since", "match", "limit"];
/// Keeps `Stream-Commit-Times` well within the 4 KiB of headers that nginx takes by default.
const MAX_TIMES: i64 = 50;

/// Where a page begins whose end is given.
#[derive(Clone, Copy)]
pub enum Backwards {
    Messages(i64),
    FromByte(Position),
}

pub struct ReadOptions {
    pub start: Start,
    /// If given, the page ends at `start`.
    pub backwards: Option<Backwards>,
    /// How many of the page's commits are to be named.
    pub times: Option<usize>,
    pub filter: Option<Arc<Filter>>,
    pub is_live: bool,
    pub is_sse: bool,
    /// The start came from a browser's `EventSource` as it reconnected.
    pub is_reconnect: bool,
    pub base64: bool,
    /// The cursor to answer with.
    pub cursor: u64,
    max_messages: Option<i64>,
    max_bytes: Option<i64>,
    /// When the caller's token runs out.
    pub expires_at: Option<Instant>,
}

impl ReadOptions {
    pub fn of(call: &Call<'_>) -> Result<Self, ApiError> {
        let query = Query::of(&call.request.uri);
        let (is_live, is_sse) = match query.text("live")? {
            None => (false, false),
            Some("long-poll") => (true, false),
            Some("sse") => (true, true),
            Some(_) => return Err(invalid("live must be long-poll or sse")),
        };
        let base64 = match query.text("encoding")?.filter(|_| is_sse) {
            None => false,
            Some("base64") => true,
            Some(_) => return Err(invalid("encoding can only be base64")),
        };
        let resumed = if is_sse { call.fields().start(&LAST_EVENT_ID)? } else { None };
        let (start, backwards) = match (start(&query)?, query.text("before")?) {
            (start, None) => (resumed.or(start), None),
            (_, Some(_)) if is_live => return Err(invalid("before cannot be used with live")),
            (Some(Start::Last(count)), Some(before)) => {
                (Some(Start::parse(before)?), Some(Backwards::Messages(count)))
            }
            (Some(Start::Byte(position)), Some(before)) => {
                (Some(Start::parse(before)?), Some(Backwards::FromByte(position)))
            }
            (_, Some(_)) => {
                return Err(invalid("before needs last or from-byte, which says how much to read"));
            }
        };
        let filter = filter(&query, call.app.config.limits.max_header_bytes)?;
        let times = match query.number("times", 1)? {
            Some(_) if is_live || filter.is_some() => {
                return Err(invalid("times cannot be used with live or match"));
            }
            Some(times) if times > MAX_TIMES => {
                return Err(invalid(format_args!("times can be at most {MAX_TIMES}")));
            }
            times => times.map(|times| times as usize),
        };
        let start = start.or((!is_live).then_some(Start::Beginning));
        // A cursor only tells caches apart, so one that makes no sense is no reason to refuse.
        let echoed = query.text("cursor").ok().flatten().and_then(|cursor| cursor.parse().ok());
        let expires_in = call.caller.expires_in().filter(|_| !call.app.is_public(&call.path));
        Ok(Self {
            start: start.ok_or(Refusal::InvalidOffset(
                "a live read needs an offset: -1, now, or one from the server",
            ))?,
            backwards,
            times,
            filter,
            is_live,
            is_sse,
            is_reconnect: resumed.is_some(),
            base64,
            cursor: cursor::next(wall_clock(), echoed),
            max_messages: query.number("limit", 1)?,
            max_bytes: query.number("max-bytes", 1)?,
            expires_at: expires_in.map(|left| Instant::now() + left),
        })
    }

    pub fn limits(&self, app: &App, format: Format) -> Result<PageLimits, Refusal> {
        let given = [
            (self.max_messages.is_some(), "limit"),
            (matches!(self.backwards, Some(Backwards::Messages(_))), "last"),
            (self.filter.is_some(), "match"),
        ];
        if let Some((_, name)) = given.into_iter().find(|(is_given, _)| *is_given && format != Format::Json) {
            return Err(Refusal::NeedsJson(name));
        }
        let (bytes, messages) = (app.config.limits.page_bytes as i64, app.config.limits.page_messages as i64);
        Ok(PageLimits {
            // An array is one byte longer than its stored messages.
            bytes: self.max_bytes.map_or(bytes, |asked| asked.min(bytes)) - i64::from(format == Format::Json),
            messages: self.max_messages.map_or(messages, |asked| asked.min(messages)),
            hold_unfinished: self.is_sse && !self.base64,
        })
    }

    /// Never behind the one that the read began with.
    pub fn current_cursor(&self) -> u64 {
        self.cursor.max(cursor::current(wall_clock()))
    }
}

fn start(query: &Query) -> Result<Option<Start>, ApiError> {
    let time = |text: &str| {
        // In a query, a plus sign that is not percent-encoded stands for a space.
        let with_plus = text.rsplit_once(' ').map(|(time, zone)| format!("{time}+{zone}"));
        let time = rfc3339::parse(text).or_else(|| rfc3339::parse(&with_plus?));
        time.ok_or_else(|| invalid("since must be an RFC 3339 time, such as 2030-01-31T12:00:00Z"))
    };
    let starts = [
        query.text("offset")?.map(Start::parse).transpose()?,
        query.number("last", 0)?.map(Start::Last),
        query.number("from-message", 0)?.map(Start::Message),
        query.number("from-byte", 0)?.map(Start::Byte),
        query.text("since")?.map(time).transpose()?.map(Start::Since),
    ];
    let mut starts = starts.into_iter().flatten();
    match (starts.next(), starts.next()) {
        (start, None) => Ok(start),
        _ => Err(invalid(
            "last, from-message, from-byte and since take the place of offset; give only one of them",
        )),
    }
}

fn filter(query: &Query, max_bytes: usize) -> Result<Option<Arc<Filter>>, ApiError> {
    let Some(text) = query.text("match")? else { return Ok(None) };
    if text.len() > max_bytes {
        return Err(invalid(format_args!("match is longer than {max_bytes} bytes")));
    }
    let wrong = |error| {
        invalid(format_args!(r#"match must be a JSON object, such as {{"name":"approval"}}: {error}"#))
    };
    Ok(Some(Arc::new(Filter::parse(text).map_err(wrong)?)))
}

fn wall_clock() -> Micros {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}
