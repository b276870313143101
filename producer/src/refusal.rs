//! Turns what a server refuses with into an [`Error`]. Tailwater sends codes; other servers send prose.

use serde_json::Value;

use crate::{Error, ErrorKind, Outcome, error::Detail, secrets::Secrets, wire::Facts};

const MAX_REASON_CHARS: usize = 500;

/// Reads a response whose status is not 2xx.
pub fn from_response(status: u16, facts: Facts, body: &[u8], secrets: &Secrets) -> Error {
    let (code, reason) = explanation(body, secrets);
    let kind = code
        .as_deref()
        .filter(|_| matches!(status, 402 | 409 | 410))
        .and_then(kind_of_code)
        .unwrap_or_else(|| kind_of_status(status, &facts, &reason));
    // A proxy may answer 408 or 5xx after it passed the request on. Only Tailwater's 503 rules that out.
    let turned_away = status == 503 && matches!(code.as_deref(), Some("OVERLOADED" | "UNAVAILABLE"));
    let in_doubt = (status == 408 || status >= 500) && status != 501 && !turned_away;
    Detail { kind, status: Some(status), code, reason, facts, source: None }
        .into_error()
        .with_outcome(if in_doubt { Outcome::Unknown } else { Outcome::NotStored })
}

/// Reads the data of an SSE `error` event.
pub fn from_event(data: &str, secrets: &Secrets) -> Error {
    let (code, reason) = explanation(data.as_bytes(), secrets);
    let kind = code.as_deref().and_then(kind_of_code).unwrap_or(ErrorKind::Refused);
    Detail { code, ..Detail::new(kind, reason) }.into_error()
}

fn explanation(body: &[u8], secrets: &Secrets) -> (Option<String>, String) {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let fields = json.get("error").filter(|error| error.is_object()).unwrap_or(&json);
    let field = |name| fields.get(name).and_then(Value::as_str);
    // The text goes to terminals and logs, so it is kept to one line of bounded length.
    let tidy = |text: &str| -> String {
        let text = secrets.remove_from(text.trim());
        text.chars().take(MAX_REASON_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
    };
    let reason = field("message").map_or_else(|| tidy(&String::from_utf8_lossy(body)), tidy);
    (field("code").map(tidy), reason)
}

fn kind_of_code(code: &str) -> Option<ErrorKind> {
    Some(match code {
        "STREAM_NOT_FOUND" | "STREAM_DELETED" => ErrorKind::NotFound,
        "STALE_OFFSET" | "OFFSET_TRIMMED" => ErrorKind::OffsetGone,
        "STREAM_CLOSED" => ErrorKind::StreamClosed,
        "CONTENT_TYPE_MISMATCH" => ErrorKind::ContentTypeMismatch,
        "STREAM_EXISTS" | "SEQ_CONFLICT" => ErrorKind::Conflict,
        "IDEMPOTENCY_CONFLICT" => ErrorKind::IdempotencyConflict,
        "QUOTA_EXCEEDED" => ErrorKind::QuotaExceeded,
        "UNAUTHORIZED" => ErrorKind::Unauthorized,
        "FORBIDDEN" => ErrorKind::Forbidden,
        "RATE_LIMITED" | "OVERLOADED" | "UNAVAILABLE" | "INTERNAL" => ErrorKind::Unavailable,
        _ => return None,
    })
}

fn kind_of_status(status: u16, facts: &Facts, reason: &str) -> ErrorKind {
    let mentions = |words| reason.to_ascii_lowercase().replace('-', " ").contains(words);
    match status {
        401 => ErrorKind::Unauthorized,
        403 if facts.epoch.is_some() => ErrorKind::Fenced,
        403 => ErrorKind::Forbidden,
        410 if facts.start_offset.is_some() || mentions("offset") => ErrorKind::OffsetGone,
        404 | 410 => ErrorKind::NotFound,
        409 if facts.closed => ErrorKind::StreamClosed,
        409 if mentions("content type") => ErrorKind::ContentTypeMismatch,
        409 => ErrorKind::Conflict,
        412 => ErrorKind::OffsetMismatch,
        413 => ErrorKind::TooLarge,
        // The protocol gives 501 to streams that take no appends, which will not change.
        501 => ErrorKind::Refused,
        408 | 429 | 500.. => ErrorKind::Unavailable,
        _ => ErrorKind::Refused,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_body_becomes_one_short_line_without_the_credential(
            before in "(?s).{0,600}",
            after in "(?s).{0,9}",
            is_json: bool,
        ) {
            let bearer = (http::header::AUTHORIZATION, http::HeaderValue::from_static("Bearer hunter2"));
            let secrets = Secrets { headers: http::HeaderMap::from_iter([bearer]), url: None };
            let text = format!("{before}hunter2{after}");
            let body = if is_json { serde_json::json!({ "error": { "code": "X", "message": text } }).to_string() } else { text };
            let (code, reason) = explanation(body.as_bytes(), &secrets);
            prop_assert_eq!(code.as_deref(), is_json.then_some("X"));
            prop_assert!(!reason.contains("hunter") && !reason.contains(char::is_control));
            prop_assert!(reason.chars().count() <= MAX_REASON_CHARS);
        }
    }
}
