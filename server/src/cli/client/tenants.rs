//! `usage`, and `delete`, which with `--prefix` erases a tenant.

use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use bytesize::ByteSize;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use tailwater_producer::{Client, Erasure, Error, ErrorKind};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{
    connect::{Connection, Patience},
    failure::{Exit, Failure, Result},
    output::{Verbosity, print, printable, warn},
};

const PATHS_SHOWN: usize = 10;
const POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Usage {
    /// Count only paths that start with this, such as users/42/
    prefix: Option<String>,

    /// The same, as `delete` takes it
    #[arg(long = "prefix", value_name = "PREFIX", conflicts_with = "prefix")]
    prefix_flag: Option<String>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Usage {
    pub async fn run(self) -> Result {
        let (prefix, client) =
            (self.prefix.or(self.prefix_flag).unwrap_or_default(), self.connection.client(Patience::Brief)?);
        let usage = client.usage(without_slash(&prefix)).await.map_err(unless_unknown_route)?;
        print(match self.json {
            true => format!("{}\n", serde_json::json!({ "streams": usage.streams, "bytes": usage.bytes })),
            false => format!("{}, {}\n", counted(usage.streams, "stream"), ByteSize(usage.bytes)),
        })
        .await
    }
}

#[derive(Args)]
pub struct Delete {
    /// A path on the server, such as orders/42, or a stream's full URL
    #[arg(value_name = "STREAM", required_unless_present = "prefix", conflicts_with_all = ["prefix", "forks", "yes"])]
    name: Option<String>,

    /// Erase every stream whose path starts with this, such as users/42/, and wait until its data has gone
    #[arg(long)]
    prefix: Option<String>,

    /// With --prefix, also delete forks elsewhere that hold its data
    #[arg(long)]
    forks: bool,

    /// With --prefix, do not ask
    #[arg(short, long)]
    yes: bool,

    #[command(flatten)]
    verbosity: Verbosity,

    #[command(flatten)]
    connection: Connection,
}

impl Delete {
    pub async fn run(self) -> Result {
        let Some(name) = &self.name else {
            return self.erase(without_slash(self.prefix.as_deref().unwrap_or_default())).await;
        };
        let stream = self.connection.stream(name, Patience::Brief)?;
        stream.delete().await.map_err(Failure::of_write)?;
        self.verbosity.confirm(format_args!("deleted {}", stream.url()));
        Ok(())
    }

    async fn erase(&self, prefix: &str) -> Result {
        let client = self.connection.client(Patience::Brief)?;
        let before = client.erasure(prefix).await.map_err(unless_unknown_route)?;
        let plan = self.plan(&client, prefix, &before).await?;
        if self.yes {
            self.verbosity.confirm(plan)
        } else {
            ask(&plan).await?
        }
        let erase = client.erase(prefix);
        if self.forks { erase.with_forks() } else { erase }.await.map_err(Failure::of_write)?;

        self.verbosity.confirm("erasing; the server goes on even if this command is stopped");
        let after =
            self.wait(prefix).await.map_err(|failure| failure.and("the server goes on with the erasure"))?;
        if after.fork_count > 0 {
            let message =
                format!("some of the data is still held by {} elsewhere", counted(after.fork_count, "fork"));
            let failure = after
                .forks
                .iter()
                .take(PATHS_SHOWN)
                .fold(Failure::new(Exit::Conflict, message), Failure::and);
            return Err(failure.and("delete them and run this again, or add --forks"));
        } else if after.streams > 0 {
            warn(format_args!(
                "{} created since the erasure began, and kept",
                counted(after.streams, "stream")
            ));
        }
        self.verbosity.confirm(format_args!("erased {prefix:?}"));
        Ok(())
    }

    /// What will go, in words.
    async fn plan(&self, client: &Client, prefix: &str, state: &Erasure) -> Result<String> {
        let listed = client.list().prefix(prefix).limit(PATHS_SHOWN as u64).all().take(PATHS_SHOWN);
        let paths: Vec<_> = listed.map_ok(|stream| stream.path).try_collect().await?;
        let mut plan =
            format!("under {prefix:?}: {}, {}", counted(state.streams, "stream"), ByteSize(state.bytes));
        plan += &some_of(&paths, state.streams);
        if !prefix.ends_with('/') {
            plan += &format!(
                "\nthe prefix does not end in /, so it also takes in names such as {:?}",
                format!("{prefix}2")
            );
        }
        if state.fork_count > 0 {
            let fate = if self.forks {
                "will be deleted too"
            } else {
                "will keep some of the data, unless you add --forks"
            };
            plan += &format!(
                "\n{} elsewhere {fate}{}",
                counted(state.fork_count, "fork"),
                some_of(&state.forks, state.fork_count)
            );
        }
        Ok(plan)
    }

    async fn wait(&self, prefix: &str) -> Result<Erasure> {
        let (client, mut shown) = (self.connection.client(Patience::Long)?, String::new());
        loop {
            let state = client.erasure(prefix).await?;
            let progress = match state {
                Erasure { running: false, .. } => return Ok(state),
                Erasure { streams: 0, freeing: 0, objects: 1.., .. } => {
                    format!("rewriting {}", counted(state.objects, "object"))
                }
                Erasure { streams: 0, freeing: 1.., .. } => {
                    format!("freeing the data of {}", counted(state.freeing, "stream"))
                }
                Erasure { streams: 1.., .. } => format!("{} left", counted(state.streams, "stream")),
                _ => shown.clone(),
            };
            if progress != shown {
                self.verbosity.confirm(&progress);
                shown = progress;
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

async fn ask(plan: &str) -> Result {
    let mut answer = Vec::new();
    write!(std::io::stderr(), "{plan}\nErase this for good? [y/N] ").ok();
    BufReader::new(tokio::io::stdin()).read_until(b'\n', &mut answer).await.ok();
    if !std::io::stdin().is_terminal() {
        writeln!(std::io::stderr()).ok();
    }
    match &answer.trim_ascii().to_ascii_lowercase()[..] {
        b"y" | b"yes" => Ok(()),
        _ => Err(Failure::new(Exit::Other, "nothing was erased; answer y, or add --yes")),
    }
}

/// A line for each of the first paths, and one for the rest of `count`.
fn some_of(paths: &[String], count: u64) -> String {
    let lines = Vec::from_iter(paths.iter().take(PATHS_SHOWN).map(|path| format!("\n  {}", printable(path))));
    let rest = count.saturating_sub(lines.len() as u64);
    lines.concat()
        + &if rest > 0 && !lines.is_empty() { format!("\n  and {rest} more") } else { String::new() }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in the name of a stream, a leading slash is not part of the path.
pub(super) fn without_slash(prefix: &str) -> &str {
    prefix.strip_prefix('/').unwrap_or(prefix)
}

fn unless_unknown_route(error: Error) -> Failure {
    match error.kind() {
        ErrorKind::NotFound => {
            Failure::new(Exit::Usage, "this server has no such route: is it an older Tailwater, or another?")
        }
        _ => error.into(),
    }
}
