//! `/v1/stream/__ds/`: subscriptions, and the keys that sign their webhooks.

mod call;
mod keys;
mod manage;
mod work;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
    routing::any,
};
use http::{HeaderValue, header};

use self::call::{Call, ROOT};
use super::{
    app::{App, Surface},
    error::ApiError,
    headers::NO_STORE,
};
use crate::model::{
    Refusal,
    subscription::{Delivery, Name},
};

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
        ("GET" | "HEAD", ["subscriptions"]) => return manage::list(call).await,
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
        (_, ["jwks.json" | "subscriptions"]) => "GET, HEAD, OPTIONS",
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
