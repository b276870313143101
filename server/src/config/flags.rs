//! Flags, each of which is also a `TAILWATER_*` variable and a key of the file, in that order of precedence.
//!
//! They are taken as text and parsed here, so that a wrong one gets one line and a secret is never echoed.

use std::path::PathBuf;

use clap::Args;

use super::{
    Config, ConfigError,
    values::{Positive, Secret, Setting},
};

#[derive(Debug, Clone, Args)]
pub struct ConfigFlag {
    /// A TOML file of settings and stream rules
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
}

#[derive(Clone, Args)]
pub struct StoreFlags {
    /// Keep streams in this PostgreSQL database [default: $DATABASE_URL, if no store is named]
    #[arg(long, value_name = "URL")]
    database_url: Option<String>,
    /// Keep streams in SQLite in this directory, for one node [default: ./tailwater-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    #[command(flatten)]
    config: ConfigFlag,
}

#[derive(Clone, Args)]
pub struct ArchiveFlags {
    #[command(flatten)]
    store: StoreFlags,
    /// The bucket for old data: s3://bucket/prefix, gs://..., az://... or file:///path
    #[arg(long, value_name = "URL")]
    archive_url: Option<String>,
}

#[derive(Clone, Args)]
pub struct TokenFlags {
    /// A secret that tokens are signed with; repeat it to rotate, newest first
    #[arg(long, value_name = "SECRET", allow_hyphen_values = true, help_heading = "Access")]
    jwt_secret: Vec<String>,
    /// The `iss` that tokens must have
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    jwt_issuer: Option<String>,
    /// The `aud` that tokens must have
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    jwt_audience: Option<String>,
}

#[derive(Clone, Args)]
#[command(after_help = "Each flag is also a variable (TAILWATER_LISTEN) and a key of the file (listen).")]
pub struct ServeFlags {
    /// The address to serve on [default: 127.0.0.1:4437]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    #[command(flatten)]
    store: ArchiveFlags,
    /// A direct connection for LISTEN, if --database-url leads to a transaction pooler
    #[arg(long, value_name = "URL")]
    database_listen_url: Option<String>,
    /// The URL by which clients reach the server [default: from each request]
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// How long a long-poll waits for data [default: 20s]
    #[arg(long, value_name = "DURATION")]
    long_poll_timeout: Option<String>,
    /// How long to keep serving after SIGTERM, while /readyz fails [default: 0s]
    #[arg(long, value_name = "DURATION")]
    drain_delay: Option<String>,
    /// Serve /metrics on this address instead, without credentials
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<String>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// error, warn, info, or debug, which logs every request [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<String>,
    /// Do not serve the inspector at /ui
    #[arg(long)]
    no_ui: bool,

    /// A service key, which may do everything; repeat it to rotate
    #[arg(long, value_name = "KEY", allow_hyphen_values = true, help_heading = "Access")]
    api_key: Vec<String>,
    /// A file of service keys, one a line
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    api_key_file: Option<String>,
    #[command(flatten)]
    tokens: TokenFlags,
    /// Also accept the tokens of the identity provider whose keys are here; needs an issuer and an audience
    #[arg(long, value_name = "URL", help_heading = "Access")]
    jwks_url: Option<String>,
    /// Encrypt the keys that sign webhooks under this secret; repeat it to rotate, newest first
    #[arg(long, value_name = "SECRET", allow_hyphen_values = true, help_heading = "Access")]
    signing_key_secret: Vec<String>,
    /// Serve without credentials beyond loopback, because a gateway does the checking
    #[arg(long, help_heading = "Access")]
    allow_anonymous: bool,
    /// Let webhooks go to this machine, also over plain HTTP, for development
    #[arg(long, help_heading = "Access")]
    allow_loopback_webhooks: bool,
    /// An origin whose pages may use the server, or *; may be repeated
    #[arg(long, value_name = "ORIGIN", help_heading = "Access")]
    cors_origin: Vec<String>,
}

/// An empty variable counts as unset, as compose files often leave them.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).filter(|value| !value.is_empty())
}

fn variable_name(flag: &str) -> String {
    format!("TAILWATER_{}", flag.to_ascii_uppercase().replace('-', "_"))
}

fn parse<T: Setting>(source: &str, text: &str) -> Result<T, ConfigError> {
    T::parse(text).map_err(|cause| ConfigError(format!("{source}: {cause}")))
}

fn from_flag<T: Setting>(flag: &str, value: Option<String>) -> Result<Option<T>, ConfigError> {
    value.map(|value| parse(&format!("--{flag}"), &value)).transpose()
}

fn from_variable<T: Setting>(flag: &str) -> Result<Option<T>, ConfigError> {
    let name = variable_name(flag);
    variable(&name).map(|value| parse(&name, &value)).transpose()
}

/// The flag, or else its variable.
fn given<T: Setting>(flag: &str, value: Option<String>) -> Result<Option<T>, ConfigError> {
    if value.is_some() { from_flag(flag, value) } else { from_variable(flag) }
}

fn set<T: Setting>(setting: &mut T, flag: &str, value: Option<String>) -> Result<(), ConfigError> {
    given(flag, value)?.into_iter().for_each(|value| *setting = value);
    Ok(())
}

fn set_maybe<T: Setting>(
    setting: &mut Option<T>,
    flag: &str,
    value: Option<String>,
) -> Result<(), ConfigError> {
    *setting = given(flag, value)?.or(setting.take());
    Ok(())
}

/// A variable holds a list with commas between the values.
fn set_list<T: Setting>(setting: &mut Vec<T>, flag: &str, values: Vec<String>) -> Result<(), ConfigError> {
    let name = variable_name(flag);
    if !values.is_empty() {
        *setting = values.iter().map(|value| parse(&format!("--{flag}"), value)).collect::<Result<_, _>>()?;
    } else if let Some(values) = variable(&name) {
        *setting = values.split(',').map(|value| parse(&name, value.trim())).collect::<Result<_, _>>()?;
    }
    Ok(())
}

impl ConfigFlag {
    pub fn path(&self) -> Result<Option<PathBuf>, ConfigError> {
        given("config", self.config.clone())
    }

    pub fn load(&self) -> Result<Config, ConfigError> {
        self.path()?.map_or_else(|| Ok(Config::default()), |path| Config::from_file(&path))
    }
}

impl StoreFlags {
    /// The two flags name one setting, so the strongest source that has either decides.
    pub fn load(self) -> Result<Config, ConfigError> {
        let mut config = self.config.load()?;
        let mut named =
            (from_flag("database-url", self.database_url)?, from_flag("data-dir", self.data_dir)?);
        if named == (None, None) {
            named = (from_variable("database-url")?, from_variable("data-dir")?);
        }
        match named {
            (Some(_), Some(_)) => {
                return Err(ConfigError(
                    "both a database URL and a data directory are given; keep one".into(),
                ));
            }
            (None, None) if config.database_url.is_none() && config.data_dir.is_none() => {
                config.database_url = variable("DATABASE_URL").map(Secret);
            }
            (None, None) => {}
            named => (config.database_url, config.data_dir) = named,
        }
        Ok(config)
    }
}

impl ArchiveFlags {
    pub fn load(self) -> Result<Config, ConfigError> {
        let mut config = self.store.load()?;
        set_maybe(&mut config.archive_url, "archive-url", self.archive_url)?;
        Ok(config)
    }
}

impl TokenFlags {
    pub fn apply(self, config: &mut Config) -> Result<(), ConfigError> {
        set_list(&mut config.jwt_secret, "jwt-secret", self.jwt_secret)?;
        set_maybe(&mut config.jwt_issuer, "jwt-issuer", self.jwt_issuer)?;
        set_maybe(&mut config.jwt_audience, "jwt-audience", self.jwt_audience)
    }
}

impl ServeFlags {
    pub fn load(self) -> Result<Config, ConfigError> {
        let mut config = self.store.load()?;
        set(&mut config.listen, "listen", self.listen)?;
        set_maybe(&mut config.database_listen_url, "database-listen-url", self.database_listen_url)?;
        set_maybe(&mut config.public_url, "public-url", self.public_url)?;
        if let Some(Positive(timeout)) = given("long-poll-timeout", self.long_poll_timeout)? {
            config.long_poll_timeout = timeout;
        }
        set(&mut config.drain_delay, "drain-delay", self.drain_delay)?;
        set_maybe(&mut config.metrics_listen, "metrics-listen", self.metrics_listen)?;
        set(&mut config.log_format, "log-format", self.log_format)?;
        set(&mut config.log_level, "log-level", self.log_level)?;
        set(&mut config.no_ui, "no-ui", self.no_ui.then(|| "true".into()))?;
        set_list(&mut config.api_key, "api-key", self.api_key)?;
        set_maybe(&mut config.api_key_file, "api-key-file", self.api_key_file)?;
        set(&mut config.allow_anonymous, "allow-anonymous", self.allow_anonymous.then(|| "true".into()))?;
        let loopback = self.allow_loopback_webhooks.then(|| "true".into());
        set(&mut config.allow_loopback_webhooks, "allow-loopback-webhooks", loopback)?;
        set_list(&mut config.cors_origin, "cors-origin", self.cors_origin)?;
        set_maybe(&mut config.jwks_url, "jwks-url", self.jwks_url)?;
        set_list(&mut config.signing_key_secret, "signing-key-secret", self.signing_key_secret)?;
        self.tokens.apply(&mut config)?;
        Ok(config)
    }
}
