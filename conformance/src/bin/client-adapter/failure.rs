//! The library's errors under the suite's names.

use std::fmt::Display;

use serde_json::{Value, json};
use tailwater_producer::{Error, ErrorKind};

pub type Result<T = Value> = std::result::Result<T, Failure>;

pub struct Failure {
    code: &'static str,
    /// Only ever the server's own.
    status: Option<u16>,
    message: String,
}

impl Failure {
    pub fn new(code: &'static str, message: impl Display) -> Self {
        Self { code, status: None, message: message.to_string() }
    }

    pub fn unsupported(message: impl Display) -> Self {
        Self::new("NOT_SUPPORTED", message)
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new("INVALID_ARGUMENT", message)
    }

    pub fn into_result(self, command: &Value) -> Value {
        json!({
            "type": "error",
            "success": false,
            "commandType": command,
            "errorCode": self.code,
            "status": self.status,
            "message": self.message,
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mentions = |word| error.reason().to_lowercase().contains(word);
        let code = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::InvalidMessage => "INVALID_ARGUMENT",
            ErrorKind::Connection => "NETWORK_ERROR",
            ErrorKind::Timeout | ErrorKind::DeadlineExceeded => "TIMEOUT",
            ErrorKind::NotFound => "NOT_FOUND",
            ErrorKind::StreamClosed => "STREAM_CLOSED",
            ErrorKind::Conflict if mentions("seq") => "SEQUENCE_CONFLICT",
            ErrorKind::Conflict | ErrorKind::ContentTypeMismatch => "CONFLICT",
            ErrorKind::OffsetGone => "INVALID_OFFSET",
            ErrorKind::Refused if mentions("offset") => "INVALID_OFFSET",
            ErrorKind::Decode | ErrorKind::Protocol => "PARSE_ERROR",
            _ if error.status().is_some() => "UNEXPECTED_STATUS",
            _ => "INTERNAL_ERROR",
        };
        Self { code, status: error.status(), message: error.to_string() }
    }
}
