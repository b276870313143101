//! A whole HTTP response, and assertions on it.

use std::fmt;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::Value;

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert!(self.status == status, "expected {status}, got {self:?}");
        self
    }

    #[track_caller]
    pub fn expect_error(self, status: u16, code: &str) -> Self {
        assert!(self.status == status && self.error().0 == code, "expected {status} {code}, got {self:?}");
        self
    }

    #[track_caller]
    pub fn expect_header(self, name: &str, value: &str) -> Self {
        assert!(self.header(name) == Some(value), "expected {name}: {value}, got {self:?}");
        self
    }

    #[track_caller]
    pub fn expect_no_header(self, name: &str) -> Self {
        assert!(self.header(name).is_none(), "expected no {name}, got {self:?}");
        self
    }

    /// The code and message of the error body, which must have the documented shape.
    #[track_caller]
    pub fn error(&self) -> (String, String) {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let field = |name: &str| body["error"][name].as_str().filter(|text| !text.is_empty());
        let is_json = self.header("content-type").is_some_and(|value| value.starts_with("application/json"));
        match (field("code"), field("message")) {
            (Some(code), Some(message)) if is_json => (code.to_owned(), message.to_owned()),
            _ => panic!("not an error body: {self:?}"),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| str::from_utf8(value.as_bytes()).expect("a header is not UTF-8"))
    }

    /// `Stream-Next-Offset`, which must be there.
    #[track_caller]
    pub fn offset(&self) -> String {
        let Some(offset) = self.header("stream-next-offset") else { panic!("no offset in {self:?}") };
        offset.to_owned()
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).expect("the body is not UTF-8")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// The elements of a JSON page.
    #[track_caller]
    pub fn messages(&self) -> Vec<Value> {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(500)]);
        write!(f, "{} {start:?} {:?}", self.status, self.headers)
    }
}
