//! The state that all connections and handlers share.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::request::Parts;
use tokio_util::sync::CancellationToken;
use tower_http::cors::CorsLayer;

use super::{body, compression::Compression, cors, error::ApiError, headers};
use crate::{
    access::{Access, Caller},
    config::{Config, ConfigError},
    streams::{Budget, Permit, Streams},
    telemetry::Metrics,
};

pub const STREAM_ROOT: &str = "/v1/stream/";
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

/// Which routes a listener serves.
#[derive(Debug, Clone, Copy)]
pub enum Surface {
    Streams,
    Metrics,
}

pub struct App {
    pub streams: Arc<Streams>,
    pub(super) config: Arc<Config>,
    pub(super) access: Access,
    pub(super) metrics: Arc<Metrics>,
    address: SocketAddr,
    pub(super) cors: CorsLayer,
    pub(super) bodies: body::Bodies,
    pub(super) compression: Compression,
    pub(super) connections: Budget,
    pub(super) live_readers: Budget,
    /// Large pages that are being sent. Each holds some memory, and one HTTP/2 connection can carry hundreds.
    pub(super) pages: Budget,
    pub(super) next_request_id: AtomicU64,
    /// The first step of a drain: `/readyz` fails, and connections are not kept alive.
    pub(super) is_draining: AtomicBool,
    /// The second: no connection is accepted, and live reads end.
    pub(super) closing: CancellationToken,
}

impl App {
    pub fn start(
        streams: Arc<Streams>,
        config: Arc<Config>,
        access: Access,
        metrics: Arc<Metrics>,
        address: SocketAddr,
    ) -> Arc<Self> {
        let app = Arc::new(Self {
            cors: cors::layer(&access.origins),
            bodies: body::Bodies::new(&config.limits),
            compression: Compression::new(),
            connections: Budget::new(config.limits.connections),
            live_readers: Budget::new(config.limits.live_readers),
            pages: Budget::new(config.limits.connections),
            next_request_id: AtomicU64::new(crate::random::number()),
            is_draining: AtomicBool::new(false),
            closing: CancellationToken::new(),
            streams,
            config,
            access,
            metrics,
            address,
        });
        let owned = app.clone();
        app.streams.spawn(async move {
            loop {
                owned.metrics.tidy();
                owned.access.tidy();
                tokio::time::sleep(TIDY_INTERVAL).await;
            }
        });
        app
    }

    pub async fn drain(&self) {
        self.is_draining.store(true, Relaxed);
        tokio::time::sleep(self.config.drain_delay).await;
        self.closing.cancel();
    }

    /// Takes the credentials and secrets of `config`, and no other setting. May read the key file.
    pub fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        self.access.reload(config)?;
        self.streams.subscriptions.reload(config);
        Ok(())
    }

    /// A place among the caller's live readers, and one among the node's.
    pub(super) fn admit_live_reader(&self, caller: &Caller) -> Result<(Option<Permit>, Permit), ApiError> {
        let full = || ApiError::overloaded("it has too many live readers");
        Ok((caller.allowance.admit_live_reader()?, self.live_readers.try_take(1).ok_or_else(full)?))
    }

    /// The URL by which this request's client reaches the server, without a trailing slash.
    pub(super) fn base_url(&self, request: &Parts) -> String {
        if let Some(url) = &self.config.public_url {
            return url.base().to_owned();
        }
        let is_https = request
            .headers
            .get("x-forwarded-proto")
            .is_some_and(|scheme| scheme.as_bytes().starts_with(b"https"));
        let host = headers::host(&request.uri, &request.headers)
            .and_then(|host| host.parse::<http::uri::Authority>().ok());
        let host = host.map_or_else(|| self.address.to_string(), |host| host.to_string());
        format!("{}://{host}", if is_https { "https" } else { "http" })
    }
}
