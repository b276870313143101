//! How many small appends a server takes, and how long one takes.

use std::time::Instant;

use anyhow::Result;
use sqlx::{Connection, PgConnection};

use super::{counted, on_each, verify};
use crate::Bench;
use crate::Kind::{self, Delayed, Ephemeral, Nothing, Peer, Postgres, Sqlite, TwoNodes, Url};
use crate::load::saturate;
use crate::pace::{self, Latencies, Pace};
use crate::report::{Reach, Row, Unit};
use crate::streams::{Shape, Streams, Traffic};

/// Appends a second on one connection. It must be well below what the connection can do.
pub const RATE: u32 = 500;
const DELAYED_RATE: u32 = 100;

pub async fn throughput(bench: &mut Bench, streams: usize, producers: bool) -> Result<()> {
    let connections = bench.sizes.connections;
    let (kinds, headers): (&[Kind], _) = if producers {
        (&[Peer, Postgres, TwoNodes, Url], ", producer headers")
    } else {
        (&[Nothing, Peer, Postgres, TwoNodes, Delayed, Sqlite, Ephemeral, Url], "")
    };
    let name = format!("256 B appends, {connections} connections, {}{headers}", counted(streams, "stream"));
    let mut sets = on_each(bench, kinds, Shape { producers, ..Shape::plain(streams, connections) }).await?;
    note_conditions(bench, &sets).await?;
    for _ in 0..bench.rounds {
        for set in &mut sets {
            let kind = set.server.kind;
            let reach = match kind {
                Postgres => Some(Reach::AtLeastTimes(if producers { 0.8 } else { 1.0 })),
                TwoNodes if producers && streams == 1 => Some(Reach::AtLeastTimes(0.75)),
                TwoNodes => Some(Reach::AtLeastTimes(0.7)),
                Sqlite if streams > 1 => Some(Reach::AtLeastTimes(0.6)),
                _ => None,
            };
            bench.settle().await;
            let load = saturate(set, connections, bench.window).await?;
            let row = Row::new(&name, kind, Unit::PerSecond).against(Peer).reach(reach);
            let row = row.charted((!producers).then(|| counted(streams, "stream")));
            bench.report.record_with(row, load.per_second, &load.cpu);
            if kind == TwoNodes {
                let row = Row::new(&name, "slower node's share", Unit::Percent).reach(Reach::AtLeast(33.0));
                bench.report.record(row, load.least_share * 100.0);
            }
        }
    }
    verify(sets).await
}

pub async fn latency(bench: &mut Bench) -> Result<()> {
    let kinds = [Nothing, Peer, Postgres, Delayed, Sqlite, Ephemeral, Url];
    let mut sets = on_each(bench, &kinds, Shape::SINGLE).await?;
    note_conditions(bench, &sets).await?;
    for _ in 0..bench.rounds {
        for set in &mut sets {
            let kind = set.server.kind;
            let rate = if matches!(kind, Delayed | Url) { DELAYED_RATE } else { RATE };
            bench.settle().await;
            let latencies = pace::latency(set, Pace::new(rate, bench.window)).await?;
            let row = |name| Row::new(name, kind, Unit::Millis).against(Peer);
            let reach = (kind == Postgres).then_some(Reach::AtMostTimes(1.75));
            bench.report.record(row("one connection, append p50").reach(reach), latencies.percentile(50));
            bench.report.record(row("one connection, append p99"), latencies.percentile(99));
        }
    }
    if !sets.is_empty() {
        bench.report.note(format!(
            "One connection appends {RATE} times a second; {DELAYED_RATE} on `delayed` and `url`."
        ));
    }
    verify(sets).await
}

/// Plain appends are measured in the same rounds, to show what the other requests cost them.
pub async fn mixed(bench: &mut Bench) -> Result<()> {
    let (connections, streams) = (bench.sizes.connections, bench.sizes.streams);
    let name = format!("mixed requests, {connections} connections, {}", counted(streams, "stream"));
    let against_plain = format!("{name}, against plain");
    let plain = Shape::plain(streams, connections);
    let mut sets = on_each(bench, &[Peer, Postgres], Shape { traffic: Traffic::Mixed, ..plain }).await?;
    sets.extend(on_each(bench, &[Postgres], plain).await?);
    for _ in 0..bench.rounds {
        for set in &mut sets {
            let (kind, is_mixed) = (set.server.kind, set.shape.traffic == Traffic::Mixed);
            bench.settle().await;
            let load = saturate(set, connections, bench.window).await?;
            if is_mixed {
                let row = Row::new(&name, kind, Unit::PerSecond).against(Peer);
                bench.report.record_with(row.reach(Reach::AtLeastTimes(1.0)), load.per_second, &load.cpu);
            }
            if kind == Postgres {
                let row = Row::new(&against_plain, if is_mixed { "mixed" } else { "plain" }, Unit::PerSecond);
                let row = row.against("plain").reach(Reach::AtLeastTimes(0.85));
                bench.report.record_with(row, load.per_second, &load.cpu);
            }
        }
    }
    verify(sets).await
}

async fn note_conditions(bench: &mut Bench, sets: &[Streams]) -> Result<()> {
    for Streams { server, .. } in sets {
        if server.kind == Ephemeral {
            bench
                .report
                .note("On `ephemeral` the window is widened, so that all can be read back.".to_owned());
        }
        if server.kind == Delayed {
            let added =
                round_trip(&server.database_url()?).await? - round_trip(server.database()?.url()).await?;
            bench
                .report
                .record(Row::new("measured delay of a database round trip", Delayed, Unit::Millis), added);
        }
    }
    Ok(())
}

/// The median, in milliseconds.
async fn round_trip(url: &str) -> Result<f64> {
    let mut connection = PgConnection::connect(url).await?;
    let mut times = Vec::new();
    for _ in 0..30 {
        let start = Instant::now();
        connection.ping().await?;
        times.push(start.elapsed());
    }
    connection.close().await?;
    Ok(Latencies::from_iter(times).percentile(50))
}
