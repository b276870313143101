//! `GET /v1/streams`: the streams that the caller may read, paged by path.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{header, request::Parts};
use serde::Serialize;

use super::{app::App, error::ApiError, headers::NO_STORE, query::Query};
use crate::{
    access::{Caller, Denial},
    model::{Head, Lifetime, Permission, Scope, StreamPath, rfc3339},
    streams::Bookmark,
};

#[derive(Serialize)]
struct Page<'a> {
    streams: Vec<Entry<'a>>,
    next: Option<String>,
}

#[derive(Serialize)]
struct Entry<'a> {
    path: &'a str,
    content_type: &'a str,
    durability: &'static str,
    /// Of the durable data that retention has kept.
    size: i64,
    next_offset: String,
    closed: bool,
    close_reason: Option<&'a str>,
    ttl_seconds: Option<i64>,
    expires_at: Option<String>,
    idle_close_seconds: Option<i64>,
    forked_from: Option<&'a str>,
}

impl<'a> Entry<'a> {
    fn of(head: &'a Head, source: Option<&'a StreamPath>) -> Self {
        let spec = &head.spec;
        Self {
            path: spec.path.as_str(),
            content_type: spec.content_type.as_str(),
            durability: spec.mode.as_str(),
            size: head.tail.position - head.start.position,
            next_offset: head.tail_offset().to_string(),
            closed: head.closed,
            close_reason: head.close_reason.as_deref(),
            idle_close_seconds: spec.idle_close,
            forked_from: source.map(StreamPath::as_str),
            ttl_seconds: spec.lifetime.and_then(Lifetime::ttl_seconds),
            expires_at: spec.lifetime.and_then(Lifetime::expires_at).map(rfc3339::format),
        }
    }
}

pub async fn list(State(app): State<Arc<App>>, request: Parts) -> Result<Response, ApiError> {
    let caller = app.caller(&request).await?;
    let scope = readable_scope(&app, &caller)?;
    let query = Query::of(&request.uri);
    let (scope, after) = (scope.under(query.bound("prefix")?), Bookmark::parse(query.bound("after")?));
    let limit = query.page_size()?;

    let listing =
        app.streams.listings.page(&scope, |path| app.check_read(&caller, path).is_ok(), after, limit).await?;
    let streams = listing.heads.iter().map(|head| Entry::of(head, app.source_of(&caller, head))).collect();
    let page = Page { streams, next: listing.next.map(|next| next.to_string()) };
    Ok(([(header::CACHE_CONTROL, NO_STORE)], Json(page)).into_response())
}

/// Where the streams lie that grants or rules may let the caller read.
fn readable_scope(app: &App, caller: &Caller) -> Result<Scope, Denial> {
    let rules = app.streams.rules();
    let mut public = rules.rules.iter().filter(|rule| rule.policy.public_read).peekable();
    if rules.fallback.public_read || caller.check_everywhere(Permission::Read).is_ok() {
        return Ok(Scope::everything());
    } else if caller.is_anonymous() && public.peek().is_none() {
        return Err(Denial::NoCredential);
    }
    let mut scope = Scope::default();
    let grants = caller.grants().iter().filter(|grant| grant.allow.contains(&Permission::Read));
    grants.for_each(|grant| scope.add_glob(&grant.stream));
    public.for_each(|rule| scope.add(&rule.matcher));
    Ok(scope)
}
