//! How long a bystander's message takes from one node to a reader on another, beside a heavy tenant.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use tailwater_conformance::{JSON, TEXT};

use super::{counted, live};
use crate::Bench;
use crate::Kind::TwoNodes;
use crate::http::{Connection, Target};
use crate::machine::CpuTime;
use crate::pace::Pace;
use crate::records::{self, RECORD};
use crate::report::{Reach, Row, Unit};
use crate::streams::{MIB, Shape, Streams, for_each};

const RATE: u32 = 50;
const STREAM_BYTES: usize = 3 * MIB;
const WAKES: &str = "wakes";

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (readers, subscriptions) = (bench.sizes.bulk_readers, bench.sizes.idle_subscriptions);
    let server = bench.servers.start_one(TwoNodes, None).await?;
    // Where all the patterns begin.
    let mut bystander = Streams::create_at(server, Shape::SINGLE, "u/bystander/chat".into()).await?;
    let targets = bystander.server.targets.clone();

    let mut data = Vec::new();
    (0..STREAM_BYTES / RECORD).for_each(|index| records::put(&mut data, 0, index));
    let mut connection = targets[0].connect().await?;
    for stream in 0..readers {
        connection.create(&history(stream), TEXT).await?;
        let status = connection.write("POST", &history(stream), TEXT, &data).await?;
        connection.expect(status, 204).await?;
        connection.close_stream(&history(stream)).await?;
    }
    // Before the bystander writes, or this would wait a minute for its open stream to come to rest.
    bystander.server.pack().await?;

    for _ in 0..bench.rounds {
        measure(bench, &mut bystander, "quiet").await?;
    }
    for (streams, what) in [(readers, "a stream each"), (readers.div_ceil(20), "cached streams")] {
        for _ in 0..bench.rounds {
            let case = format!("{}, {what}", counted(readers, "catch-up reader"));
            let (stop, started) = (Arc::new(AtomicBool::new(false)), Instant::now());
            let reading = catch_up(targets.clone(), readers, streams, stop.clone())?;
            let measured = measure(bench, &mut bystander, &case).await;
            stop.store(true, Relaxed);
            let speed = reading.await?? as f64 / 1e9 / started.elapsed().as_secs_f64();
            bench.report.record(Row::new("what those readers get", what, Unit::GigabytesPerSecond), speed);
            measured?;
        }
    }

    targets[0].connect().await?.create(WAKES, JSON).await?;
    for_each(&targets[0], 0..subscriptions, subscribe).await?;
    let case = counted(subscriptions, "idle subscription");
    for _ in 0..bench.rounds {
        measure(bench, &mut bystander, &case).await?;
    }
    tokio::time::sleep(bench.window * 3).await;
    let (before, started) = (CpuTime::now(&[]), Instant::now());
    tokio::time::sleep(bench.window * 3).await;
    let share = 100.0 * CpuTime::now(&[]).since(&before).busy_seconds() / started.elapsed().as_secs_f64();
    bench.report.record(Row::new("two idle nodes and their database: % of a core", case, Unit::Plain), share);

    // Shows that the subscriptions were in force.
    bystander.server.nodes[0].create("u/someone/t0", JSON).await.append("1").await;
    let wakes = bystander.server.nodes[0].stream(WAKES, JSON);
    tailwater_conformance::eventually("one wakes", async || wakes.messages().await.len() == 1).await;
    bystander.verify().await
}

fn history(stream: usize) -> String {
    format!("u/heavy/history-{stream}")
}

async fn measure(bench: &mut Bench, bystander: &mut Streams, case: &str) -> Result<()> {
    let latencies = live::deliver(bystander, 1, Pace::new(RATE, bench.window * 4)).await?;
    let row = |percent| Row::new(format!("a bystander, across two nodes, p{percent}"), case, Unit::Millis);
    bench.report.record(row(50), latencies.percentile(50));
    bench.report.record(row(99).reach(Reach::Under(50.0)), latencies.percentile(99));
    Ok(())
}

async fn subscribe(connection: &mut Connection, number: usize) -> Result<()> {
    let body = json!({ "type": "pull-wake", "pattern": format!("u/*/t{number}"), "wake_stream": WAKES });
    let path = format!("__ds/subscriptions/idle-{number}");
    let status = connection.write("PUT", &path, JSON, body.to_string().as_bytes()).await?;
    connection.expect(status, 201).await?;
    connection.rest().await.map(drop)
}

/// Each reader reads its stream again and again until told to stop. Gives the bytes read. They have a thread of their
/// own, or the bystander's reader would wait for them in this program.
fn catch_up(
    targets: Vec<Target>,
    readers: usize,
    streams: usize,
    stop: Arc<AtomicBool>,
) -> Result<tokio::sync::oneshot::Receiver<Result<usize>>> {
    let read = async move |reader: usize| {
        let (mut connection, mut bytes) = (targets[reader % targets.len()].connect().await?, 0);
        while !stop.load(Relaxed) {
            let length = connection.catch_up(&history(reader % streams), |_| Ok(())).await?;
            ensure!(length == STREAM_BYTES, "read {length} bytes of {STREAM_BYTES}");
            bytes += length;
        }
        Ok(bytes)
    };
    let (done, outcome) = tokio::sync::oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    std::thread::spawn(move || {
        let all = runtime.block_on(try_join_all((0..readers).map(|reader| read(reader))));
        done.send(all.map(|bytes| bytes.iter().sum()))
    });
    Ok(outcome)
}
