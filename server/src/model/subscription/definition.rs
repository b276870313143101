//! What a client asks for when it creates a subscription, checked and put in one form.

use std::{collections::BTreeSet, fmt, ops::RangeInclusive};

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{MAX_EXPLICIT, Rejection, target};
use crate::model::{Glob, Micros, StreamPath};

const MAX_NAME_BYTES: usize = 256;
const MAX_DESCRIPTION_BYTES: usize = 1024;
const LEASE_MS: RangeInclusive<i64> = 1000..=600_000;
const DEFAULT_LEASE_MS: i64 = 30_000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b':');

/// The id that the client chose.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Name(String);

impl Name {
    pub fn from_url(encoded: &str) -> Result<Self, Rejection> {
        let is_valid = |name: &str| {
            (1..=MAX_NAME_BYTES).contains(&name.len())
                && !matches!(name, "." | "..")
                && !name.contains(char::is_control)
        };
        match percent_decode_str(encoded).decode_utf8() {
            Ok(name) if is_valid(&name) => Ok(Self(name.into_owned())),
            _ => Err(invalid(format_args!(
                "a subscription's id is 1 to {MAX_NAME_BYTES} bytes of UTF-8 without control characters, \
                 and not . or .."
            ))),
        }
    }

    pub fn stored(name: &str) -> Self {
        Self(name.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn to_url(&self) -> impl fmt::Display {
        utf8_percent_encode(&self.0, ESCAPED)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Delivery {
    Webhook { url: String },
    PullWake { wake_stream: String },
}

impl Delivery {
    pub const WEBHOOK: &str = "webhook";
    pub const PULL_WAKE: &str = "pull-wake";

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Webhook { .. } => Self::WEBHOOK,
            Self::PullWake { .. } => Self::PULL_WAKE,
        }
    }
}

/// A definition apart from its explicit streams, which can change later.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub delivery: Delivery,
    pub pattern: Option<Glob>,
    pub lease_ttl_ms: i64,
    pub description: Option<String>,
}

impl Terms {
    pub fn lease(&self) -> Micros {
        self.lease_ttl_ms * 1000
    }

    pub fn wake_stream(&self) -> Option<&str> {
        if let Delivery::PullWake { wake_stream } = &self.delivery { Some(wake_stream) } else { None }
    }

    pub fn webhook_url(&self) -> Option<&str> {
        if let Delivery::Webhook { url } = &self.delivery { Some(url) } else { None }
    }

    pub fn names_no_path(&self) -> bool {
        self.pattern.is_none() && self.wake_stream().is_none()
    }

    pub(super) fn wakes_into(&self, path: &StreamPath) -> bool {
        self.wake_stream() == Some(path.as_str())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub terms: Terms,
    /// Sorted, and each once.
    pub streams: Vec<StreamPath>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Request {
    r#type: String,
    pattern: Option<String>,
    streams: Option<Vec<String>>,
    webhook: Option<Webhook>,
    wake_stream: Option<String>,
    lease_ttl_ms: Option<i64>,
    description: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a url")]
struct Webhook {
    url: String,
}

pub(super) fn invalid(cause: impl fmt::Display) -> Rejection {
    Rejection::Invalid(cause.to_string())
}

fn path(field: &str, text: &str, max_bytes: usize) -> Result<StreamPath, Rejection> {
    StreamPath::new(text, max_bytes).map_err(|refusal| invalid(format_args!("{field} is wrong: {refusal}")))
}

/// The `streams` of a request: sorted, and each once.
pub fn stream_paths(texts: &[String], max_bytes: usize) -> Result<Vec<StreamPath>, Rejection> {
    if texts.len() > MAX_EXPLICIT {
        return Err(Rejection::TooManyStreams);
    }
    let paths = texts.iter().map(|text| path("an entry of streams", text, max_bytes));
    Ok(paths.collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect())
}

impl Definition {
    pub fn parse(body: &[u8], max_path_bytes: usize, allow_loopback: bool) -> Result<Self, Rejection> {
        let request: Request = serde_json::from_slice(body)
            .map_err(|error| invalid(format_args!("the body is wrong: {error}")))?;
        let delivery = match (request.r#type.as_str(), request.webhook, request.wake_stream) {
            (Delivery::WEBHOOK, Some(Webhook { url }), None) => {
                target::check_url(&url, allow_loopback).map_err(Rejection::Target)?;
                Delivery::Webhook { url }
            }
            (Delivery::PULL_WAKE, None, Some(wake_stream)) => {
                path("wake_stream", &wake_stream, max_path_bytes)?;
                Delivery::PullWake { wake_stream }
            }
            (Delivery::WEBHOOK, ..) => {
                return Err(invalid("a webhook needs webhook.url, and no wake_stream"));
            }
            (Delivery::PULL_WAKE, ..) => {
                return Err(invalid("a pull-wake needs wake_stream, and no webhook"));
            }
            _ => return Err(invalid("type must be webhook or pull-wake")),
        };
        let glob = |text: String| {
            path("pattern", &text, max_path_bytes)?;
            Glob::new(&text).map_err(|cause| invalid(format_args!("pattern is wrong: {cause}")))
        };
        let terms = Terms {
            delivery,
            pattern: request.pattern.map(glob).transpose()?,
            lease_ttl_ms: request.lease_ttl_ms.unwrap_or(DEFAULT_LEASE_MS),
            description: request.description,
        };
        let streams = stream_paths(&request.streams.unwrap_or_default(), max_path_bytes)?;
        if terms.pattern.is_none() && streams.is_empty() {
            Err(invalid("a subscription needs a pattern, or at least one entry in streams"))
        } else if !LEASE_MS.contains(&terms.lease_ttl_ms) {
            Err(invalid(format_args!("lease_ttl_ms must be from {} to {}", LEASE_MS.start(), LEASE_MS.end())))
        } else if terms.description.as_ref().is_some_and(|text| text.len() > MAX_DESCRIPTION_BYTES) {
            Err(invalid(format_args!("description is longer than {MAX_DESCRIPTION_BYTES} bytes")))
        } else {
            Ok(Self { terms, streams })
        }
    }

    /// Stored, so what goes into it must never change.
    pub fn digest(&self) -> String {
        let (terms, streams) = (&self.terms, self.streams.iter().map(StreamPath::as_str));
        let parts = serde_json::json!([
            terms.webhook_url(),
            terms.wake_stream(),
            terms.pattern,
            streams.collect::<Vec<_>>(),
            terms.lease_ttl_ms,
            terms.description,
        ]);
        BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, parts.to_string().as_bytes()))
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
        fn a_name_survives_its_url_or_is_refused(text in "[a./%é \n]{0,4}") {
            let is_valid = !matches!(&*text, "" | "." | "..") && !text.contains('\n');
            let name = Name::stored(&text);
            prop_assert_eq!(Name::from_url(&name.to_url().to_string()).ok(), is_valid.then_some(name));
        }

        #[test]
        fn the_order_and_repeats_of_streams_make_no_difference(streams in prop::collection::vec("[ab](/é)?", 1..5)) {
            let parse = |streams: Vec<&String>| {
                let body = serde_json::json!({ "type": "pull-wake", "wake_stream": "wakes", "streams": streams });
                Definition::parse(body.to_string().as_bytes(), 99, false).unwrap()
            };
            let definition = parse(streams.iter().collect());
            prop_assert_eq!(definition.streams.len(), streams.iter().collect::<BTreeSet<_>>().len());
            prop_assert_eq!(parse(streams.iter().rev().chain(&streams).collect()), definition);
        }
    }
}
