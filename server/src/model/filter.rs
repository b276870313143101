//! `match`: picks the JSON messages whose top-level fields equal given ones.

use std::{fmt, ops::Range};

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, value::RawValue};

/// A field this many times as long as the filter is taken to differ, and is not parsed. That leaves room for escapes and indentation.
const LONGEST_SPELLING: usize = 64;

#[derive(Debug)]
pub struct Filter {
    fields: Map<String, Value>,
    max_field_len: usize,
}

impl Filter {
    /// From a JSON object.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        Ok(Self { fields: serde_json::from_str(text)?, max_field_len: text.len() * LONGEST_SPELLING })
    }

    /// The matching messages of `stored`, in which each message is followed by a comma. Gives how many messages come
    /// before each, and its bytes with the comma.
    pub fn matches<'a>(&'a self, stored: &'a [u8]) -> impl Iterator<Item = (i64, Range<usize>)> + 'a {
        let mut start = 0;
        let messages = std::iter::from_fn(move || {
            let mut parser =
                serde_json::Deserializer::from_slice(stored.get(start..)?).into_iter::<IgnoredAny>();
            parser.next()?.ok()?;
            let range = start..start + parser.byte_offset() + 1;
            start = range.end;
            Some(range)
        });
        (0..).zip(messages).filter(move |(_, range)| {
            serde_json::Deserializer::from_slice(&stored[range.start..])
                .deserialize_map(self)
                .unwrap_or(false)
        })
    }
}

/// Says whether an object matches, without collecting it.
impl<'de> Visitor<'de> for &Filter {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<bool, A::Error> {
        let mut are_equal = vec![false; self.fields.len()];
        while let Some((name, found)) = object.next_entry::<String, &RawValue>()? {
            // Of two fields with one name the last counts, as in JavaScript.
            if let Some((index, (_, wanted))) =
                self.fields.iter().enumerate().find(|(_, field)| *field.0 == name)
            {
                are_equal[index] = found.get().len() <= self.max_field_len
                    && serde_json::from_str(found.get()).is_ok_and(|found| is_equal(&found, wanted));
            }
        }
        Ok(!are_equal.contains(&false))
    }
}

/// As `==`, but `1.0` equals `1`. Whole numbers are compared exactly, also where a float could not tell them apart.
fn is_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_equal(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(name, a)| b.get(name).is_some_and(|b| is_equal(a, b)))
        }
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_matches_by_the_values_of_its_top_level_fields() {
        let filter = Filter::parse(r#"{"id":9007199254740993,"tags":{"a":[1]},"gone":null}"#).unwrap();
        let messages = [
            (true, r#"{"id":9007199254740993,"tags":{"a":[1]},"gone":null}"#),
            (false, "12"),
            (false, "true"),
            (false, r#""a,\"b""#),
            (true, r#"{ "gone" : null, "more":1e999, "t\u0061gs": {"a":[1.0]}, "id":9007199254740993 }"#),
            (false, r#"{"id":9007199254740992,"tags":{"a":[1]},"gone":null}"#),
            (false, r#"{"id":9007199254740993,"tags":{"a":[1],"b":2},"gone":null}"#),
            (false, r#"{"id":9007199254740993,"tags":{"a":[1]}}"#),
            (false, r#"[{"id":9007199254740993,"tags":{"a":[1]},"gone":null}]"#),
            (false, r#"{"id":9007199254740993,"tags":{"a":[1]},"gone":null,"id":1}"#),
            (false, "1e999"),
            (true, r#"{"id":1,"tags":{"a":[1]},"gone":null,"id":9007199254740993}"#),
        ];
        let stored: String = messages.iter().map(|(_, message)| format!("{message},")).collect();
        let found =
            filter.matches(stored.as_bytes()).map(|(before, range)| (before, stored[range].to_owned()));
        let expected = (0..).zip(messages).filter(|(_, (is_match, _))| *is_match);
        let expected = expected.map(|(before, (_, message))| (before, format!("{message},")));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
    }
}
