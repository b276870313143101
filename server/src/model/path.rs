//! The names of streams.

use std::{fmt, sync::Arc};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::Refusal;

/// The highest limit that can be configured: a path must fit in an entry of a PostgreSQL index.
pub const MAX_PATH_BYTES: usize = 2048;

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b':');

/// The decoded path after `/v1/stream/`. Compared as bytes, with no Unicode normalisation.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamPath(Arc<str>);

impl StreamPath {
    /// From the percent-encoded form in a URL.
    pub fn from_url(encoded: &str, max_bytes: usize) -> Result<Self, Refusal> {
        let decoded = percent_decode_str(encoded)
            .decode_utf8()
            .map_err(|_| Refusal::InvalidPath("the path is not UTF-8 once its % escapes are decoded"))?;
        Self::new(&decoded, max_bytes)
    }

    pub fn new(path: &str, max_bytes: usize) -> Result<Self, Refusal> {
        if path.len() > max_bytes {
            return Err(Refusal::PathTooLong { max_bytes });
        }
        for (index, segment) in path.split('/').enumerate() {
            let fault = match segment {
                "" => "the path has an empty segment: it is empty, or has a leading, trailing or doubled /",
                "." | ".." => "the path has a . or .. segment",
                "__ds" if index == 0 => "paths under __ds are reserved by the protocol",
                _ if segment.contains('\0') => "the path holds a NUL character",
                _ => continue,
            };
            return Err(Refusal::InvalidPath(fault));
        }
        Ok(Self(path.into()))
    }

    /// From the database, which holds only paths that were valid under the limits of their time.
    pub fn stored(path: &str) -> Self {
        Self(path.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn to_url(&self) -> impl fmt::Display {
        utf8_percent_encode(&self.0, ESCAPED)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn escapes_name_the_same_stream() {
        assert_eq!(StreamPath::from_url("a%3Ab%2Fc%20%E2%82%AC", 99), StreamPath::new("a:b/c €", 99));
        assert_eq!(StreamPath::from_url("a+b", 99).unwrap().as_str(), "a+b");
    }

    #[test]
    fn bad_paths_are_refused() {
        for path in ["", "/a", "a/", "a//b", "a/%2e%2E/b", ".", "a%00", "%FF", "__ds", "%5F_ds/x"] {
            assert!(matches!(StreamPath::from_url(path, 99), Err(Refusal::InvalidPath(_))), "{path}");
        }
        assert_eq!(StreamPath::from_url("%E2%82%AC", 2), Err(Refusal::PathTooLong { max_bytes: 2 }));
        assert!(StreamPath::from_url("a/__ds/...", 99).is_ok());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_accepted_path_survives_its_url_form(text in "([a/.%2F0e ?#]|\\PC){0,12}") {
            if let Ok(path) = StreamPath::from_url(&text, 99) {
                let url = path.to_url().to_string();
                prop_assert!(url.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte)));
                prop_assert_eq!(StreamPath::from_url(&url, 99), Ok(path));
            }
        }
    }
}
