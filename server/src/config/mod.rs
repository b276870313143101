//! Settings: their defaults, and the file, variables and flags that change them.

mod file;
mod flags;
mod rules;
mod tenants;
#[cfg(test)]
mod tests;
pub mod values;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

pub use flags::{ArchiveFlags, ConfigFlag, ServeFlags, StoreFlags, TokenFlags};
use serde::Deserialize;
pub use tenants::GrantTable;
use values::{
    LogFormat, LogLevel, OrNever, Secret, count, duration, list, maybe, positive_duration, size, text,
};

use crate::model::{MAX_PATH_BYTES, Quota, Rules};

/// One line that names the setting and the cause, and no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

const MIB: usize = 1 << 20;

/// The shape of the TOML file. Each field is described in `docs/configuration.md`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "text")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "maybe")]
    pub database_url: Option<Secret>,
    #[serde(deserialize_with = "maybe")]
    pub database_listen_url: Option<Secret>,
    #[serde(deserialize_with = "maybe")]
    pub data_dir: Option<PathBuf>,
    #[serde(deserialize_with = "maybe")]
    pub archive_url: Option<values::ArchiveUrl>,
    #[serde(deserialize_with = "maybe")]
    pub public_url: Option<values::PublicUrl>,
    #[serde(deserialize_with = "positive_duration")]
    pub long_poll_timeout: Duration,
    /// Zero leaves SSE responses open for ever.
    #[serde(deserialize_with = "duration")]
    pub sse_max_age: Duration,
    #[serde(deserialize_with = "positive_duration")]
    pub sse_keep_alive: Duration,
    #[serde(deserialize_with = "positive_duration")]
    pub database_wait: Duration,
    #[serde(deserialize_with = "duration")]
    pub drain_delay: Duration,
    #[serde(deserialize_with = "maybe")]
    pub metrics_listen: Option<SocketAddr>,
    #[serde(deserialize_with = "text")]
    pub log_format: LogFormat,
    #[serde(deserialize_with = "text")]
    pub log_level: LogLevel,
    pub no_ui: bool,

    pub allow_anonymous: bool,
    pub allow_loopback_webhooks: bool,
    #[serde(deserialize_with = "list")]
    pub api_key: Vec<Secret>,
    #[serde(deserialize_with = "maybe")]
    pub api_key_file: Option<PathBuf>,
    #[serde(deserialize_with = "list")]
    pub jwt_secret: Vec<Secret>,
    pub jwt_issuer: Option<String>,
    pub jwt_audience: Option<String>,
    #[serde(deserialize_with = "maybe")]
    pub jwks_url: Option<values::JwksUrl>,
    #[serde(deserialize_with = "list")]
    pub signing_key_secret: Vec<Secret>,
    #[serde(deserialize_with = "list")]
    pub cors_origin: Vec<values::AllowedOrigin>,

    pub access: tenants::AccessTable,
    #[serde(rename = "quotas", deserialize_with = "tenants::quota_list")]
    quota_tables: Vec<toml::Spanned<tenants::QuotaTable>>,
    /// Made from those tables once the whole file has been read.
    #[serde(skip)]
    pub quotas: Vec<Quota>,

    pub database: Database,
    pub limits: Limits,
    pub archive: Archive,
    packing: PackingTable,
    streams: rules::StreamsTable,
    /// Made from the last three once the whole file has been read.
    #[serde(skip)]
    pub rules: Rules,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 4437).into(),
            database_url: None,
            database_listen_url: None,
            data_dir: None,
            archive_url: None,
            public_url: None,
            // Stock clients give up after 30 s of silence.
            long_poll_timeout: Duration::from_secs(20),
            sse_max_age: Duration::from_secs(60),
            sse_keep_alive: Duration::from_secs(15),
            database_wait: Duration::from_secs(10),
            drain_delay: Duration::ZERO,
            metrics_listen: None,
            log_format: LogFormat::Text,
            log_level: LogLevel(tracing::Level::INFO),
            no_ui: false,
            allow_anonymous: false,
            allow_loopback_webhooks: false,
            api_key: Vec::new(),
            api_key_file: None,
            jwt_secret: Vec::new(),
            jwt_issuer: None,
            jwt_audience: None,
            jwks_url: None,
            signing_key_secret: Vec::new(),
            access: tenants::AccessTable::default(),
            quota_tables: Vec::new(),
            quotas: Vec::new(),
            cors_origin: Vec::new(),
            database: Database::default(),
            limits: Limits::default(),
            archive: Archive::default(),
            packing: PackingTable::default(),
            streams: rules::StreamsTable::default(),
            rules: Rules::default(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [database]")]
pub struct Database {
    #[serde(deserialize_with = "count::<_, 1, 64>")]
    pub writers: usize,
    #[serde(deserialize_with = "count::<_, 1, 1024>")]
    pub pool_size: usize,
}

impl Default for Database {
    fn default() -> Self {
        Self { writers: 1, pool_size: 8 }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [packing]")]
struct PackingTable {
    #[serde(deserialize_with = "maybe")]
    after: Option<OrNever>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [archive]")]
pub struct Archive {
    #[serde(deserialize_with = "maybe")]
    after: Option<OrNever>,
    #[serde(deserialize_with = "duration")]
    pub keep_deleted: Duration,
}

impl Default for Archive {
    fn default() -> Self {
        // As long as managed databases keep their backups at most.
        Self { after: None, keep_deleted: Duration::from_secs(35 * 86_400) }
    }
}

const MANY: usize = 1_000_000_000;
/// PostgreSQL's values end at 1 GiB, and a batch holds an append and a little more.
const MAX_APPEND_BYTES: usize = 512 * MIB;
const MAX_BYTES: usize = usize::MAX / 8;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [limits]")]
pub struct Limits {
    #[serde(deserialize_with = "size::<_, 1, MAX_APPEND_BYTES>")]
    pub max_append_bytes: usize,
    #[serde(deserialize_with = "size::<_, 1, MAX_PATH_BYTES>")]
    pub max_path_bytes: usize,
    /// For each header value that is stored. A producer's id must fit in an index entry, as a path must.
    #[serde(deserialize_with = "size::<_, 1, MAX_PATH_BYTES>")]
    pub max_header_bytes: usize,
    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub max_json_depth: usize,
    #[serde(deserialize_with = "count::<_, 0, 1024>")]
    pub max_fork_depth: usize,
    #[serde(deserialize_with = "size::<_, 1, MAX_BYTES>")]
    pub page_bytes: usize,
    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub page_messages: usize,

    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub connections: usize,
    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub live_readers: usize,
    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub queued_appends: usize,
    /// For the whole deployment. Zero is no limit.
    #[serde(deserialize_with = "count::<_, 0, MANY>")]
    pub subscriptions: usize,

    /// These three are for each credential. Zero is no limit.
    #[serde(deserialize_with = "count::<_, 0, MANY>")]
    pub requests_per_second: usize,
    #[serde(deserialize_with = "size::<_, 0, MAX_BYTES>")]
    pub bytes_per_second: usize,
    #[serde(deserialize_with = "count::<_, 0, MANY>")]
    pub live_readers_per_credential: usize,
    /// Tokens that agree in this claim count as one credential.
    pub count_by_claim: Option<String>,

    /// For each node. Past it, wakes come later and each covers more appends.
    #[serde(deserialize_with = "count::<_, 1, MANY>")]
    pub wakes_per_second: usize,

    #[serde(deserialize_with = "size::<_, 1, MAX_BYTES>")]
    pub bytes_in_flight: usize,
    #[serde(deserialize_with = "size::<_, 1, MAX_BYTES>")]
    pub read_buffer_bytes: usize,
    #[serde(deserialize_with = "size::<_, 0, MAX_BYTES>")]
    pub live_buffer_bytes: usize,
    #[serde(deserialize_with = "size::<_, 0, MAX_BYTES>")]
    pub read_cache_bytes: usize,
    #[serde(deserialize_with = "size::<_, 0, { 16 * 1024 * MIB }>")]
    pub head_cache_bytes: usize,
    /// On SQLite, where ephemeral messages are kept in memory.
    #[serde(deserialize_with = "size::<_, 1, MAX_BYTES>")]
    pub ephemeral_bytes: usize,

    #[serde(deserialize_with = "positive_duration")]
    pub header_timeout: Duration,
    #[serde(deserialize_with = "positive_duration")]
    pub body_timeout: Duration,
    #[serde(deserialize_with = "positive_duration")]
    pub send_timeout: Duration,
    #[serde(deserialize_with = "positive_duration")]
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_append_bytes: 16 * MIB,
            max_path_bytes: 1024,
            max_header_bytes: 1024,
            max_json_depth: 128,
            max_fork_depth: 64,
            page_bytes: 64 * MIB,
            // The stock JavaScript client overflows its stack on not many more.
            page_messages: 100_000,
            connections: 30_000,
            live_readers: 20_000,
            queued_appends: 16_384,
            subscriptions: 0,
            requests_per_second: 0,
            bytes_per_second: 0,
            live_readers_per_credential: 0,
            count_by_claim: None,
            wakes_per_second: 500,
            bytes_in_flight: 96 * MIB,
            read_buffer_bytes: 64 * MIB,
            live_buffer_bytes: 64 * MIB,
            read_cache_bytes: 128 * MIB,
            head_cache_bytes: 64 * MIB,
            ephemeral_bytes: 256 * MIB,
            header_timeout: Duration::from_secs(10),
            body_timeout: Duration::from_secs(60),
            send_timeout: Duration::from_secs(30),
            // Longer than the minute for which load balancers keep a connection, so that they close first.
            idle_timeout: Duration::from_secs(75),
        }
    }
}
