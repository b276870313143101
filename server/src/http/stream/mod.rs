//! `/v1/stream/{path}`: one handler for each method.

mod append;
mod caching;
mod call;
mod content;
mod create;
mod pacing;
mod read;
mod read_options;
mod sse;

use std::sync::Arc;

use axum::{body::Body, response::Response};
use http::{HeaderValue, Method, StatusCode, header, request::Parts};

use self::call::{Call, empty};
use super::{
    app::{App, STREAM_ROOT},
    error::ApiError,
    fields, headers,
    query::{self, Query},
};
use crate::model::{Permission, StreamPath};

pub async fn handle(
    app: &Arc<App>,
    path: &str,
    request: &Parts,
    body: &mut Body,
) -> Result<Response, ApiError> {
    let caller = app.caller(request).await?;
    let path = StreamPath::from_url(path, app.config.limits.max_path_bytes)?;
    let call = Call { app, request, caller, path };
    // The larger futures are boxed, so that an append's stays small.
    match request.method {
        Method::POST => append::append(&call, body).await,
        Method::PUT => {
            call.caller.check(Permission::Create, &call.path)?;
            Box::pin(create::create(&call, body)).await
        }
        Method::DELETE => Box::pin(delete(&call)).await,
        Method::GET => {
            app.check_read(&call.caller, &call.path)?;
            Ok(Box::pin(read::read(&call)).await?.map(|body| pacing::paced(body, &call.caller)))
        }
        Method::HEAD => Box::pin(describe(&call)).await,
        _ => {
            let allowed = HeaderValue::from_static("GET, HEAD, POST, PUT, DELETE, OPTIONS");
            Err(ApiError::method_not_allowed().with(header::ALLOW, allowed))
        }
    }
}

async fn delete(call: &Call<'_>) -> Result<Response, ApiError> {
    call.caller.check(Permission::Delete, &call.path)?;
    // Whoever names a part of the stream does not mean to lose all of it.
    let (query, remedy) = (
        Query::of(&call.request.uri),
        "DELETE removes the whole stream; to trim it, POST with Stream-Trim-Before",
    );
    if let Some(name) = read_options::SELECTORS.iter().find(|name| !matches!(query.text(name), Ok(None))) {
        return Err(query::invalid(format_args!("{name} cannot be used here: {remedy}")));
    }
    if call.request.headers.contains_key(headers::TRIM_BEFORE) {
        return Err(fields::invalid(&headers::TRIM_BEFORE, format_args!("cannot be used here: {remedy}")));
    }
    call.app.streams.writes.delete(&call.path, call.fields().if_id()?).await?;
    Ok(empty(StatusCode::NO_CONTENT))
}

async fn describe(call: &Call<'_>) -> Result<Response, ApiError> {
    // A producer learns no more than the answer to an append would tell it.
    let may_append = call.caller.check(Permission::Append, &call.path).is_ok();
    let producer = call.request.headers.get(headers::PRODUCER_ID).filter(|_| may_append);
    if producer.is_none() {
        call.app.check_read(&call.caller, &call.path)?;
    }
    let (head, mut response) = (call.app.streams.data.head(&call.path).await?.head, empty(StatusCode::OK));
    headers::describe(&head, response.headers_mut());
    if let Some(source) = call.app.source_of(&call.caller, &head) {
        let source = headers::value(format!("{STREAM_ROOT}{}", source.to_url()));
        response.headers_mut().insert(headers::FORK_SOURCE, source);
    }
    let state = producer.and_then(|id| head.producers.get(id.as_bytes().trim_ascii()));
    response.headers_mut().extend(state.into_iter().flat_map(headers::producer));
    Ok(response)
}
