//! `GET /v1/streams`: the streams that the caller may read, paged by path.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Response},
};
use http::{header, request::Parts};
use serde::Serialize;

use super::{
    app::App,
    error::ApiError,
    headers::NO_STORE,
    query::{Query, invalid},
};
use crate::{
    access::{Caller, Denial, Permission},
    model::{Head, Lifetime, Scope, rfc3339},
    streams::Bookmark,
};

const DEFAULT_LIMIT: i64 = 100;
const MAX_LIMIT: i64 = 1000;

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
}

impl<'a> Entry<'a> {
    fn of(head: &'a Head) -> Self {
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
            ttl_seconds: spec.lifetime.and_then(Lifetime::ttl_seconds),
            expires_at: spec.lifetime.and_then(Lifetime::expires_at).map(rfc3339::format),
        }
    }
}

pub async fn list(State(app): State<Arc<App>>, request: Parts) -> Result<Response, ApiError> {
    let caller = app.caller(&request)?;
    let scope = readable_scope(&app, &caller)?;
    let query = Query::of(&request.uri);
    let text = |name| match query.text(name)?.unwrap_or_default() {
        text if text.contains('\0') => Err(invalid(format_args!("{name} holds a NUL character"))),
        text => Ok(text),
    };
    let (scope, after) = (scope.under(text("prefix")?), Bookmark::parse(text("after")?));
    let limit = query.number("limit", 1)?.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT) as usize;

    let listing =
        app.streams.listings.page(&scope, |path| app.check_read(&caller, path).is_ok(), after, limit).await?;
    let streams = listing.heads.iter().map(Entry::of).collect();
    let page = Page { streams, next: listing.next.map(|next| next.to_string()) };
    Ok(([(header::CACHE_CONTROL, NO_STORE)], Json(page)).into_response())
}

/// Where the streams lie that grants or rules may let the caller read.
fn readable_scope(app: &App, caller: &Caller) -> Result<Scope, Denial> {
    let rules = app.streams.rules();
    let mut public = rules.rules.iter().filter(|rule| rule.policy.public_read).peekable();
    let mut scope = Scope::default();
    match caller {
        _ if rules.fallback.public_read => return Ok(Scope::everything()),
        Caller::Trusted => return Ok(Scope::everything()),
        Caller::Anonymous if public.peek().is_none() => return Err(Denial::NoCredential),
        Caller::Anonymous => {}
        Caller::Bearer(token) => {
            let grants = token.grants.iter().filter(|grant| grant.allow.contains(&Permission::Read));
            grants.for_each(|grant| scope.add_glob(&grant.stream));
        }
    }
    public.for_each(|rule| scope.add(&rule.matcher));
    Ok(scope)
}
