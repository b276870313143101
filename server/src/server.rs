//! Puts a server together, and takes it down in order.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{task::JoinHandle, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    access::Access,
    config::{Config, ConfigError, values::Secret},
    http::{App, Listener, Surface},
    store::{Bucket, OpenError, Store, postgres, sqlite::Sqlite},
    streams::Streams,
    telemetry::Metrics,
};

const ARCHIVE_CHECK: Duration = Duration::from_secs(2);

/// Why a server did not start: one line that names the cause, with no password in it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[non_exhaustive]
pub struct StartError(String);

impl From<ConfigError> for StartError {
    fn from(error: ConfigError) -> Self {
        Self(error.to_string())
    }
}

impl From<OpenError> for StartError {
    fn from(error: OpenError) -> Self {
        Self(error.to_string())
    }
}

/// Settings for a [`Server`]. Environment variables are not read, but for the credentials of an archive.
#[derive(Default, Clone)]
#[non_exhaustive]
#[must_use]
pub struct ServerBuilder {
    toml: String,
    listen: Option<SocketAddr>,
    store: Option<(Option<Secret>, Option<PathBuf>)>,
}

impl ServerBuilder {
    /// The address to serve on, in place of the TOML text's. The default is a free port on 127.0.0.1.
    pub fn listen(self, address: SocketAddr) -> Self {
        Self { listen: Some(address), ..self }
    }

    /// Keeps streams in SQLite in this directory. With no store named, it is `./tailwater-data`.
    pub fn data_dir(self, directory: impl AsRef<Path>) -> Self {
        Self { store: Some((None, Some(directory.as_ref().into()))), ..self }
    }

    /// Keeps streams in this PostgreSQL database.
    pub fn database_url(self, url: impl Into<String>) -> Self {
        Self { store: Some((Some(Secret(url.into())), None)), ..self }
    }

    /// All other settings, as the text of a configuration file.
    pub fn config_toml(self, toml: impl Into<String>) -> Self {
        Self { toml: toml.into(), ..self }
    }

    /// Opens the store and starts serving, on the current Tokio runtime.
    pub async fn start(self) -> Result<Server, StartError> {
        let mut config = Config::from_toml(&self.toml, "the configuration")?;
        let names_address = self.toml.parse::<toml::Table>().is_ok_and(|table| table.contains_key("listen"));
        let free_port = (!names_address).then_some((Ipv4Addr::LOCALHOST, 0).into());
        config.listen = self.listen.or(free_port).unwrap_or(config.listen);
        if let Some(store) = self.store {
            (config.database_url, config.data_dir) = store;
        }
        Server::start(config).await
    }
}

/// A running server. Dropping it shuts it down in the background.
#[non_exhaustive]
pub struct Server {
    url: String,
    store: String,
    app: Weak<App>,
    stop: DropGuard,
    running: JoinHandle<()>,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("url", &self.url).field("store", &self.store).finish()
    }
}

impl Server {
    /// Begins the settings for a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// Such as `http://127.0.0.1:4437`. Streams are under `/v1/stream/`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Finishes the appends in progress, ends live reads cleanly, and closes the store.
    pub async fn shutdown(self) {
        drop(self.stop);
        self.running.await.ok();
    }

    pub(crate) fn store(&self) -> &str {
        &self.store
    }

    /// Takes the credentials and secrets of the settings that `load` reads. After an error the old ones stay.
    pub(crate) async fn reload(
        &self,
        load: impl FnOnce() -> Result<Config, ConfigError> + Send + 'static,
    ) -> Result<(), ConfigError> {
        let Some(app) = self.app.upgrade() else { return Ok(()) };
        let owned = app.clone();
        let reloading = tokio::task::spawn_blocking(move || owned.reload(&load()?));
        reloading.await.map_err(|error| ConfigError(error.to_string()))??;
        app.streams.subscriptions.seal_keys().await;
        Ok(())
    }

    pub(crate) async fn start(config: Config) -> Result<Self, StartError> {
        let config = Arc::new(config);
        let access = Access::new(&config)?;
        let bind = |address| {
            Listener::bind(address).map_err(|e| StartError(format!("cannot listen on {address}: {e}")))
        };
        let (listener, metrics_listener) =
            (bind(config.listen)?, config.metrics_listen.map(bind).transpose()?);
        let (bucket, store) = (open_bucket(&config).await?, open_store(&config).await?);
        // A silent worker must not keep the node from starting.
        let shards = store.clone().shards();
        if bucket.is_none()
            && matches!(timeout(ARCHIVE_CHECK, shards.has_archived_segments()).await, Ok(Ok(true)))
        {
            tracing::error!(
                "the database has archived data, which this node cannot serve: set --archive-url"
            );
        }
        let (url, description) = (format!("http://{}", listener.address()), store.describe());

        let metrics = Arc::new(Metrics::new());
        let streams = Streams::start(store, bucket, config.clone(), metrics.clone());
        streams.subscriptions.seal_keys().await;
        let app = App::start(streams, config, access, metrics, listener.address());
        let stop = CancellationToken::new();
        let running = tokio::spawn(run(app.clone(), listener, metrics_listener, stop.clone()));
        Ok(Self { url, store: description, app: Arc::downgrade(&app), stop: stop.drop_guard(), running })
    }
}

pub(crate) async fn open_bucket(config: &Config) -> Result<Option<Bucket>, StartError> {
    match &config.archive_url {
        Some(_) if !config.rules.packing.is_on => Err(StartError(
            "only packed data is archived, so an archive URL cannot go with packing.after = \"never\"".into(),
        )),
        Some(url) => Ok(Some(Bucket::open(&url.0).await?)),
        None => Ok(None),
    }
}

/// Also brings the schema up to date.
pub(crate) async fn open_store(config: &Config) -> Result<Arc<dyn Store>, OpenError> {
    let Some(url) = &config.database_url else {
        let directory = config.data_dir.as_deref().unwrap_or(Path::new("./tailwater-data"));
        return Ok(Arc::new(Sqlite::open(directory, config.limits.ephemeral_bytes).await?));
    };
    let settings = postgres::Settings {
        url: url.0.clone(),
        listen_url: config.database_listen_url.as_ref().map(|url| url.0.clone()),
        pool_size: config.database.pool_size,
        writers: config.database.writers,
        connect_timeout: config.database_wait,
    };
    Ok(Arc::new(postgres::Postgres::open(&settings).await?))
}

async fn run(app: Arc<App>, listener: Listener, metrics: Option<Listener>, stop: CancellationToken) {
    let metrics = async {
        if let Some(listener) = metrics {
            listener.serve(&app, Surface::Metrics).await;
        }
    };
    let drain = async {
        stop.cancelled().await;
        app.drain().await;
    };
    tokio::join!(listener.serve(&app, Surface::Streams), metrics, drain);
    app.streams.stop().await;
}
