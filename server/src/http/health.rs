//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use axum::{
    Router,
    extract::State,
    response::{IntoResponse, Response},
    routing::get,
};
use http::{header, request::Parts};

use super::{
    app::{App, Surface},
    error::{ApiError, ErrorCode},
    headers::NO_STORE,
};
use crate::model::Permission;

pub fn routes(app: &App, surface: Surface) -> Router<Arc<App>> {
    let router = Router::new().route("/healthz", get(async || ok(Vec::new()))).route("/readyz", get(ready));
    match surface {
        Surface::Metrics => {
            router.route("/metrics", get(async |State(app): State<Arc<App>>| metrics(&app).await))
        }
        Surface::Streams if app.config.metrics_listen.is_none() => {
            router.route("/metrics", get(guarded_metrics))
        }
        Surface::Streams => router,
    }
}

fn ok(troubles: Vec<String>) -> Response {
    let text = troubles.into_iter().fold("ok\n".to_owned(), |text, trouble| text + &trouble + "\n");
    ([(header::CACHE_CONTROL, NO_STORE)], text).into_response()
}

async fn ready(State(app): State<Arc<App>>) -> Result<Response, ApiError> {
    if app.is_draining.load(Relaxed) {
        return Err(ApiError::new(ErrorCode::UNAVAILABLE, "the server is shutting down"));
    }
    let troubles =
        app.streams.check_ready().await.map_err(|reason| ApiError::new(ErrorCode::UNAVAILABLE, reason))?;
    Ok(ok(troubles))
}

async fn guarded_metrics(State(app): State<Arc<App>>, request: Parts) -> Result<Response, ApiError> {
    app.caller(&request).await?.check_everywhere(Permission::Admin)?;
    Ok(metrics(&app).await)
}

async fn metrics(app: &App) -> Response {
    app.streams.sample_gauges().await;
    app.metrics.connections.set(app.connections.used() as f64);
    app.metrics.live_readers.set(app.live_readers.used() as f64);
    app.metrics.bytes_in_flight.set(app.bodies.used() as f64);
    let headers = [(header::CONTENT_TYPE, "text/plain; version=0.0.4"), (header::CACHE_CONTROL, "no-store")];
    (headers, app.metrics.render(&app.streams.workers())).into_response()
}
