//! `create`, `close` and `trim`.

use std::time::{Duration, SystemTime};

use clap::Args;
use tailwater_producer::{Durability, Offset, StreamHandle};

use super::{
    connect::{Patience, Target, duration, time},
    failure::{Failure, Result},
    output::{Verbosity, print, warn},
};

/// When a new stream is closed or deleted by the server.
#[derive(Args)]
pub struct Lifetime {
    /// Delete it once it has been idle this long, such as 90s or 7d
    #[arg(long, value_name = "DURATION", value_parser = duration, conflicts_with = "expires_at")]
    ttl: Option<Duration>,

    /// Delete it at this time, such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time)]
    expires_at: Option<SystemTime>,

    /// Close it, and keep its data, once it has had no append for this long
    #[arg(long, value_name = "DURATION", value_parser = idle_time)]
    idle_close: Option<Duration>,
}

fn idle_time(text: &str) -> Result<Duration, String> {
    Some(duration(text).map_err(|error| error.to_string())?)
        .filter(|time| !time.is_zero())
        .ok_or("it must be more than zero".into())
}

impl Lifetime {
    pub fn is_given(&self) -> bool {
        self.ttl.is_some() || self.expires_at.is_some() || self.idle_close.is_some()
    }

    pub fn create(&self, stream: &StreamHandle) -> tailwater_producer::Create {
        let mut create = stream.create();
        if let Some(ttl) = self.ttl {
            create = create.ttl(ttl);
        }
        if let Some(time) = self.expires_at {
            create = create.expires_at(time);
        }
        if let Some(idle) = self.idle_close {
            create = create.idle_close(idle);
        }
        create
    }
}

#[derive(Args)]
pub struct Create {
    /// What the stream holds [default: application/json, or the type of a fork's source]
    #[arg(short = 't', long, value_name = "TYPE")]
    content_type: Option<String>,

    /// The default for its messages: durable or ephemeral [default: by the server's rules]
    #[arg(long, value_name = "MODE")]
    durability: Option<Durability>,

    #[command(flatten)]
    lifetime: Lifetime,

    /// Start with the data of this stream
    #[arg(long, value_name = "SOURCE")]
    fork: Option<String>,

    /// Fork at this offset [default: the source's tail]
    #[arg(long, value_name = "OFFSET", requires = "fork", allow_negative_numbers = true)]
    fork_offset: Option<Offset>,

    /// Also take this many messages, or bytes, of the append after the fork offset
    #[arg(long, value_name = "N", requires = "fork_offset")]
    fork_sub_offset: Option<u64>,

    /// Create it closed, which makes a fork a snapshot
    #[arg(long)]
    closed: bool,

    /// Tell readers why it is closed
    #[arg(long, value_name = "TEXT", requires = "closed")]
    close_reason: Option<String>,

    #[command(flatten)]
    verbosity: Verbosity,

    #[command(flatten)]
    target: Target,
}

impl Create {
    pub async fn run(self) -> Result {
        let mut stream = self.target.stream(Patience::Brief)?;
        if let Some(content_type) = &self.content_type {
            stream = stream.content_type(content_type);
        }
        let mut create = self.lifetime.create(&stream);
        if let Some(durability) = self.durability {
            create = create.durability(durability);
        }
        if let Some(source) = &self.fork {
            create = create.fork_of(&self.target.connection.stream(source, Patience::Brief)?);
        }
        if let Some(offset) = self.fork_offset {
            create = create.fork_offset(offset);
        }
        if let Some(count) = self.fork_sub_offset {
            create = create.fork_sub_offset(count);
        }
        if self.closed {
            create = create.closed();
        }
        if let Some(reason) = &self.close_reason {
            create = create.closed_with_reason(reason);
        }

        let created = create.await.map_err(Failure::of_write)?;
        if self.durability.is_some() && created.durability.is_none() {
            warn("--durability had no effect: it needs a Tailwater server, and this is another");
        }
        if let Some(reason) = &self.close_reason {
            warn_unless_stored(reason, created.close_reason.as_deref());
        }
        let verb = if created.is_new { "created" } else { "already there:" };
        let mode = created.durability.map(|mode| format!(" ({mode})")).unwrap_or_default();
        self.verbosity.confirm(format_args!("{verb} {}{mode}", stream.url()));
        print(format!("{}\n", created.next_offset)).await
    }
}

#[derive(Args)]
pub struct Close {
    /// Tell readers and writers why, such as "stopped". The first close's reason stays
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    #[command(flatten)]
    verbosity: Verbosity,

    #[command(flatten)]
    target: Target,
}

impl Close {
    pub async fn run(self) -> Result {
        let stream = self.target.stream(Patience::Brief)?;
        let offset = close(&stream, self.reason.as_deref()).await.map_err(Failure::of_write)?;
        self.verbosity.confirm(format_args!("closed {}", stream.url()));
        print(format!("{offset}\n")).await
    }
}

pub async fn close(stream: &StreamHandle, reason: Option<&str>) -> tailwater_producer::Result<Offset> {
    let Some(reason) = reason else { return stream.close().await };
    let closed = stream.close_with_reason(reason).await?;
    warn_unless_stored(reason, closed.reason.as_deref());
    Ok(closed.offset)
}

fn warn_unless_stored(reason: &str, stored: Option<&str>) {
    match stored {
        Some(stored) if stored == reason => {}
        Some(stored) => warn(format_args!("it was closed before, and keeps the reason {stored:?}")),
        None => {
            warn("the reason was not stored: the stream was closed before, or the server keeps no reasons")
        }
    }
}

#[derive(Args)]
pub struct Trim {
    /// Remove all that comes before this offset; `now` is the tail
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    before: Offset,

    /// Trim only if no durable data follows this offset
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    if_match: Option<Offset>,

    #[command(flatten)]
    verbosity: Verbosity,

    #[command(flatten)]
    target: Target,
}

impl Trim {
    pub async fn run(self) -> Result {
        let stream = self.target.stream(Patience::Brief)?;
        let mut trim = stream.trim_before(self.before);
        if let Some(offset) = self.if_match {
            trim = trim.if_match(offset);
        }
        let start = trim.await.map_err(Failure::of_write)?.start_offset;
        self.verbosity.confirm(format_args!("trimmed {}", stream.url()));
        print(start.map(|offset| format!("{offset}\n")).unwrap_or_default()).await
    }
}
