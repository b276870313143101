//! The key set, and its rotation.

use axum::{Json, response::IntoResponse, response::Response};
use http::header;
use serde_json::json;

use super::call::Call;
use crate::{http::error::ApiError, model::Permission, model::rfc3339, model::subscription::SigningKey};

/// Needs no credential: receivers have none, and the keys are public.
pub async fn list(call: Call<'_>) -> Result<Response, ApiError> {
    let keys: Vec<_> =
        call.app.streams.subscriptions.key_ring().await?.published().iter().map(SigningKey::jwk).collect();
    let headers =
        [(header::CONTENT_TYPE, "application/jwk-set+json"), (header::CACHE_CONTROL, "public, max-age=300")];
    Ok((headers, json!({ "keys": keys }).to_string()).into_response())
}

pub async fn rotate(mut call: Call<'_>) -> Result<Response, ApiError> {
    /// A misspelt `revoke` must not pass for a rotation that leaves a leaked key in place.
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a JSON object")]
    struct Request {
        #[serde(default)]
        revoke: bool,
    }
    call.admin().await?.check_everywhere(Permission::Admin)?;
    let Request { revoke } = call.json().await?;
    let key = call.app.streams.subscriptions.rotate_keys(revoke).await?;
    Ok(Json(json!({ "kid": key.id(), "signs_from": rfc3339::format(key.signs_from) })).into_response())
}
