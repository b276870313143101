//! The one place where failures become status codes, error codes and headers.

use std::fmt::Display;

use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::headers;
use crate::{
    access::Denial,
    model::{Refusal, subscription::Rejection},
    streams::Failure,
};

/// Part of the interface: a code keeps its name and its status for good.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ErrorCode {
    pub name: &'static str,
    status: u16,
}

macro_rules! codes {
    ($($name:ident = $status:literal,)*) => {
        impl ErrorCode {
            $(pub const $name: Self = Self { name: stringify!($name), status: $status };)*
        }
    };
}

codes! {
    INVALID_PATH = 400,
    INVALID_HEADER = 400,
    INVALID_QUERY = 400,
    INVALID_OFFSET = 400,
    INVALID_JSON = 400,
    INVALID_BODY = 400,
    EMPTY_BODY = 400,
    FORK_TOO_DEEP = 400,
    PRODUCER_EPOCH_START = 400,
    INVALID_REQUEST = 400,
    WEBHOOK_URL_REJECTED = 400,
    UNAUTHORIZED = 401,
    QUOTA_EXCEEDED = 402,
    FORBIDDEN = 403,
    PRODUCER_FENCED = 403,
    NOT_FOUND = 404,
    STREAM_NOT_FOUND = 404,
    SUBSCRIPTION_NOT_FOUND = 404,
    METHOD_NOT_ALLOWED = 405,
    REQUEST_TIMEOUT = 408,
    STREAM_EXISTS = 409,
    STREAM_CLOSED = 409,
    SOURCE_DELETED = 409,
    CONTENT_TYPE_MISMATCH = 409,
    SEQ_CONFLICT = 409,
    PRODUCER_SEQ_GAP = 409,
    IDEMPOTENCY_CONFLICT = 409,
    SUBSCRIPTION_EXISTS = 409,
    ALREADY_CLAIMED = 409,
    NO_PENDING_WORK = 409,
    FENCED = 409,
    STREAM_NOT_LINKED = 409,
    STREAM_DELETED = 410,
    STALE_OFFSET = 410,
    OFFSET_TRIMMED = 410,
    OFFSET_MISMATCH = 412,
    STREAM_REPLACED = 412,
    PAYLOAD_TOO_LARGE = 413,
    UNSUPPORTED_ENCODING = 415,
    RATE_LIMITED = 429,
    INTERNAL = 500,
    OVERLOADED = 503,
    UNAVAILABLE = 503,
    OUTCOME_UNKNOWN = 504,
    STORAGE_FULL = 507,
}

#[derive(Debug)]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// Members of the body beside the code and the message.
    pub fields: Vec<(&'static str, serde_json::Value)>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        Self { code, message: message.to_string(), headers: Vec::new(), fields: Vec::new() }
    }

    pub fn overloaded(cause: &'static str) -> Self {
        Failure::Overloaded(cause).into()
    }

    pub fn method_not_allowed() -> Self {
        Self::new(ErrorCode::METHOD_NOT_ALLOWED, "this route does not take that method")
    }

    pub fn with(mut self, name: HeaderName, value: impl Into<HeaderValue>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// Stock producers take any 403 for a stale epoch and try again for ever, so they are told 401.
    pub fn for_request(self, request: &HeaderMap) -> Self {
        match self.code == ErrorCode::FORBIDDEN && request.contains_key(headers::PRODUCER_ID) {
            true => Self { code: ErrorCode::UNAUTHORIZED, ..self },
            false => self,
        }
    }

    /// `{"code":…,"message":…}`
    pub fn detail(&self) -> serde_json::Value {
        let mut detail = serde_json::json!({ "code": self.code.name, "message": self.message });
        self.fields.iter().for_each(|(name, value)| detail[name] = value.clone());
        detail
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.code.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response =
            (status, axum::Json(serde_json::json!({ "error": self.detail() }))).into_response();
        response.extensions_mut().insert(self.code);
        let headers = response.headers_mut();
        headers.insert(header::CACHE_CONTROL, headers::NO_STORE);
        match status.as_u16() {
            401 => headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            503 | 507 => headers.insert(header::RETRY_AFTER, 1.into()),
            _ => None,
        };
        headers.extend(self.headers);
        response
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let error = |code| Self::new(code, &refusal);
        match &refusal {
            Refusal::NotFound | Refusal::SourceNotFound => error(ErrorCode::STREAM_NOT_FOUND),
            Refusal::Deleted => error(ErrorCode::STREAM_DELETED),
            Refusal::SourceDeleted => error(ErrorCode::SOURCE_DELETED),
            Refusal::Exists(_) | Refusal::PathHeldByForks => error(ErrorCode::STREAM_EXISTS),
            Refusal::Closed { tail, reason, producer } => {
                let mut error =
                    error(ErrorCode::STREAM_CLOSED).with(headers::NEXT_OFFSET, headers::offset(*tail));
                error.headers.extend(headers::closed(reason.as_deref()));
                // Lets the producer tell which of its batches were stored before the close.
                error.headers.extend(producer.iter().copied().flat_map(headers::producer));
                error
            }
            Refusal::ContentTypeMismatch { .. } => error(ErrorCode::CONTENT_TYPE_MISMATCH),
            Refusal::SeqConflict => error(ErrorCode::SEQ_CONFLICT),
            Refusal::Fenced { current } => {
                error(ErrorCode::PRODUCER_FENCED).with(headers::PRODUCER_EPOCH, *current)
            }
            Refusal::SeqGap { expected, received } => error(ErrorCode::PRODUCER_SEQ_GAP)
                .with(headers::PRODUCER_EXPECTED_SEQ, *expected)
                .with(headers::PRODUCER_RECEIVED_SEQ, *received),
            // A producer whose last batch ends at the tail knows from this that nothing was lost.
            Refusal::UnknownProducer { received, max_age, tail } => error(ErrorCode::PRODUCER_SEQ_GAP)
                .with(headers::PRODUCER_EXPECTED_SEQ, 0)
                .with(headers::PRODUCER_RECEIVED_SEQ, *received)
                .with(headers::PRODUCER_MAX_AGE, max_age.as_secs())
                .with(headers::NEXT_OFFSET, headers::offset(*tail)),
            Refusal::EpochStart { .. } => error(ErrorCode::PRODUCER_EPOCH_START),
            Refusal::OffsetMismatch { tail } => {
                error(ErrorCode::OFFSET_MISMATCH).with(headers::NEXT_OFFSET, headers::offset(*tail))
            }
            Refusal::Replaced => error(ErrorCode::STREAM_REPLACED),
            Refusal::NeedsDurable(_) => error(ErrorCode::INVALID_HEADER),
            Refusal::KeyConflict => error(ErrorCode::IDEMPOTENCY_CONFLICT),
            Refusal::OverQuota(..) => error(ErrorCode::QUOTA_EXCEEDED),
            Refusal::InvalidPath(_) | Refusal::PathTooLong { .. } => error(ErrorCode::INVALID_PATH),
            Refusal::InvalidJson(_) | Refusal::JsonTooDeep { .. } => error(ErrorCode::INVALID_JSON),
            Refusal::EmptyArray => error(ErrorCode::EMPTY_BODY),
            Refusal::InvalidOffset(_) | Refusal::SubOffsetOvershoots => error(ErrorCode::INVALID_OFFSET),
            Refusal::StaleOffset => error(ErrorCode::STALE_OFFSET),
            Refusal::Trimmed { start } => {
                error(ErrorCode::OFFSET_TRIMMED).with(headers::START_OFFSET, headers::offset(*start))
            }
            Refusal::NeedsJson(_)
            | Refusal::BytesOfJson
            | Refusal::NoSuchMessage { .. }
            | Refusal::NoSuchByte { .. } => error(ErrorCode::INVALID_QUERY),
            Refusal::ForkTooDeep { .. } => error(ErrorCode::FORK_TOO_DEEP),
            Refusal::Subscription(rejection) => rejection.clone().into(),
        }
    }
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        let error = |code| Self::new(code, &rejection);
        match &rejection {
            Rejection::Invalid(_) | Rejection::TooManyStreams | Rejection::WrongType(_) => {
                error(ErrorCode::INVALID_REQUEST)
            }
            Rejection::Target(_) => error(ErrorCode::WEBHOOK_URL_REJECTED),
            Rejection::NotFound => error(ErrorCode::SUBSCRIPTION_NOT_FOUND),
            Rejection::Exists => error(ErrorCode::SUBSCRIPTION_EXISTS),
            Rejection::TooMany(_) => error(ErrorCode::QUOTA_EXCEEDED),
            Rejection::BadToken => error(ErrorCode::UNAUTHORIZED),
            Rejection::Fenced => error(ErrorCode::FENCED),
            Rejection::AlreadyClaimed { holder, generation } => Self {
                fields: vec![
                    ("current_holder", holder.as_str().into()),
                    ("generation", (*generation).into()),
                ],
                ..error(ErrorCode::ALREADY_CLAIMED)
            },
            Rejection::NoPendingWork => error(ErrorCode::NO_PENDING_WORK),
            Rejection::NotLinked(_) => error(ErrorCode::STREAM_NOT_LINKED),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let code = match failure {
            Failure::Refused(refusal) => return refusal.into(),
            Failure::OverQuota(_) => ErrorCode::QUOTA_EXCEEDED,
            Failure::Overloaded(_) => ErrorCode::OVERLOADED,
            Failure::Unavailable | Failure::Vanished | Failure::Archive(_) => ErrorCode::UNAVAILABLE,
            Failure::DiskFull => ErrorCode::STORAGE_FULL,
            Failure::OutcomeUnknown => ErrorCode::OUTCOME_UNKNOWN,
            Failure::Internal(_) => ErrorCode::INTERNAL,
        };
        Self::new(code, failure)
    }
}

impl From<Denial> for ApiError {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::NoCredential | Denial::BadCredential(_) => Self::new(ErrorCode::UNAUTHORIZED, denial),
            Denial::NoGrant(_) => Self::new(ErrorCode::FORBIDDEN, denial),
            Denial::ProviderAway => Self::new(ErrorCode::UNAVAILABLE, denial),
            Denial::RateLimited(_, wait) => {
                Self::new(ErrorCode::RATE_LIMITED, denial).with(header::RETRY_AFTER, wait.as_secs() + 1)
            }
        }
    }
}
