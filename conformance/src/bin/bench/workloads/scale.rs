//! Whether size slows a node down. The small case and the large one each have a database of their own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{appends::RATE, catch_up, counted, on_postgres, verify};
use crate::Bench;
use crate::load::saturate;
use crate::pace::{self, Latencies, Pace};
use crate::records::{self, RECORD};
use crate::report::{Reach, Row, Unit, grouped};
use crate::streams::{MIB, MOST_AUDITED, Shape, Streams};

/// How many times slower the large case may be.
pub const SLOWER: f64 = 1.5;
const SEEKS: usize = 25;

pub async fn many_streams(bench: &mut Bench) -> Result<()> {
    let (connections, few, many) = (bench.sizes.connections, bench.sizes.streams, bench.sizes.many_streams);
    let mut sets = Vec::new();
    for streams in [few, many] {
        sets.push(on_postgres(bench, Shape::plain(streams, connections)).await?);
    }
    let row = |name: &str, set: &Streams, unit| {
        let case = counted(set.shape.streams, "stream");
        Row::new(format!("many streams: {name}"), case, unit).against(counted(few, "stream"))
    };
    for _ in 0..bench.rounds {
        for set in &mut sets {
            bench.settle().await;
            let load = saturate(set, connections, bench.window).await?;
            let appends = row(&format!("appends, {connections} connections"), set, Unit::PerSecond);
            bench.report.record_with(appends.reach(Reach::AtLeastTimes(0.67)), load.per_second, &load.cpu);
            let finding =
                row("HEAD of a random one, p50", set, Unit::Millis).reach(Reach::AtMostTimes(SLOWER));
            bench.report.record(finding, find(set).await?.percentile(50));
        }
    }
    for set in &sets {
        bench.report.record(row("peak memory", set, Unit::Mebibytes), peak_mib(set));
    }
    if many > MOST_AUDITED {
        bench.report.note(format!("Of {} streams, {} were read back.", grouped(many), grouped(MOST_AUDITED)));
    }
    verify(sets).await
}

pub async fn large_stream(bench: &mut Bench) -> Result<()> {
    let small = bench.sizes.catch_up_mib;
    let mut cases = Vec::new();
    for mib in [small, bench.sizes.large_mib] {
        let mut set = on_postgres(bench, Shape::SINGLE).await?;
        let offsets = set.fill(mib).await?;
        // Or the first rounds would pay for the load.
        set.server.database()?.execute("VACUUM ANALYZE").await;
        set.server.database()?.execute("CHECKPOINT").await;
        cases.push((set, offsets));
    }
    let row = |name: &str, mib: usize, unit| {
        Row::new(format!("a large stream: {name}"), format!("{} MiB", grouped(mib)), unit)
            .against(format!("{small} MiB"))
    };
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..bench.rounds {
        for (set, offsets) in &mut cases {
            let row = |name| row(name, offsets.len(), Unit::Millis).reach(Reach::AtMostTimes(SLOWER));
            bench.settle().await;
            let appends = pace::latency(set, Pace::new(RATE, bench.window / 2)).await?;
            bench.report.record(row("append p50"), appends.percentile(50));
            set.server.forget().await;
            bench.report.record(
                row("seek to first byte, p50"),
                seek(set, offsets, &mut random).await?.percentile(50),
            );
        }
    }
    for (set, offsets) in &mut cases {
        set.server.forget().await;
        let speed = catch_up::read(set, 1).await?;
        bench.report.record(row("catch-up", offsets.len(), Unit::GigabytesPerSecond), speed);
        bench
            .report
            .record(row("peak memory while reading it", offsets.len(), Unit::Mebibytes), peak_mib(set));
    }
    verify(cases.into_iter().map(|(set, _)| set)).await
}

fn peak_mib(set: &Streams) -> f64 {
    set.server.nodes[0].peak_rss() as f64 / MIB as f64
}

async fn find(set: &Streams) -> Result<Latencies> {
    let mut connection = set.server.target().connect().await?;
    let mut times = Vec::new();
    for _ in 0..set.shape.streams.min(500) {
        let (path, start) = (set.path(fastrand::usize(..set.shape.streams)), Instant::now());
        connection.tail(&path).await?;
        times.push(start.elapsed());
    }
    Ok(times.into_iter().collect())
}

/// Times reads from the start of random batches, as far as their first record.
async fn seek(set: &Streams, offsets: &[String], random: &mut fastrand::Rng) -> Result<Latencies> {
    let mut batches = random.choose_multiple(0..offsets.len(), SEEKS);
    // Backwards, so that none lands on what the one before read ahead into the cache.
    batches.sort_unstable_by(|a, b| b.cmp(a));
    let mut times = Vec::new();
    for batch in batches {
        let mut connection = set.server.target().connect().await?;
        let (start, mut read, mut expected) = (Instant::now(), Vec::new(), Vec::new());
        connection.get(&set.path(0), &format!("offset={}", offsets[batch])).await?;
        while read.len() < RECORD {
            read.extend_from_slice(connection.piece().await?.context("a seek found no record")?);
        }
        times.push(start.elapsed());
        drop(connection);
        records::put(&mut expected, 0, batch * MIB / RECORD);
        ensure!(read.starts_with(&expected), "a seek to batch {batch} found another record");
        // The node finishes the slices that it had begun.
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(times.into_iter().collect())
}
