//! Routes a request to its handler, logs it, and adds the headers that every response has.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use axum::{Router, body::Body, extract::Request, response::IntoResponse, response::Response, routing::get};
use http::{HeaderValue, Method, StatusCode, header, request::Parts};
use tower::{Layer, ServiceExt, service_fn};

use super::{
    app::{App, STREAM_ROOT, Surface},
    cors,
    error::{ApiError, ErrorCode},
    headers, health, list, openapi, stream, subscriptions, tenants, ui,
};
use crate::telemetry::Operation;

/// The routes of one listener.
pub struct Site {
    pub app: Arc<App>,
    surface: Surface,
    /// Every route but `/v1/stream/{path}`, which skips the router: it is the hot path, and needs the raw URL.
    router: Router,
}

impl Site {
    pub fn new(app: &Arc<App>, surface: Surface) -> Self {
        let mut router = health::routes(app, surface);
        if matches!(surface, Surface::Streams) {
            router = router
                .route("/v1/streams", get(list::list).delete(tenants::erase))
                .route("/v1/usage", get(tenants::usage))
                .route("/v1/erasures", get(tenants::erasure))
                .route("/openapi.json", get(openapi::description));
            if !app.config.no_ui {
                router = router.merge(ui::routes());
            }
        }
        let router = router
            .merge(subscriptions::routes(surface))
            .fallback(async || {
                ApiError::new(
                    ErrorCode::NOT_FOUND,
                    "there is no such route; streams are at /v1/stream/{path}, and /openapi.json lists all routes",
                )
            })
            .method_not_allowed_fallback(async || ApiError::method_not_allowed())
            .with_state(app.clone());
        Self { app: app.clone(), surface, router }
    }

    /// Borrows the request, since each future that owned it would hold two more copies.
    pub async fn respond(&self, head: &mut Parts, body: &mut Body, is_over_limit: bool) -> Response {
        let (app, started) = (&self.app, Instant::now());
        headers::remove_empty(&mut head.headers);
        let (operation, id) = (operation(head), request_id(app, head));

        let mut response = if head.method == Method::OPTIONS || head.headers.contains_key(header::ORIGIN) {
            Box::pin(self.route_for_browser(head, body, is_over_limit)).await
        } else {
            let mut response = self.route(head, body, is_over_limit).await;
            if head.method == Method::GET {
                // Or a cache could give a browser this response, which has no CORS headers.
                response.headers_mut().append(header::VARY, HeaderValue::from_static("origin"));
            }
            response
        };

        let Parts { method, uri, version, .. } = &*head;
        let (status, took) = (response.status(), started.elapsed());
        app.metrics.request(operation, status.as_u16(), took);
        let code = response.extensions().get::<ErrorCode>().map(|code| code.name);
        // The path only: the query may hold a token.
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(
                    request_id = id.to_str().unwrap_or_default(),
                    method = method.as_str(),
                    path = uri.path(),
                    status = status.as_u16(),
                    code,
                    ms = took.as_secs_f64() * 1000.0,
                    "request"
                )
            };
        }
        if status.is_server_error() && code != Some(ErrorCode::OVERLOADED.name) && uri.path() != "/readyz" {
            log!(warn);
        } else {
            log!(debug);
        }

        let headers = response.headers_mut();
        headers.insert(headers::REQUEST_ID, id);
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        if status != StatusCode::NO_CONTENT || method == Method::GET {
            let policy = if app.access.origins.allows_any() { "cross-origin" } else { "same-site" };
            headers.insert(headers::RESOURCE_POLICY, HeaderValue::from_static(policy));
        }
        if *version <= http::Version::HTTP_11 && (is_over_limit || app.is_draining.load(Relaxed)) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    async fn route_for_browser(&self, head: &mut Parts, body: &mut Body, is_over_limit: bool) -> Response {
        let routes = service_fn(async |request: Request| {
            let (mut head, mut body) = request.into_parts();
            Ok::<_, Infallible>(self.route(&mut head, &mut body, is_over_limit).await)
        });
        let Ok(response) = self.app.cors.layer(routes).oneshot(take_request(head, body)).await;
        response
    }

    async fn route(&self, head: &mut Parts, body: &mut Body, is_over_limit: bool) -> Response {
        // A node that is full is still alive.
        let refusal = match is_over_limit && head.uri.path() != "/healthz" {
            true => Some(ApiError::overloaded("it has too many connections")),
            false => cors::check(&self.app.access, head).err(),
        };
        let response = match (refusal, self.surface, stream_path(&head.uri)) {
            (Some(refusal), ..) => Err(refusal),
            (_, Surface::Streams, Some(path)) => stream::handle(&self.app, path, head, body).await,
            _ => {
                let Ok(response) = Box::pin(self.router.clone().oneshot(take_request(head, body))).await;
                return response;
            }
        };
        self.app.bodies.discard(std::mem::take(body));
        response.unwrap_or_else(|error| error.for_request(&head.headers).into_response())
    }
}

/// Moves the headers and the body into an owned request. `head` keeps its method and URL, for the log.
fn take_request(head: &mut Parts, body: &mut Body) -> Request {
    let headers = std::mem::take(&mut head.headers);
    let mut request = Request::from_parts(head.clone(), std::mem::take(body));
    *request.headers_mut() = headers;
    request
}

/// The encoded path of the stream that a URL names.
fn stream_path(uri: &http::Uri) -> Option<&str> {
    uri.path().strip_prefix(STREAM_ROOT).filter(|path| !path.starts_with("__ds/"))
}

fn operation(request: &Parts) -> Operation {
    let has =
        |parameter| request.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == parameter));
    match request.method {
        _ if stream_path(&request.uri).is_none() => Operation::Other,
        Method::POST => Operation::Append,
        Method::PUT => Operation::Create,
        Method::DELETE => Operation::Delete,
        Method::HEAD => Operation::Head,
        Method::GET if has("live=sse") => Operation::Sse,
        Method::GET if has("live=long-poll") => Operation::LongPoll,
        Method::GET => Operation::Read,
        _ => Operation::Other,
    }
}

/// The caller's id if it is plain enough to log, or else a new one.
fn request_id(app: &App, request: &Parts) -> HeaderValue {
    let is_plain = |id: &&HeaderValue| {
        (1..=128).contains(&id.len())
            && id.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=".contains(byte))
    };
    let sent = request.headers.get(headers::REQUEST_ID).filter(is_plain);
    sent.cloned().unwrap_or_else(|| app.next_request_id.fetch_add(1, Relaxed).into())
}
