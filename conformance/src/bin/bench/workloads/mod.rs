//! The workloads. Each starts its servers and loads its data once, measures the servers in turn for
//! every round, and then reads back what it wrote.

mod appends;
mod archive;
mod catch_up;
mod chats;
mod citus;
mod compression;
mod fair_shares;
mod held_snapshot;
mod large_appends;
mod live;
mod overload;
mod producer;
mod publish;
mod scale;
mod seeks;
mod steady_chats;
mod subscriptions;
mod tenants;
mod tokens;
mod upkeep;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use crate::streams::{Shape, Streams};
use crate::{Bench, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// 256 B appends from 256 connections to one stream
    #[value(name = "append-1")]
    Append1,
    /// The same, to 1,000 streams
    #[value(name = "append-1000")]
    Append1000,
    /// With producer headers, to one stream
    #[value(name = "headers-1")]
    Headers1,
    /// With producer headers, to 1,000 streams
    #[value(name = "headers-1000")]
    Headers1000,
    /// Appends to 1,000 streams with a TTL, among creates, closes and appends to missing streams
    Mixed,
    /// The most answers at once, each streamed token by token to an SSE reader
    Chats,
    /// Small appends beside JSON arrays of 16 MB
    LargeAppends,
    /// Appends on one connection, at a fixed rate
    Latency,
    /// 1,000 SSE readers of one stream
    FanOut,
    /// Reading 100 MiB, alone and with many readers
    CatchUp,
    /// Reading 1,000,000 single tokens, and the room that they take
    Tokens,
    /// Tailwater's producer against the stock JavaScript one
    Producer,
    /// Memory while 200 clients each send 16 MiB at once
    Uploads,
    /// Memory with 1,000 readers that never read
    StalledReaders,
    /// 10,000 idle SSE readers against 100
    Idle,
    /// 100,000 streams against 1,000
    ManyStreams,
    /// A stream of 1 GiB against one of 100 MiB
    LargeStream,
    /// `before`, `since` and `from-message` on 1,000,000 messages against 100,000, and a compressed catch-up
    Seeks,
    /// Appends with 1,000 subscriptions against none
    Subscriptions,
    /// From the COMMIT of a `tailwater.publish` to an SSE reader
    Publish,
    /// The room that finished answers take as rows, packed and archived
    Answers,
    /// Reading 1 GiB from a bucket that is 30 ms away
    ArchiveRead,
    /// The cost of 1,000,000 idle streams, and how fast streams are trimmed and freed
    Upkeep,
    /// A bystander beside 200 catch-up readers, and beside 20,000 idle subscriptions
    FairShares,
    /// Usage, quotas and erasure among 1,000,000 streams in 10,000 tenants
    Tenants,
    /// Chats at half their limit for --hold seconds, with packing and without
    SteadyChats,
    /// Writes and reads with no snapshot, and after another transaction has held one for --hold seconds
    HeldSnapshot,
    /// The processor time of an append on each server of Citus, which must be installed
    Citus,
}

impl Workload {
    pub async fn run(self, bench: &mut Bench) -> Result<()> {
        let streams = bench.sizes.streams;
        match self {
            Self::Append1 => appends::throughput(bench, 1, false).await,
            Self::Append1000 => appends::throughput(bench, streams, false).await,
            Self::Headers1 => appends::throughput(bench, 1, true).await,
            Self::Headers1000 => appends::throughput(bench, streams, true).await,
            Self::Mixed => appends::mixed(bench).await,
            Self::Chats => chats::run(bench).await,
            Self::LargeAppends => large_appends::run(bench).await,
            Self::HeldSnapshot => held_snapshot::run(bench).await,
            Self::Citus => citus::run(bench).await,
            Self::SteadyChats => steady_chats::run(bench).await,
            Self::Latency => appends::latency(bench).await,
            Self::FanOut => live::fan_out(bench).await,
            Self::CatchUp => catch_up::run(bench).await,
            Self::Tokens => tokens::run(bench).await,
            Self::Producer => producer::run(bench).await,
            Self::Uploads => overload::uploads(bench).await,
            Self::StalledReaders => overload::stalled_readers(bench).await,
            Self::FairShares if bench.servers.has(Kind::TwoNodes) => fair_shares::run(bench).await,
            Self::FairShares => Ok(()),
            // The rest look inside one node on PostgreSQL, or compare it with itself.
            _ if !bench.servers.has(Kind::Postgres) => Ok(()),
            Self::Idle => live::idle(bench).await,
            Self::ManyStreams => scale::many_streams(bench).await,
            Self::LargeStream => scale::large_stream(bench).await,
            Self::Seeks => {
                seeks::run(bench).await?;
                compression::run(bench).await
            }
            Self::Subscriptions => subscriptions::run(bench).await,
            Self::Answers => archive::answers(bench).await,
            Self::ArchiveRead => archive::read(bench).await,
            Self::Upkeep => upkeep::run(bench).await,
            Self::Tenants => tenants::run(bench).await,
            Self::Publish => publish::run(bench).await,
        }
    }

    /// After this long, the workload counts as stuck.
    pub fn time_limit(self, bench: &Bench) -> Duration {
        let (base, windows) = (Duration::from_secs(240), bench.window * bench.rounds as u32);
        // A search takes about 7 trials, and each has a set-up beside its measurement.
        let search = (bench.window * 3 + Duration::from_secs(5)) * 15;
        match self {
            Self::Chats => base + search * 3 * bench.rounds as u32,
            // Reading back takes longer after a longer hold.
            Self::HeldSnapshot => base * 2 + windows * 40 + search * 2 * bench.rounds as u32 + bench.hold * 2,
            Self::SteadyChats => base + search + bench.hold * 2,
            Self::Citus => base * 2 + windows * 20,
            _ => base + windows * 20,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Creates the same streams on each of `kinds` that was selected.
async fn on_each(bench: &Bench, kinds: &[Kind], shape: Shape) -> Result<Vec<Streams>> {
    let mut sets = Vec::new();
    for server in bench.servers.start(kinds).await? {
        sets.push(Streams::create(server, shape).await?);
    }
    Ok(sets)
}

async fn on_postgres(bench: &Bench, shape: Shape) -> Result<Streams> {
    Streams::create(bench.servers.start_one(Kind::Postgres, None).await?, shape).await
}

async fn verify(sets: impl IntoIterator<Item = Streams>) -> Result<()> {
    for streams in sets {
        streams.verify().await?;
    }
    Ok(())
}

/// As in "1 stream" and "1,000 streams".
fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", crate::report::grouped(count), if count == 1 { "" } else { "s" })
}
