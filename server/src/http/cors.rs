//! What browsers are told, and which pages an open server turns away.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header, request::Parts};
use tower_http::cors::{AllowOrigin, CorsLayer};

use super::{
    error::{ApiError, ErrorCode},
    headers::*,
};
use crate::access::{Access, Origins};

/// Those that go both ways.
const SHARED: [HeaderName; 9] =
    [CLOSED, CLOSE_REASON, IDLE_CLOSE, DURABILITY, TTL, EXPIRES_AT, PRODUCER_EPOCH, PRODUCER_SEQ, REQUEST_ID];
const REQUEST: [HeaderName; 15] = [
    header::AUTHORIZATION,
    header::CACHE_CONTROL,
    header::CONTENT_TYPE,
    header::IF_MATCH,
    header::IF_NONE_MATCH,
    IDEMPOTENCY_KEY,
    LAST_EVENT_ID,
    IF_ID,
    CREATE,
    TRIM_BEFORE,
    SEQ,
    FORKED_FROM,
    FORK_OFFSET,
    FORK_SUB_OFFSET,
    PRODUCER_ID,
];
const RESPONSE: [HeaderName; 19] = [
    header::ETAG,
    header::LOCATION,
    header::RETRY_AFTER,
    REPLAYED,
    FIRST_OFFSET,
    FIRST_MESSAGE,
    NEXT_MESSAGE,
    COMMIT_TIMES,
    ID,
    FORK_SOURCE,
    NEXT_OFFSET,
    START_OFFSET,
    UP_TO_DATE,
    CURSOR,
    GAP,
    SSE_DATA_ENCODING,
    PRODUCER_EXPECTED_SEQ,
    PRODUCER_RECEIVED_SEQ,
    PRODUCER_MAX_AGE,
];

fn allows(origins: &Origins, origin: &HeaderValue, uri: &Uri, headers: &HeaderMap) -> bool {
    origins.allows(origin.to_str().unwrap_or_default(), host(uri, headers))
}

pub fn layer(origins: &Origins) -> CorsLayer {
    let owned = origins.clone();
    let allowed = match origins.allows_any() {
        true => AllowOrigin::any(),
        false => AllowOrigin::predicate(move |origin, request| {
            allows(&owned, origin, &request.uri, &request.headers)
        }),
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::DELETE])
        .allow_headers([&SHARED[..], &REQUEST].concat())
        .expose_headers([&SHARED[..], &RESPONSE].concat())
        .vary([header::ORIGIN])
        .max_age(Duration::from_secs(7200))
}

/// CORS only hides the response: a page can still send a plain POST. Without credentials, that would write.
pub fn check(access: &Access, request: &Parts) -> Result<(), ApiError> {
    match request.headers.get(header::ORIGIN) {
        Some(origin)
            if access.is_open() && !allows(&access.origins, origin, &request.uri, &request.headers) =>
        {
            Err(ApiError::new(
                ErrorCode::FORBIDDEN,
                "pages of this origin may not use the server; see --cors-origin",
            ))
        }
        _ => Ok(()),
    }
}
