//! `/v1/stream/__ds/`: subscriptions, and the keys that sign their webhooks.

mod keys;
mod manage;
mod work;

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::any,
};
use http::{HeaderValue, StatusCode, header, request::Parts};
use serde::de::DeserializeOwned;

use super::{
    App, Surface,
    error::{ApiError, ErrorCode},
    headers::NO_STORE,
};
use crate::{
    access::{Caller, Permission},
    model::{
        Refusal, StreamPath,
        subscription::{Delivery, Name, Rejection, Subscription, Terms},
    },
};

pub const ROOT: &str = "/v1/stream/__ds/";
const MAX_BODY_BYTES: usize = 1 << 20;

pub fn routes(surface: Surface) -> Router<Arc<App>> {
    match surface {
        Surface::Streams => {
            Router::new().route(ROOT, any(handle)).route("/v1/stream/__ds/{*rest}", any(handle))
        }
        Surface::Metrics => Router::new(),
    }
}

async fn handle(State(app): State<Arc<App>>, request: Request) -> Response {
    let (request, mut body) = request.into_parts();
    let mut response = route(Call { app: &app, request: &request, body: &mut body }).await.into_response();
    app.bodies.discard(body);
    response.headers_mut().entry(header::CACHE_CONTROL).or_insert(NO_STORE);
    response
}

/// By the raw path, since an id or a stream's path may hold an escaped slash.
async fn route(call: Call<'_>) -> Result<Response, ApiError> {
    let request = call.request;
    let parts: Vec<_> = request.uri.path().strip_prefix(ROOT).unwrap_or_default().splitn(4, '/').collect();
    let name = || Name::from_url(parts[1]);
    let allowed = match (request.method.as_str(), &parts[..]) {
        ("GET" | "HEAD", ["jwks.json"]) => return keys::list(call).await,
        ("POST", ["keys", "rotate"]) => return keys::rotate(call).await,
        ("PUT", ["subscriptions", _]) => return manage::create(call, name()?).await,
        ("GET" | "HEAD", ["subscriptions", _]) => return manage::read(call, name()?).await,
        ("DELETE", ["subscriptions", _]) => return manage::delete(call, name()?).await,
        ("POST", ["subscriptions", _, "streams"]) => return manage::link(call, name()?).await,
        ("DELETE", ["subscriptions", _, "streams", path]) => {
            return manage::unlink(call, name()?, path).await;
        }
        ("POST", ["subscriptions", _, "claim"]) => return work::claim(call, name()?).await,
        ("POST", ["subscriptions", _, "ack"]) => return work::ack(call, name()?, Delivery::PULL_WAKE).await,
        ("POST", ["subscriptions", _, "callback"]) => {
            return work::ack(call, name()?, Delivery::WEBHOOK).await;
        }
        ("POST", ["subscriptions", _, "release"]) => return work::release(call, name()?).await,
        (_, ["jwks.json"]) => "GET, HEAD, OPTIONS",
        (_, ["subscriptions", _]) => "GET, HEAD, PUT, DELETE, OPTIONS",
        (_, ["subscriptions", _, "streams", _]) => "DELETE, OPTIONS",
        (
            _,
            ["keys", "rotate"] | ["subscriptions", _, "streams" | "claim" | "ack" | "callback" | "release"],
        ) => "POST, OPTIONS",
        _ => {
            return Err(
                Refusal::InvalidPath("paths under __ds are reserved, and this one is no route").into()
            );
        }
    };
    Err(ApiError::method_not_allowed().with(header::ALLOW, HeaderValue::from_static(allowed)))
}

struct Call<'a> {
    app: &'a App,
    request: &'a Parts,
    body: &'a mut Body,
}

impl Call<'_> {
    async fn bytes(&mut self) -> Result<Vec<u8>, ApiError> {
        let (bytes, _room) = self.app.bodies.read(&self.request.headers, self.body).await?;
        if bytes.len() > MAX_BODY_BYTES {
            let message = format_args!("the body is larger than the limit of {MAX_BODY_BYTES} bytes");
            return Err(ApiError::new(ErrorCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(bytes)
    }

    /// An empty body counts as `{}`.
    async fn json<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let bytes = self.bytes().await?;
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map_err(|error| Rejection::Invalid(format!("the body is wrong: {error}")).into())
    }

    /// A caller with `admin` on something. What it must cover is checked once that is known.
    fn admin(&self) -> Result<Caller, ApiError> {
        let caller = self.app.caller(self.request)?;
        caller.check_grants(Permission::Admin, |_| true)?;
        Ok(caller)
    }
}

impl App {
    /// The subscription, if the caller has `admin` on all that it watches and wakes into.
    async fn subscription_of(&self, caller: &Caller, name: &Name) -> Result<Subscription, ApiError> {
        let subscription = self.streams.subscription(name).await?;
        if caller.check_everywhere(Permission::Admin).is_err() {
            let explicit = self.streams.explicit_streams(subscription.id).await?;
            check_reach(caller, &subscription.spec.terms, &explicit)?;
        }
        Ok(subscription)
    }
}

fn check_reach(caller: &Caller, terms: &Terms, streams: &[StreamPath]) -> Result<(), ApiError> {
    if let Some(pattern) = &terms.pattern {
        caller.check_grants(Permission::Admin, |grant| grant.stream.covers(pattern))?;
    }
    let wake_stream = terms.wake_stream().map(StreamPath::stored);
    Ok(streams.iter().chain(&wake_stream).try_for_each(|path| caller.check(Permission::Admin, path))?)
}

fn no_content() -> Result<Response, ApiError> {
    Ok(StatusCode::NO_CONTENT.into_response())
}
