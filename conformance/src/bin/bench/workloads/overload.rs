//! A node's memory, and whether it still answers, while clients send too much or read nothing.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use tailwater_conformance::{BINARY, JSON};
use tokio::time::sleep;

use super::{counted, on_each};
use crate::Bench;
use crate::Kind::{Postgres, Sqlite};
use crate::http::{Connection, Target};
use crate::records::RECORD;
use crate::report::{Reach, Row, Unit};
use crate::streams::{MIB, Shape, Streams, fresh_path};

const MEMORY: Reach = Reach::Under(512.0);
/// Between the offsets that the readers start from, and the size of an append to the busy stream.
const STEP: usize = 256 << 10;
const PROBE_INTERVAL: Duration = Duration::from_millis(50);

pub async fn uploads(bench: &mut Bench) -> Result<()> {
    let (clients, len) = (bench.sizes.uploaders, bench.sizes.upload_mib * MIB);
    let bodies = [
        ("bytes", BINARY, (0..len).map(|_| fastrand::u8(..)).collect()),
        ("one JSON message", JSON, format!("\"{}\"", "x".repeat(len - 2)).into_bytes()),
        ("the smallest JSON messages", JSON, format!("[{}10]", "1,".repeat(len / 2 - 2)).into_bytes()),
    ];
    for (what, content_type, body) in bodies {
        let quantity = format!("{} of {} MiB, {what}", counted(clients, "upload"), len / MIB);
        for mut set in on_each(bench, &[Postgres, Sqlite], Shape::SINGLE).await? {
            let (target, path) = (set.server.target().clone(), fresh_path());
            target.connect().await?.create(&path, content_type).await?;
            let request = target.encode_write("POST", &path, content_type, &body);
            let waves = async {
                let mut stored = 0;
                for _ in 0..bench.rounds {
                    let wave = try_join_all((0..clients).map(|_| upload(&target, &request))).await?;
                    ensure!(wave.contains(&true), "no upload was stored");
                    stored += wave.iter().filter(|is_stored| **is_stored).count();
                }
                Ok(stored)
            };
            let (stored, slowest) = beside_a_bystander(&mut set, waves).await?;
            record(bench, &quantity, &set, slowest, &format!("{stored} stored"));

            // Brackets and commas make each JSON upload up to a byte longer or shorter.
            let read = target.connect().await?.catch_up(&path, |_| Ok(())).await?;
            ensure!((read + len / 2) / len == stored, "{stored} uploads were stored, and {read} bytes read");
            set.verify().await?;
        }
    }
    Ok(())
}

/// Whether it was stored. Otherwise it must have been refused in good order.
async fn upload(target: &Target, request: &[u8]) -> Result<bool> {
    let mut connection = target.connect().await?;
    match connection.send(request).await.context("an upload got no answer")? {
        204 => Ok(true),
        status => connection.expect(status, 503).await.map(|()| false),
    }
}

pub async fn stalled_readers(bench: &mut Bench) -> Result<()> {
    let (readers, smoke) = (bench.sizes.live_readers, bench.smoke);
    for mut set in on_each(bench, &[Postgres, Sqlite], Shape::SINGLE).await? {
        let (target, path) = (set.server.target().clone(), fresh_path());
        target.connect().await?.create(&path, BINARY).await?;
        let offsets = append_steps(&target, &path, readers).await?;

        for is_live in [false, true] {
            set.server.forget().await;
            let port = set.server.nodes[0].address().port();
            let stall = async {
                let open = async |offset: &String| -> Result<Connection> {
                    let query =
                        if is_live { "offset=now&live=sse".into() } else { format!("offset={offset}") };
                    let mut connection = target.connect().await?;
                    connection.get(&path, &query).await?;
                    Ok(connection)
                };
                let connections = try_join_all(offsets.iter().map(open)).await?;
                if is_live {
                    append_steps(&target, &path, readers / 4).await?;
                }
                let unsent = until_sockets_are_full(port, smoke).await?;
                Ok((connections, unsent))
            };
            let ((_connections, unsent), slowest) = beside_a_bystander(&mut set, stall).await?;
            let how = if is_live { "SSE on a busy stream" } else { "catch-up" };
            let quantity = format!("{} that never read, {how}", counted(readers, "reader"));
            record(bench, &quantity, &set, slowest, "");
            let row = Row::new(format!("{quantity}: in the kernel"), set.server.kind, Unit::Mebibytes);
            bench.report.record(row, unsent as f64 / MIB as f64);
        }
        set.verify().await?;
    }
    Ok(())
}

/// Returns the offset before each append.
async fn append_steps(target: &Target, path: &str, count: usize) -> Result<Vec<String>> {
    let body: Vec<u8> = (0..STEP).map(|_| fastrand::u8(..)).collect();
    let (mut connection, request) =
        (target.connect().await?, target.encode_write("POST", path, BINARY, &body));
    let mut offsets = vec![connection.tail(path).await?];
    for _ in 0..count {
        connection.exchange(&request, 204).await?;
        offsets.push(connection.next_offset()?);
    }
    offsets.pop();
    Ok(offsets)
}

/// Waits until the node's sockets take no more, and returns the bytes that they hold.
async fn until_sockets_are_full(port: u16, smoke: bool) -> Result<usize> {
    let mut before = 0;
    loop {
        sleep(Duration::from_millis(if smoke { 50 } else { 1000 })).await;
        // Each line has a number, the two addresses, the state, and the bytes to send and to receive.
        let unsent = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, _, queues, ..] if local.ends_with(&format!(":{port:04X}")) => {
                usize::from_str_radix(queues.split(':').next()?, 16).ok()
            }
            _ => None,
        };
        let now: usize = fs::read_to_string("/proc/net/tcp")?.lines().filter_map(unsent).sum();
        if now <= before + RECORD {
            return Ok(now.max(before));
        }
        before = now;
    }
}

/// Runs `load` while another client keeps appending to the set's stream and reading it, all of which must
/// succeed. Returns the longest that one such turn took.
async fn beside_a_bystander<T>(
    set: &mut Streams,
    load: impl Future<Output = Result<T>>,
) -> Result<(T, Duration)> {
    let (mut connection, mut request) = (set.server.target().connect().await?, Vec::new());
    let is_over = std::cell::Cell::new(false);
    let bystander = async {
        let mut slowest = Duration::ZERO;
        while !is_over.get() {
            let start = Instant::now();
            set.appends.send(&mut connection, &mut set.lanes[0], 1, &mut request).await?;
            let read = connection.catch_up(&set.path(0), |_| Ok(())).await?;
            ensure!(read == set.lanes[0].acknowledged * RECORD, "it did not read what it wrote");
            slowest = slowest.max(start.elapsed());
            sleep(PROBE_INTERVAL).await;
        }
        anyhow::Ok(slowest)
    };
    let load = async { load.await.inspect(|_| is_over.set(true)) };
    tokio::try_join!(load, async { bystander.await.context("a bystander") })
}

fn record(bench: &mut Bench, quantity: &str, set: &Streams, slowest: Duration, detail: &str) {
    let row = |name: &str, unit| Row::new(format!("{quantity}: {name}"), set.server.kind, unit);
    let peak = set.server.nodes[0].peak_rss() as f64 / MIB as f64;
    bench.report.record_with(row("peak memory", Unit::Mebibytes).reach(MEMORY), peak, detail);
    bench.report.record(row("a bystander's worst", Unit::Millis), slowest.as_secs_f64() * 1000.0);
}
