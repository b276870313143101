//! What one response, or the events up to one SSE control event, brought.

use bytes::Bytes;
use http::{StatusCode, header::CONTENT_LENGTH};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::{
    Error, ErrorKind, Offset, Result,
    message::{Body, Framing},
    transport::Response,
    wire,
};

#[derive(Debug, PartialEq, Eq)]
pub struct Page {
    /// The body, or the data of each event.
    pub parts: Vec<Bytes>,
    pub offset: Offset,
    pub cursor: Option<String>,
    pub up_to_date: bool,
    pub closed: bool,
    pub gap: bool,
    pub close_reason: Option<String>,
    pub first_offset: Option<Offset>,
    pub first_message: Option<u64>,
}

impl Page {
    pub async fn read(mut response: Response, max_bytes: usize) -> Result<Self> {
        let facts = response.facts();
        let offset = facts.require_offset()?;
        let body = response.body(max_bytes).await?;
        let headers = response.headers();
        let first_offset = wire::text(headers, wire::FIRST_OFFSET).map(Offset::from);
        // The gzip decoder notices every cut but one before the first byte, which a proxy can pass on as an end.
        let has_data = response.status() == StatusCode::OK
            && first_offset.as_ref().is_some_and(|first| *first != offset);
        if has_data && body.is_empty() && !headers.contains_key(CONTENT_LENGTH) {
            return Err(Error::new(ErrorKind::Connection, "a page ended before its first byte"));
        }
        Ok(Self {
            parts: vec![body],
            offset,
            cursor: wire::text(headers, wire::CURSOR).map(str::to_owned),
            up_to_date: wire::flag(headers, wire::UP_TO_DATE),
            closed: facts.closed,
            gap: wire::flag(headers, wire::GAP),
            close_reason: facts.close_reason,
            first_offset,
            first_message: wire::text(headers, wire::FIRST_MESSAGE).and_then(|number| number.parse().ok()),
        })
    }
}

/// The data of a page, not yet decoded.
pub struct Content {
    framing: Framing,
    /// None is empty, nor an empty JSON array.
    parts: Vec<Bytes>,
}

impl Content {
    pub fn new(framing: Framing, mut parts: Vec<Bytes>) -> Self {
        parts.retain(|part| match framing {
            Framing::JsonArray => match part.trim_ascii() {
                [b'[', inside @ .., b']'] => !inside.trim_ascii().is_empty(),
                other => !other.is_empty(),
            },
            Framing::Concatenated => !part.is_empty(),
        });
        Self { framing, parts }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn into_bytes(self) -> Result<Bytes> {
        if let [only] = &self.parts[..] {
            return Ok(only.clone());
        }
        let mut joined = Body::new(self.framing);
        for part in &self.parts {
            match self.framing {
                Framing::JsonArray => {
                    parse::<&RawValue>(part)?.iter().for_each(|m| joined.push(m.get().as_bytes()))
                }
                Framing::Concatenated => joined.push(part),
            }
        }
        Ok(joined.finish())
    }

    pub fn into_messages<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let mut messages = Vec::new();
        for array in self.json_arrays()? {
            messages.append(&mut parse(array)?);
        }
        Ok(messages)
    }

    pub fn into_results<T: DeserializeOwned>(self) -> Result<Vec<Result<T>>> {
        let mut results = Vec::new();
        for array in self.json_arrays()? {
            let messages = parse::<&RawValue>(array)?.into_iter();
            results.extend(messages.map(|message| serde_json::from_str(message.get()).map_err(undecodable)));
        }
        Ok(results)
    }

    fn json_arrays(&self) -> Result<&[Bytes]> {
        match self.framing {
            Framing::JsonArray => Ok(&self.parts),
            Framing::Concatenated => {
                Err(Error::new(ErrorKind::ContentTypeMismatch, "the stream is not JSON: read it as bytes"))
            }
        }
    }
}

fn parse<'a, T: serde::Deserialize<'a>>(array: &'a [u8]) -> Result<Vec<T>> {
    serde_json::from_slice(array).map_err(undecodable)
}

fn undecodable(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::Decode, error.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{JSON_VALUE, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn arrays_are_joined_with_each_message_as_written(
            arrays in prop::collection::vec(prop::collection::vec(JSON_VALUE, 0..3), 0..4),
        ) {
            let parts = || arrays.iter().map(|messages| format!("[ {} ]", messages.join(" , ")).into()).collect();
            let content = || Content::new(Framing::JsonArray, parts());
            let expected = arrays.concat();
            prop_assert_eq!(content().is_empty(), expected.is_empty());
            let messages = content().into_messages::<Box<RawValue>>().unwrap();
            prop_assert_eq!(&messages.iter().map(|message| message.get()).collect::<Vec<_>>(), &expected);
            if !expected.is_empty() {
                let joined = content().into_bytes().unwrap();
                let messages = parse::<&RawValue>(&joined).unwrap();
                prop_assert_eq!(messages.iter().map(|message| message.get()).collect::<Vec<_>>(), expected);
            }
        }
    }
}
