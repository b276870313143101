//! Creating, listing, reading and deleting subscriptions, and their explicit streams.

use axum::{Json, response::IntoResponse, response::Response};
use http::StatusCode;
use serde_json::{Value, json};

use super::call::{Call, ROOT, Reach, check_reach, no_content};
use crate::{
    access::Denial,
    http::{
        app::App,
        error::{ApiError, ErrorCode},
        query::Query,
    },
    model::{
        Permission, StreamPath, rfc3339,
        subscription::{Definition, Name, Phase, Subscription, stream_paths},
    },
    streams::Bookmark,
};

pub async fn create(mut call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    let (app, caller) = (call.app, call.admin().await?);
    let (config, base) = (&app.config, app.base_url(call.request));
    let definition = Definition::parse(
        &call.bytes().await?,
        config.limits.max_path_bytes,
        config.allow_loopback_webhooks,
    )?;
    check_reach(&caller, &definition.terms, &definition.streams)?;
    // Streams outside the caller's grants may have been added since it was created.
    if let Some(existing) = unless_missing(app.streams.subscriptions.get(&name).await.map_err(Into::into))?
        && app.reach(&caller, &existing).await? != Reach::All
    {
        return Err(Denial::NoGrant(Permission::Admin).into());
    }
    let (subscription, is_new) = app.streams.subscriptions.create(&name, &definition, &base).await?;
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(describe(app, &base, &subscription, "").await?)).into_response())
}

/// A page looks at no more subscriptions than it could hold, so it may be short or empty.
pub async fn list(call: Call<'_>) -> Result<Response, ApiError> {
    let (app, caller, query) = (call.app, call.admin().await?, Query::of(&call.request.uri));
    let (mut passed, limit) = (Bookmark::parse(query.bound("after")?), query.page_size()?);
    let (found, mut entries) = (app.streams.subscriptions.page(&passed, limit).await?, Vec::new());
    for subscription in &found {
        passed.hidden = Some(subscription.id);
        if app.reach(&caller, subscription).await? == Reach::All {
            subscription.name.as_str().clone_into(&mut passed.after);
            entries.push(summary(subscription));
        }
    }
    let next = (found.len() == limit).then(|| passed.to_string());
    Ok(Json(json!({ "subscriptions": entries, "next": next })).into_response())
}

pub async fn read(call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    let subscription = call.app.subscription_of(&call.admin().await?, &name).await?;
    let query = Query::of(&call.request.uri);
    let from = query.bound("from")?;
    Ok(Json(describe(call.app, &call.app.base_url(call.request), &subscription, from).await?).into_response())
}

pub async fn delete(call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    match unless_missing(call.app.subscription_of(&call.admin().await?, &name).await)? {
        Some(subscription) => call.app.streams.subscriptions.delete(subscription.id).await?,
        None => call.app.streams.subscriptions.wait_until_safe().await?,
    }
    no_content()
}

pub async fn link(mut call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    #[derive(serde::Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Request {
        streams: Vec<String>,
    }
    let (app, caller) = (call.app, call.admin().await?);
    let paths = stream_paths(&call.json::<Request>().await?.streams, app.config.limits.max_path_bytes)?;
    let subscription = app.subscription_of(&caller, &name).await?;
    check_reach(&caller, &subscription.spec.terms, &paths)?;
    app.streams.subscriptions.link(subscription.id, &paths).await?;
    no_content()
}

pub async fn unlink(call: Call<'_>, name: Name, path: &str) -> Result<Response, ApiError> {
    let subscription = call.app.subscription_of(&call.admin().await?, &name).await?;
    let path = StreamPath::from_url(path, call.app.config.limits.max_path_bytes)?;
    call.app.streams.subscriptions.unlink(subscription.id, &path).await?;
    no_content()
}

fn unless_missing(found: Result<Subscription, ApiError>) -> Result<Option<Subscription>, ApiError> {
    match found {
        Err(error) if error.code == ErrorCode::SUBSCRIPTION_NOT_FOUND => Ok(None),
        found => found.map(Some),
    }
}

async fn describe(app: &App, base: &str, subscription: &Subscription, from: &str) -> Result<Value, ApiError> {
    let (mut state, (streams, next)) =
        (summary(subscription), app.streams.subscriptions.cursors(subscription, from).await?);
    (state["streams"], state["streams_next"]) = (json!(streams), next.into());
    if subscription.spec.terms.webhook_url().is_some() {
        let kid = app.streams.subscriptions.key_ring().await?.signer().map(|key| key.id());
        state["webhook"]["signing"] =
            json!({ "alg": "ed25519", "kid": kid, "jwks_url": format!("{base}{ROOT}jwks.json") });
    }
    Ok(state)
}

/// All that the subscription's own row says.
fn summary(subscription: &Subscription) -> Value {
    let (terms, state) = (&subscription.spec.terms, &subscription.state);
    let retry_at = subscription.due_at.filter(|_| state.failures > 0 && state.phase != Phase::Delivering);
    json!({
        "id": subscription.name,
        "subscription_id": subscription.name,
        "type": terms.delivery.kind(),
        "pattern": terms.pattern,
        "webhook": terms.webhook_url().map(|url| json!({ "url": url })),
        "wake_stream": terms.wake_stream(),
        "lease_ttl_ms": terms.lease_ttl_ms,
        "created_at": rfc3339::format(subscription.spec.created_at),
        "description": terms.description,
        "status": if state.failures > 0 { "failed" } else { "active" },
        "generation": state.generation,
        "holder": if let Phase::Held { worker } = &state.phase { Some(worker) } else { None },
        "last_error": state.last_error,
        "next_attempt_at": retry_at.map(rfc3339::format),
    })
}
