//! `info` and `list`. Their JSON has the field names of the server's listing.

use std::{
    num::NonZeroUsize,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use clap::Args;
use futures_util::StreamExt;
use serde_json::json;
use tailwater_producer::{ErrorKind, ListedStream};

use super::{
    connect::{Connection, Patience, Target},
    failure::{Exit, Failure, Result},
    output::{print, printable},
    tenants::without_slash,
};
use crate::model::rfc3339;

const STREAMS_PER_PAGE: usize = 1000;

#[derive(Args)]
pub struct Info {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Info {
    pub async fn run(self) -> Result {
        let stream = self.target.stream(Patience::Brief)?;
        let info = stream.head().await?;
        if self.json {
            let object = json!({
                "url": stream.url(),
                "content_type": info.content_type,
                "durability": info.durability,
                "next_offset": info.next_offset,
                "closed": info.closed,
                "ttl_seconds": info.ttl.map(|ttl| ttl.as_secs()),
                "expires_at": info.expires_at.and_then(time),
                "close_reason": info.close_reason,
                "idle_close_seconds": info.idle_close.map(|idle| idle.as_secs()),
                "forked_from": info.forked_from,
            });
            return print(format!("{object}\n")).await;
        }
        let rows = [
            ("url", Some(stream.url())),
            ("content type", Some(info.content_type)),
            ("durability", info.durability.map(|mode| mode.to_string())),
            ("fork of", info.forked_from.as_deref().map(printable)),
            ("next offset", Some(info.next_offset.to_string())),
            ("state", Some(state(info.closed).to_owned())),
            ("close reason", info.close_reason.as_deref().map(printable)),
            ("idle close", info.idle_close.map(|idle| format!("after {}", humantime::format_duration(idle)))),
            ("expires", expiry(info.ttl, info.expires_at)),
        ];
        let lines = rows.into_iter().filter_map(|(name, value)| Some(format!("{name:<14}{}\n", value?)));
        print(lines.collect::<String>()).await
    }
}

#[derive(Args)]
pub struct List {
    /// List only paths that start with this
    prefix: Option<String>,

    /// Start after this path
    #[arg(long, value_name = "PATH")]
    after: Option<String>,

    /// List at most this many
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,

    /// Also show each stream's mode, state, size, expiry and content type
    #[arg(short, long, conflicts_with = "json")]
    long: bool,

    /// Print one JSON object a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

impl List {
    pub async fn run(self) -> Result {
        let limit = self.limit.map_or(usize::MAX, NonZeroUsize::get);
        let mut list =
            self.connection.client(Patience::Brief)?.list().limit(limit.min(STREAMS_PER_PAGE) as u64);
        if let Some(prefix) = &self.prefix {
            list = list.prefix(without_slash(prefix));
        }
        if let Some(path) = &self.after {
            list = list.after(path);
        }
        let mut pages = list.all().take(limit).ready_chunks(STREAMS_PER_PAGE);
        while let Some(page) = pages.next().await {
            print(page.iter().flatten().map(|stream| self.line(stream) + "\n").collect::<String>()).await?;
            page.into_iter().try_for_each(|stream| stream.map(drop)).map_err(|error| match error.kind() {
                ErrorKind::NotFound => {
                    Failure::new(Exit::Usage, "there is no listing at this URL: is it a Tailwater server's?")
                }
                _ => error.into(),
            })?;
        }
        Ok(())
    }

    fn line(&self, stream: &ListedStream) -> String {
        if self.json {
            let object = json!({
                "path": stream.path,
                "content_type": stream.content_type,
                "durability": stream.durability,
                "size": stream.size,
                "next_offset": stream.next_offset,
                "closed": stream.closed,
                "ttl_seconds": stream.ttl.map(|ttl| ttl.as_secs()),
                "expires_at": stream.expires_at.and_then(time),
                "close_reason": stream.close_reason,
                "idle_close_seconds": stream.idle_close.map(|idle| idle.as_secs()),
                "forked_from": stream.forked_from,
            });
            return object.to_string();
        }
        if !self.long {
            return printable(&stream.path);
        }
        // The widths are fixed, since a listing is printed as it arrives.
        printable(&format!(
            "{:<9}  {:<6}  {:>10}  {:<20}  {:<24}  {}",
            stream.durability,
            state(stream.closed),
            ByteSize(stream.size).to_string(),
            expiry(stream.ttl, stream.expires_at).as_deref().unwrap_or("-"),
            stream.content_type,
            stream.path,
        ))
    }
}

fn state(closed: bool) -> &'static str {
    if closed { "closed" } else { "open" }
}

fn expiry(ttl: Option<Duration>, expires_at: Option<SystemTime>) -> Option<String> {
    ttl.map(|ttl| format!("after {} idle", humantime::format_duration(ttl))).or_else(|| time(expires_at?))
}

fn time(time: SystemTime) -> Option<String> {
    Some(rfc3339::format(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_micros().try_into().ok()?))
}
