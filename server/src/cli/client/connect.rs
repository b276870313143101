//! Which server and stream a command means, and how it reaches them.

use std::time::{Duration, SystemTime};

use clap::Args;
use tailwater_producer::{Client, RetryPolicy, StreamHandle, StreamInfo};

use super::failure::{Exit, Failure, Result};
use crate::model::rfc3339;

const DEFAULT_URL: &str = "http://127.0.0.1:4437";

/// How long failures are retried, unless `--retry-for` says so.
#[derive(Clone, Copy)]
pub enum Patience {
    /// For a command's first request, so that a wrong address is reported soon.
    Brief,
    /// For work that is under way, which should outlast a restart of the server.
    Long,
}

// No `Debug`: the URL and the token are secrets.
#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The server [default: http://127.0.0.1:4437]
    #[arg(long, env = "TAILWATER_URL", hide_env_values = true)]
    url: Option<String>,

    /// A bearer token. Prefer the variable, since other users can see a command's arguments
    #[arg(long, env = "TAILWATER_TOKEN", hide_env_values = true, allow_hyphen_values = true)]
    token: Option<String>,

    /// How long to retry temporary failures [default: 3s to reach the server, then 2m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    retry_for: Option<Duration>,
}

impl Connection {
    pub fn retry_for(&self, patience: Patience) -> Duration {
        self.retry_for.unwrap_or(match patience {
            Patience::Brief => Duration::from_secs(3),
            Patience::Long => Duration::from_secs(120),
        })
    }

    pub fn client(&self, patience: Patience) -> Result<Client> {
        self.client_for(given(&self.url).unwrap_or(DEFAULT_URL), patience)
    }

    fn client_for(&self, url: &str, patience: Patience) -> Result<Client> {
        let builder = Client::builder(url).retry(RetryPolicy::default().deadline(self.retry_for(patience)));
        Ok(match given(&self.token) {
            Some(token) => builder.bearer_token(token).build()?,
            None => builder.build()?,
        })
    }

    /// `name` is a URL, or a path on the server.
    pub fn stream(&self, name: &str, patience: Patience) -> Result<StreamHandle> {
        Ok(match is_url(name) {
            true => self.client_for(name, patience)?.stream_at(name)?,
            false => self.client(patience)?.stream(name)?,
        })
    }
}

#[derive(Args)]
pub struct Target {
    /// A path on the server, such as orders/42, or a stream's full URL
    #[arg(value_name = "STREAM")]
    pub name: String,

    #[command(flatten)]
    pub connection: Connection,
}

impl Target {
    pub fn stream(&self, patience: Patience) -> Result<StreamHandle> {
        self.connection.stream(&self.name, patience)
    }
}

/// An empty variable counts as unset, and one read from a file may end in a line break.
fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

pub fn is_url(name: &str) -> bool {
    name.split_once("://").is_some_and(|(scheme, _)| scheme.chars().all(|c| c.is_ascii_alphabetic()))
}

/// Reads `90s` or `1h 30m`. A bare number is seconds, as in the protocol's own headers.
pub fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

pub fn time(text: &str) -> Result<SystemTime, &'static str> {
    // Any time before 1970 means the same.
    let time =
        rfc3339::parse(text).map(|time| SystemTime::UNIX_EPOCH + Duration::from_micros(time.max(0) as u64));
    time.ok_or("expected a date and time with its zone, such as 2030-01-31T12:00:00Z")
}

/// Only Tailwater states a stream's mode.
pub fn has_extensions(info: &StreamInfo) -> bool {
    info.durability.is_some()
}

/// Other servers ignore an extension without a word, and would do something else than was asked.
pub fn require_extension(info: &StreamInfo, flag: &str) -> Result {
    match has_extensions(info) {
        true => Ok(()),
        false => {
            Err(Failure::new(Exit::Usage, format!("{flag} needs a Tailwater server, and this is another")))
        }
    }
}
