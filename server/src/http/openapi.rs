//! `/openapi.json`: the description of the HTTP API, built in. It holds no data, so it needs no credential.

use axum::response::IntoResponse;
use http::header;

/// Written by hand. `conformance/tests/service/openapi.rs` fails when it and the server differ.
const DESCRIPTION: &str = include_str!("../../openapi.json");

pub async fn description() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-cache")], DESCRIPTION)
}
