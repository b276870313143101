//! How many small appends a server takes, and how long one takes.

use std::time::Instant;

use anyhow::{Result, ensure};
use sqlx::{Connection, Executor, PgConnection};

use super::{counted, on_each, on_postgres, verify};
use crate::Bench;
use crate::Kind::{self, Delayed, Ephemeral, Nothing, Peer, Postgres, Sqlite, TwoNodes, Url};
use crate::load::saturate;
use crate::pace::{self, Latencies, Pace};
use crate::report::{Reach, Row, Unit};
use crate::streams::{Shape, Streams};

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
    let mut sets = on_each(bench, kinds, Shape { streams, writers: connections, producers }).await?;
    note_conditions(bench, &sets).await?;
    for _ in 0..bench.rounds {
        for set in &mut sets {
            let kind = set.server.kind;
            let reach = match kind {
                Postgres => Some(Reach::AtLeastTimes(if producers { 0.8 } else { 1.0 })),
                TwoNodes => Some(Reach::AtLeastTimes(0.7)),
                _ => None,
            };
            bench.settle().await;
            let load = saturate(set, connections, bench.window).await?;
            let row = Row::new(&name, kind, Unit::PerSecond).against(Peer).reach(reach);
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

/// While a snapshot is held, PostgreSQL can prune none of the old versions of a stream's head.
pub async fn open_transaction(bench: &mut Bench) -> Result<()> {
    let mut set = on_postgres(bench, Shape::plain(1, bench.sizes.connections)).await?;
    let database = set.server.database()?.clone();
    let mut other = database.connect().await;
    measure_hot_stream(bench, &mut set, "before").await?;

    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()").await?;
    // One connection makes the most versions of the head, since each of its appends is a commit.
    let (opened, length) = (Instant::now(), bench.sizes.transaction);
    while opened.elapsed() < length {
        let load = saturate(&mut set, 1, length / 7).await?;
        eprintln!("  open for {:.0?}: {:.0} commits a second", opened.elapsed(), load.per_second);
    }
    measure_hot_stream(bench, &mut set, &format!("open for {length:?}")).await?;

    let held = "SELECT count(*) FROM pg_stat_activity
                WHERE datname = current_database() AND state = 'idle in transaction' AND backend_xmin IS NOT NULL";
    ensure!(database.count(held).await > 0, "the other transaction did not stay open");
    other.close().await?;
    set.verify().await
}

async fn measure_hot_stream(bench: &mut Bench, set: &mut Streams, case: &str) -> Result<()> {
    for _ in 0..bench.rounds {
        for connections in [1, bench.sizes.connections] {
            let load = saturate(set, connections, bench.window / 2).await?;
            let name =
                format!("another transaction: appends, {}, 1 stream", counted(connections, "connection"));
            let row = Row::new(name, case, Unit::PerSecond).against("before");
            bench.report.record_with(row, load.per_second, &load.cpu);
        }
    }
    Ok(())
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
