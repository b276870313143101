//! Parses the values of a request's headers.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header};

use super::{
    error::{ApiError, ErrorCode},
    headers::*,
};
use crate::model::{
    CloseReason, ContentType, Lifetime, Mode, Precondition, Producer, ProducerState, Start, StreamId, rfc3339,
};

/// The largest integer that JavaScript holds exactly, which the protocol takes as its limit.
pub const MAX_NUMBER: i64 = (1 << 53) - 1;

/// Plain decimal digits, with no sign and no leading zero.
pub fn parse_number(text: &str, max: i64) -> Option<i64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit()) && (text == "0" || !text.starts_with('0'));
    text.parse().ok().filter(|number| is_plain && *number <= max)
}

/// An error that begins with the header's name as the protocol spells it.
pub fn invalid(name: &HeaderName, cause: impl Display) -> ApiError {
    let capitalised = |word: &str| match word {
        "ttl" => word.to_ascii_uppercase(),
        _ => word[..1].to_ascii_uppercase() + &word[1..],
    };
    let name = name.as_str().split('-').map(capitalised).collect::<Vec<_>>().join("-");
    ApiError::new(ErrorCode::INVALID_HEADER, format_args!("{name} {cause}"))
}

/// A request's headers.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub map: &'a HeaderMap,
    /// For each value that is stored.
    pub max_bytes: usize,
}

impl<'a> Fields<'a> {
    fn single(self, name: &HeaderName) -> Result<Option<&'a [u8]>, ApiError> {
        let mut values = self.map.get_all(name).into_iter();
        let Some(first) = values.next() else { return Ok(None) };
        if values.any(|other| other != first) {
            return Err(invalid(name, "is given twice, with different values"));
        }
        Ok(Some(first.as_bytes().trim_ascii()))
    }

    pub fn text(self, name: &HeaderName) -> Result<Option<&'a str>, ApiError> {
        self.single(name)?.map(std::str::from_utf8).transpose().map_err(|_| invalid(name, "is not UTF-8"))
    }

    pub fn stored(self, name: &HeaderName) -> Result<Option<&'a [u8]>, ApiError> {
        match self.single(name)? {
            Some([]) => Err(invalid(name, "is empty")),
            Some(value) if value.len() > self.max_bytes => {
                Err(invalid(name, format_args!("is longer than {} bytes", self.max_bytes)))
            }
            value => Ok(value),
        }
    }

    pub fn number(self, name: &HeaderName, max: i64) -> Result<Option<i64>, ApiError> {
        let wrong = || invalid(name, format_args!("must be a whole number from 0 to {max}, in plain digits"));
        self.text(name)?.map(|text| parse_number(text, max).ok_or_else(wrong)).transpose()
    }

    pub fn start(self, name: &HeaderName) -> Result<Option<Start>, ApiError> {
        let wrong = |refusal| ApiError {
            code: ErrorCode::INVALID_OFFSET,
            ..invalid(name, format_args!("is wrong: {refusal}"))
        };
        self.text(name)?.map(Start::parse).transpose().map_err(wrong)
    }

    pub fn content_type(self) -> Result<Option<ContentType>, ApiError> {
        let parse = |value| std::str::from_utf8(value).ok().and_then(ContentType::parse);
        let wrong = || invalid(&header::CONTENT_TYPE, "must be a media type, such as application/json");
        self.stored(&header::CONTENT_TYPE)?.map(|value| parse(value).ok_or_else(wrong)).transpose()
    }

    /// The protocol has any other value ignored.
    pub fn closed(self) -> bool {
        self.map.get(CLOSED).is_some_and(|value| value.as_bytes().trim_ascii().eq_ignore_ascii_case(b"true"))
    }

    pub fn close_reason(self) -> Result<Option<CloseReason>, ApiError> {
        let Some(bytes) = self.stored(&CLOSE_REASON)? else { return Ok(None) };
        match std::str::from_utf8(bytes) {
            _ if !self.closed() => Err(invalid(&CLOSE_REASON, "needs Stream-Closed: true")),
            Ok(reason) if !reason.contains(char::is_control) => Ok(Some(reason.into())),
            _ => Err(invalid(&CLOSE_REASON, "must be UTF-8 without control characters")),
        }
    }

    pub fn idle_close(self) -> Result<Option<i64>, ApiError> {
        match self.number(&IDLE_CLOSE, Lifetime::MAX_SECONDS)? {
            Some(0) => Err(invalid(&IDLE_CLOSE, "must be at least 1 second")),
            seconds => Ok(seconds),
        }
    }

    pub fn creates(self) -> Result<bool, ApiError> {
        let parse = |text: &str| text.to_ascii_lowercase().parse();
        self.text(&CREATE)?.map_or(Ok(false), parse).map_err(|_| invalid(&CREATE, "must be true or false"))
    }

    pub fn mode(self) -> Result<Option<Mode>, ApiError> {
        let parse =
            |name| Mode::named(name).ok_or_else(|| invalid(&DURABILITY, "must be durable or ephemeral"));
        self.text(&DURABILITY)?.map(parse).transpose()
    }

    pub fn stream_seq(self) -> Result<Option<Bytes>, ApiError> {
        Ok(self.stored(&SEQ)?.map(Bytes::copy_from_slice))
    }

    pub fn producer(self) -> Result<Option<Producer>, ApiError> {
        let numbers = (self.number(&PRODUCER_EPOCH, MAX_NUMBER)?, self.number(&PRODUCER_SEQ, MAX_NUMBER)?);
        match (self.stored(&PRODUCER_ID)?, numbers) {
            (None, (None, None)) => Ok(None),
            (Some(id), (Some(epoch), Some(seq))) => {
                Ok(Some(Producer { id: Bytes::copy_from_slice(id), state: ProducerState { epoch, seq } }))
            }
            _ => Err(invalid(&PRODUCER_ID, "must come together with Producer-Epoch and Producer-Seq")),
        }
    }

    pub fn lifetime(self) -> Result<Option<Lifetime>, ApiError> {
        match (self.number(&TTL, Lifetime::MAX_SECONDS)?, self.text(&EXPIRES_AT)?) {
            (Some(_), Some(_)) => Err(invalid(&TTL, "and Stream-Expires-At cannot both be given")),
            (ttl, None) => Ok(ttl.map(Lifetime::Idle)),
            (None, Some(text)) => match rfc3339::parse(text) {
                Some(time) => Ok(Some(Lifetime::Until(time))),
                None => Err(invalid(&EXPIRES_AT, "must be an RFC 3339 time, such as 2030-01-31T12:00:00Z")),
            },
        }
    }

    pub fn if_id(self) -> Result<Option<StreamId>, ApiError> {
        let wrong = || invalid(&IF_ID, "must be a Stream-Id that this server gave");
        self.text(&IF_ID)?.map(|text| parse_number(text, StreamId::MAX).ok_or_else(wrong)).transpose()
    }

    pub fn precondition(self) -> Result<Option<Precondition>, ApiError> {
        // `*` asks only that the stream exist, as every append does.
        let Some(text) = self.text(&header::IF_MATCH)?.filter(|text| *text != "*") else { return Ok(None) };
        let unquoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
        match Start::parse(unquoted) {
            Ok(Start::Beginning) => Ok(Some(Precondition::Empty)),
            Ok(Start::At(offset)) => Ok(Some(Precondition::EndsAt(offset))),
            _ => Err(invalid(
                &header::IF_MATCH,
                "must be one offset from Stream-Next-Offset, or -1 for an empty stream",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_number_is_accepted_in_its_one_spelling_only(text in "[-+ ]?[0-9]{0,20}(\\.0|e1)?") {
            let canonical = text.parse::<i64>().ok().filter(|n| (0..=MAX_NUMBER).contains(n) && n.to_string() == text);
            prop_assert_eq!(parse_number(&text, MAX_NUMBER), canonical);
        }

        #[test]
        fn an_expiry_comes_back_as_the_same_instant(time in 0..250_000_000_000_000_000i64) {
            let map = HeaderMap::from_iter([(EXPIRES_AT, value(rfc3339::format(time)))]);
            let lifetime = Fields { map: &map, max_bytes: 99 }.lifetime().unwrap();
            prop_assert_eq!(lifetime, Some(Lifetime::Until(time)));
        }

        #[test]
        fn if_match_takes_one_offset_bare_or_in_both_quotes(
            text in "0[0-9]{15}_0[0-9]{15}_[0-9a-f]{16}",
            before in "(W/)?\"?",
            after in "\"?(, \"-1\")?",
        ) {
            let map = HeaderMap::from_iter([(header::IF_MATCH, value(format!("{before}{text}{after}")))]);
            match (Fields { map: &map, max_bytes: 99 }).precondition() {
                Ok(Some(Precondition::EndsAt(offset))) => prop_assert!(before == after && offset.to_string() == text),
                other => prop_assert!(other.is_err() && before != after),
            }
        }
    }
}
