//! The body of an append, checked and cut into pieces but never re-serialised.

use std::fmt;

use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Format, Refusal, bounds, rows::ROW_BYTES, utf8};

#[derive(Debug, Default)]
pub struct Payload {
    /// As stored. Each JSON message is followed by a comma, so any range of them is nearly an array.
    data: Vec<u8>,
    /// The length of each piece, packed because there can be millions.
    lengths: Vec<u8>,
    count: usize,
}

impl Payload {
    /// An empty body, or an empty JSON array, gives an empty payload.
    pub fn parse(body: Vec<u8>, format: Format, max_depth: usize) -> Result<Self, Refusal> {
        match format {
            Format::Json if !body.is_empty() => Self::json(&body, max_depth, true),
            _ => Ok(Self::bytes(body)),
        }
    }

    /// Like [`Payload::parse`], but a JSON array stays one message.
    pub(super) fn message(body: Vec<u8>, format: Format, max_depth: usize) -> Result<Self, Refusal> {
        match format {
            Format::Json => Self::json(&body, max_depth, false),
            _ => Ok(Self::bytes(body)),
        }
    }

    fn bytes(data: Vec<u8>) -> Self {
        let (mut lengths, mut count, mut rest) = (Vec::new(), 0, &data[..]);
        while !rest.is_empty() {
            // A page of ephemeral text can end only between pieces, so pieces hold whole characters.
            let len = match rest.len() > ROW_BYTES {
                true => ROW_BYTES - utf8::unfinished_len(&rest[..ROW_BYTES]),
                false => rest.len(),
            };
            bounds::put_number(&mut lengths, len);
            count += 1;
            rest = &rest[len..];
        }
        Self { data, lengths, count }
    }

    fn json(body: &[u8], max_depth: usize, flatten: bool) -> Result<Self, Refusal> {
        let invalid = |cause: &dyn fmt::Display| Refusal::InvalidJson(cause.to_string());
        let text = std::str::from_utf8(body).map_err(|error| invalid(&error))?;
        let text = text.strip_prefix('\u{FEFF}').unwrap_or(text);

        let mut payload = Self { data: Vec::with_capacity(text.len() + 1), ..Self::default() };
        let mut too_deep = false;
        let mut push = |message: &RawValue| {
            let message = message.get().as_bytes();
            too_deep |= is_deeper(message, max_depth);
            payload.data.extend_from_slice(message);
            payload.data.push(b',');
            bounds::put_number(&mut payload.lengths, message.len() + 1);
            payload.count += 1;
        };
        let parsed = if flatten && text.trim_ascii_start().starts_with('[') {
            let mut parser = serde_json::Deserializer::from_str(text);
            parser.deserialize_seq(EachElement(push)).and_then(|()| parser.end())
        } else {
            serde_json::from_str(text).map(&mut push)
        };
        parsed.map_err(|error| invalid(&error))?;
        if too_deep { Err(Refusal::JsonTooDeep { max_depth }) } else { Ok(payload) }
    }

    pub fn len(&self) -> usize {
        self.data.len()
    }

    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    pub(super) fn data(&self) -> &[u8] {
        &self.data
    }

    pub(super) fn piece_count(&self) -> usize {
        self.count
    }

    pub(super) fn piece_lengths(&self) -> impl Iterator<Item = usize> + '_ {
        bounds::numbers(&self.lengths)
    }
}

/// Visits an array without collecting it.
struct EachElement<F>(F);

impl<'de, F: FnMut(&RawValue)> Visitor<'de> for EachElement<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            (self.0)(element);
        }
        Ok(())
    }
}

/// Whether valid JSON nests more than `max_depth` arrays and objects. `RawValue` sets no limit.
fn is_deeper(json: &[u8], max_depth: usize) -> bool {
    if json.len() / 2 <= max_depth || memchr::memchr2_iter(b'[', b'{', json).nth(max_depth).is_none() {
        return false;
    }
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    for byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' if depth == max_depth => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::Value;

    use super::*;
    use crate::model::testing::seeded;

    fn messages(body: &str, max_depth: usize) -> Result<Vec<String>, Refusal> {
        let payload = Payload::parse(body.into(), Format::Json, max_depth)?;
        let mut rest = std::str::from_utf8(payload.data()).unwrap();
        let take = |len| {
            let message;
            (message, rest) = rest.split_at(len);
            message.strip_suffix(',').unwrap().to_owned()
        };
        Ok(payload.piece_lengths().map(take).collect())
    }

    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        let leaf =
            prop_oneof![any::<i64>().prop_map(Value::from), r#"[\[\]{}"\\,é]{0,5}"#.prop_map(Value::from)];
        leaf.prop_recursive(6, 24, 3, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(Value::from),
                inner.prop_map(|value| serde_json::json!({ "{": value })),
            ]
        })
    }

    #[test]
    fn messages_keep_their_spelling() {
        let body = "\u{FEFF} [\r\n {\"id\":9007199254740993, \"p\":1.10},\r\n [1e999] ]\r\n";
        assert_eq!(messages(body, 9).unwrap(), [r#"{"id":9007199254740993, "p":1.10}"#, "[1e999]"]);
        assert_eq!(messages(" \"a\"\n", 9).unwrap(), ["\"a\""]);
        assert!(messages("[ ]", 9).unwrap().is_empty());
    }

    #[test]
    fn what_is_not_one_json_value_is_refused() {
        for body in [" ", "[1,]", "[1] 2", "{}{}", "[1", "NaN", "\"\u{1}\"", &"[".repeat(1_000_000)] {
            assert!(matches!(messages(body, 9), Err(Refusal::InvalidJson(_))));
        }
        assert!(Payload::parse(b"\"\xFF\"".into(), Format::Json, 9).is_err());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_array_is_flattened_once_within_the_depth_limit(sent in vec(values(), 0..4), max_depth in 1..5usize) {
            let parsed = messages(&Value::from(sent.clone()).to_string(), max_depth);
            if sent.iter().any(|value| depth(value) > max_depth) {
                prop_assert_eq!(parsed, Err(Refusal::JsonTooDeep { max_depth }));
            } else {
                prop_assert_eq!(parsed.unwrap(), sent.iter().map(Value::to_string).collect::<Vec<_>>());
            }
        }

        #[test]
        fn validity_agrees_with_a_full_parser(body in r#"[\[\]{}",:1 a\\]{1,8}"#) {
            prop_assert_eq!(messages(&body, 99).is_ok(), serde_json::from_str::<Value>(&body).is_ok());
        }
    }
}
