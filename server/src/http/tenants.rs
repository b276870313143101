//! The routes about all streams under a prefix: `GET /v1/usage`, `DELETE /v1/streams` and `GET /v1/erasures`.

use std::sync::Arc;

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::State,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header, request::Parts};
use serde_json::json;

use super::{
    app::App,
    error::{ApiError, ErrorCode},
    headers::{self, NO_STORE},
    query::{Query, invalid},
};
use crate::{
    access::Caller,
    model::{Permission, Prefix},
    streams::Remaining,
};

pub async fn usage(State(app): State<Arc<App>>, request: Parts) -> Result<Response, ApiError> {
    let caller = app.caller(&request).await?;
    let prefix = prefix(&caller, Permission::Read, &Query::of(&request.uri))?;
    Ok(([(header::CACHE_CONTROL, NO_STORE)], Json(app.streams.tenants.usage(&prefix).await?)).into_response())
}

pub async fn erase(State(app): State<Arc<App>>, request: Parts, body: Body) -> Result<Response, ApiError> {
    let (caller, query) = (app.caller(&request).await?, Query::of(&request.uri));
    let prefix = prefix_to_erase(&caller, &query)?;
    // Whoever adds `limit`, `after` or `dry-run` does not mean to lose everything.
    if query.names().any(|name| !matches!(name, "prefix" | "forks")) {
        return Err(invalid(
            "an erasure takes only prefix and forks; GET /v1/erasures shows what it would remove",
        ));
    } else if !body.is_end_stream() {
        return Err(ApiError::new(ErrorCode::INVALID_BODY, "an erasure takes no body"));
    }
    let with_forks = match query.text("forks")? {
        None => false,
        Some("delete") => true,
        Some(_) => return Err(invalid("forks can only be delete")),
    };
    if with_forks {
        let message = "forks may lie anywhere, so forks=delete needs a `delete` grant on **";
        caller
            .check_everywhere(Permission::Delete)
            .map_err(|_| ApiError::new(ErrorCode::FORBIDDEN, message))?;
    }
    app.streams.tenants.erase(&prefix, with_forks).await?;

    let encoded: String = form_urlencoded::byte_serialize(prefix.as_str().as_bytes()).collect();
    let location = headers::value(format!("{}/v1/erasures?prefix={encoded}", app.base_url(&request)));
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, location), (header::CACHE_CONTROL, NO_STORE)])
        .into_response())
}

pub async fn erasure(State(app): State<Arc<App>>, request: Parts) -> Result<Response, ApiError> {
    let caller = app.caller(&request).await?;
    let prefix = prefix_to_erase(&caller, &Query::of(&request.uri))?;
    let Remaining { usage, forks, leftovers } = app.streams.tenants.remaining(&prefix).await?;
    let may_know =
        |path: &_| app.check_read(&caller, path).or(caller.check(Permission::Delete, path)).is_ok();
    let named = forks.first.iter().filter(|(_, path)| may_know(path)).map(|(_, path)| path.as_str());
    let state = json!({
        "running": leftovers.is_being_erased,
        "streams": usage.streams,
        "bytes": usage.bytes,
        "freeing": leftovers.freeing,
        "objects": leftovers.objects,
        "fork_count": forks.count,
        "forks": Vec::from_iter(named),
    });
    Ok(([(header::CACHE_CONTROL, NO_STORE)], Json(state)).into_response())
}

/// The prefix that the query names, if the caller has the permission on all of it.
fn prefix(caller: &Caller, permission: Permission, query: &Query) -> Result<Prefix, ApiError> {
    caller.check_anywhere(permission)?;
    let text = query.text("prefix")?.unwrap_or_default();
    let prefix = Prefix::new(text).map_err(|cause| invalid(format_args!("prefix {cause}")))?;
    caller.check_all(permission, &prefix.glob()).map_err(|denial| {
        let hint = "a prefix also takes in longer names unless it ends in /";
        ApiError::new(ErrorCode::FORBIDDEN, format_args!("{denial} whole prefix; {hint}"))
    })?;
    Ok(prefix)
}

fn prefix_to_erase(caller: &Caller, query: &Query) -> Result<Prefix, ApiError> {
    caller.check_anywhere(Permission::Delete)?;
    if query.text("prefix")?.is_none_or(str::is_empty) {
        return Err(invalid("prefix is empty or missing; name what to erase, such as prefix=users/42/"));
    }
    prefix(caller, Permission::Delete, query)
}
