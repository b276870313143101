//! The command line, and the sizes of the workloads.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::{Parser, ValueEnum};

use crate::Kind;
use crate::http::Target;
use crate::workloads::Workload;

/// Runs the same workloads against Tailwater and other servers of the protocol, and compares them.
///
/// Results go to stderr as they come, and a Markdown table to stdout at the end.
#[derive(Debug, Clone, Parser)]
#[command(name = "conformance/bench", bin_name = "conformance/bench")]
pub struct Options {
    /// The workloads to run [default: all but held-snapshot, steady-chats and citus]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    only: Vec<Workload>,
    /// The servers to run them on [default: all; with --url, `nothing` and that server]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    servers: Vec<Kind>,
    /// Also measures a running server: http://HOST:PORT, then its path to streams unless that is /v1/stream
    #[arg(long, value_parser = Target::parse, conflicts_with = "smoke")]
    pub url: Option<Target>,
    /// How often each measurement is made [default: 3]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// The length of one measurement [default: 1.5]
    #[arg(long, value_parser = seconds)]
    seconds: Option<Duration>,
    /// How long held-snapshot holds its snapshot, and how long steady-chats runs [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = hold)]
    hold: Option<Duration>,
    /// A TOML file for every Tailwater node
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A setting for PostgreSQL; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    pub postgres_setting: Vec<(String, String)>,
    /// The peer's binary, `durable-streams-server`. The script installs it if none is named
    #[arg(long, env = "BENCH_PEER", value_name = "FILE")]
    pub peer: Option<PathBuf>,
    /// Draws the results of append-1 and append-1000 as an SVG chart
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// Checks that the benchmark works: tiny sizes, one round and no peer
    #[arg(long)]
    pub smoke: bool,
}

impl Options {
    pub fn workloads(&self) -> Vec<Workload> {
        if !self.only.is_empty() {
            return self.only.clone();
        }
        let all = Workload::value_variants().iter().copied();
        let is_long =
            |workload: &Workload| matches!(workload, Workload::HeldSnapshot | Workload::SteadyChats);
        all.filter(|workload| *workload != Workload::Citus && (self.smoke || !is_long(workload))).collect()
    }

    pub fn servers(&self) -> Vec<Kind> {
        let mut servers = match (self.servers.is_empty(), &self.url) {
            (true, None) => Kind::value_variants().to_vec(),
            (true, Some(_)) => vec![Kind::Nothing],
            (false, _) => self.servers.clone(),
        };
        servers.retain(|kind| !(self.smoke && *kind == Kind::Peer));
        servers.extend(self.url.as_ref().map(|_| Kind::Url));
        servers
    }

    /// Refuses a chart that could not be made, before any time goes into measuring.
    pub fn check_chart(&self) -> anyhow::Result<()> {
        let Some(file) = &self.chart else { return Ok(()) };
        ensure!(
            self.workloads()
                .iter()
                .any(|workload| matches!(workload, Workload::Append1 | Workload::Append1000)),
            "--chart draws append-1 and append-1000: add at least one of them to --only"
        );
        ensure!(!self.servers().is_empty(), "--chart has no server to draw: --smoke leaves out the peer");
        let in_a_directory = std::path::absolute(file)?.parent().is_some_and(Path::is_dir);
        ensure!(in_a_directory && !file.is_dir(), "--chart needs a file in a directory that exists");
        Ok(())
    }

    pub fn rounds(&self) -> usize {
        self.rounds.map_or(if self.smoke { 1 } else { 3 }, usize::from)
    }

    pub fn window(&self) -> Duration {
        self.seconds.unwrap_or(Duration::from_millis(if self.smoke { 100 } else { 1500 }))
    }

    pub fn hold(&self) -> Duration {
        self.hold.unwrap_or(Duration::from_millis(if self.smoke { 200 } else { 600_000 }))
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.1 to 600")
}

/// At most half of the TTL in `mixed`, so that no stream expires before it is read back.
fn hold(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=1800.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.1 to 1800")
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub connections: usize,
    pub streams: usize,
    pub many_streams: usize,
    pub live_readers: usize,
    /// The case to compare with has a hundredth of them.
    pub idle_readers: usize,
    pub catch_up_mib: usize,
    pub catch_up_readers: usize,
    pub large_mib: usize,
    /// The stream to compare with has a tenth of them.
    pub sought_messages: usize,
    pub state_updates: usize,
    pub tokens: usize,
    /// How many of the tokens are written over HTTP.
    pub real_tokens: usize,
    pub messages: usize,
    /// Where the first search for the most answers at once starts.
    pub chats: usize,
    /// Where a search stops, even if the server keeps up.
    pub most_chats: usize,
    pub answer_tokens: usize,
    /// Finished answers, and how many of them are written over HTTP.
    pub answers: usize,
    pub real_answers: usize,
    pub idle_streams: usize,
    pub large_append_bytes: usize,
    pub bulk_readers: usize,
    pub idle_subscriptions: usize,
    pub uploaders: usize,
    pub upload_mib: usize,
}

impl Sizes {
    pub const FULL: Self = Self {
        connections: 256,
        streams: 1000,
        many_streams: 100_000,
        live_readers: 1000,
        idle_readers: 10_000,
        catch_up_mib: 100,
        catch_up_readers: 16,
        large_mib: 1024,
        sought_messages: 1_000_000,
        state_updates: 50_000,
        tokens: 1_000_000,
        real_tokens: 1000,
        messages: 500_000,
        chats: 500,
        most_chats: 5000,
        answer_tokens: 300,
        answers: 10_000,
        real_answers: 250,
        idle_streams: 1_000_000,
        large_append_bytes: 16_000_000,
        bulk_readers: 200,
        idle_subscriptions: 20_000,
        uploaders: 200,
        upload_mib: 16,
    };

    pub const SMOKE: Self = Self {
        connections: 8,
        streams: 20,
        many_streams: 200,
        live_readers: 10,
        idle_readers: 200,
        catch_up_mib: 2,
        catch_up_readers: 2,
        large_mib: 4,
        sought_messages: 10_000,
        state_updates: 1000,
        tokens: 5000,
        real_tokens: 20,
        messages: 15_000,
        chats: 4,
        most_chats: 4,
        answer_tokens: 5,
        answers: 8,
        real_answers: 4,
        idle_streams: 400,
        large_append_bytes: 200_000,
        bulk_readers: 2,
        idle_subscriptions: 10,
        uploaders: 2,
        upload_mib: 1,
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_that_could_not_be_made_is_refused() {
        let check = |line: &str| Options::parse_from(line.split(' ')).check_chart();
        check("bench --only latency").unwrap();
        check("bench --chart chart.svg").unwrap();
        check("bench --chart chart.svg --only latency,append-1000").unwrap();
        for (line, reason) in [
            ("bench --chart chart.svg --only latency,headers-1", "add at least one of them"),
            ("bench --chart chart.svg --smoke --servers peer", "no server to draw"),
            ("bench --chart missing/chart.svg", "a directory that exists"),
            ("bench --chart .", "needs a file"),
        ] {
            let error = check(line).unwrap_err().to_string();
            assert!(error.contains(reason), "{line}: {error}");
        }
    }
}
