//! Content types: echoed as they were written, compared by type and subtype alone.

use std::{fmt, sync::Arc};

/// How a stream's data is framed and sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Text,
    Binary,
}

#[derive(Debug, Clone)]
pub struct ContentType {
    /// Printable ASCII, so it is always a valid header value.
    text: Arc<str>,
    essence_len: usize,
    format: Format,
}

impl ContentType {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim_ascii();
        let essence = text.split(';').next()?.trim_ascii_end();
        let (kind, subtype) = essence.split_once('/')?;
        let is_token = |part: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
            !part.is_empty() && part.bytes().all(allowed)
        };
        let printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t'));
        let format = if essence.eq_ignore_ascii_case("application/json") {
            Format::Json
        } else if kind.eq_ignore_ascii_case("text") {
            Format::Text
        } else {
            Format::Binary
        };
        (is_token(kind) && is_token(subtype) && printable).then(|| Self {
            text: text.into(),
            essence_len: essence.len(),
            format,
        })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn format(&self) -> Format {
        self.format
    }
}

impl Default for ContentType {
    fn default() -> Self {
        let text = "application/octet-stream";
        Self { text: text.into(), essence_len: text.len(), format: Format::Binary }
    }
}

impl PartialEq for ContentType {
    fn eq(&self, other: &Self) -> bool {
        self.text[..self.essence_len].eq_ignore_ascii_case(&other.text[..other.essence_len])
    }
}

impl fmt::Display for ContentType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn case_and_parameters_are_kept_but_not_compared() {
        let written = ContentType::parse("Application/JSON ; charset=UTF-8").unwrap();
        assert_eq!(written.as_str(), "Application/JSON ; charset=UTF-8");
        assert_eq!(written.format(), Format::Json);
        assert_eq!(Some(written), ContentType::parse("application/json"));
        assert_ne!(ContentType::parse("text/plain"), ContentType::parse("text/html"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_accepted_can_be_sent_back(text in "[aB é\r]{0,3}/?[jS/ \0]{0,3}(;[ a=\n\"é]{0,4})?") {
            if let Some(parsed) = ContentType::parse(&text) {
                prop_assert!(http::HeaderValue::from_str(parsed.as_str()).is_ok());
                prop_assert_eq!(ContentType::parse(&text.to_ascii_uppercase()), Some(parsed));
            }
        }
    }
}
