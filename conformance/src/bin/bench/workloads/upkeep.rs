//! Whether background work follows what is due, and not the number of streams.

use std::time::Instant;

use anyhow::{Result, ensure};
use tailwater_conformance::{JSON, Node};

use super::{archive::copies, counted};
use crate::Bench;
use crate::Kind::Postgres;
use crate::machine::CpuTime;
use crate::report::{Reach, Row, Unit};
use crate::servers::Server;

const RULES: &str = "streams.rules = [{ glob = 'aging/**', retention.max_age = '1h' }]";
const RATE: f64 = 10_000.0;

/// `count` finished and packed streams under `prefix`, of which one was written over HTTP.
async fn with_streams(bench: &Bench, prefix: &str, count: usize) -> Result<Server> {
    let server = bench.servers.start_with(Postgres, None, Node::builder().config(RULES)).await?;
    let stream = server.nodes[0].stream(&format!("{prefix}/0"), JSON);
    stream.put().header("stream-closed", true).body(format!("{:?}", [7; 100])).await.expect(201);
    server.until_none("sweep WHERE rules < 0 OR after IS NOT NULL").await?;
    server.pack().await?;
    server.database()?.execute(&copies(count, "segments")).await;
    server.pack().await?;
    Ok(server)
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (few, many) = (bench.sizes.streams, bench.sizes.idle_streams);
    for count in [few, many] {
        let server = with_streams(bench, "idle", count).await?;
        let busy = server.nodes[0].create("busy", JSON).await;
        bench.settle().await;
        let (before, started) = (CpuTime::now(&[]), Instant::now());
        // With a write now and then, after which retention may have work.
        for _ in 0..5 {
            busy.append("1").await;
            tokio::time::sleep(bench.window).await;
        }
        let share = 100.0 * CpuTime::now(&[]).since(&before).busy_seconds() / started.elapsed().as_secs_f64();
        bench.report.record(
            Row::new("a rule that matches nothing: % of a core", counted(count, "stream"), Unit::Plain),
            share,
        );
    }
    bench.servers.drop_databases().await;

    let count = bench.sizes.many_streams;
    let rate = |what, started: Instant| {
        let row =
            Row::new(format!("{}, {what}", counted(count, "finished stream")), Postgres, Unit::PerSecond);
        (row.reach(Reach::AtLeast(RATE)), count as f64 / started.elapsed().as_secs_f64())
    };
    for _ in 0..bench.rounds {
        // An hour passes, and the entries that the streams would have left come due.
        let server = with_streams(bench, "aging", count).await?;
        let age = "UPDATE tailwater.segments SET oldest_at = 1, newest_at = 1; UPDATE tailwater.streams SET oldest_at = 1";
        server.database()?.execute(&format!("DELETE FROM tailwater.work; {age}")).await;
        server.pack().await?;
        server
            .database()?
            .execute(
                "INSERT INTO tailwater.work SELECT id, 1, tailwater.micros(now()) FROM tailwater.streams",
            )
            .await;
        let (started, queued) =
            (Instant::now(), server.database()?.count("SELECT max(due_at) FROM tailwater.work").await);
        server.until_none(&format!("work WHERE task = 1 AND due_at <= {queued}")).await?;
        let (row, value) = rate("trimmed while the first are freed", started);
        bench.report.record(row, value);
        server.until_none("garbage").await?;
        ensure!(
            server.database()?.count("SELECT count(*) FROM tailwater.segments").await == 0,
            "not all was trimmed and freed"
        );

        let server = with_streams(bench, "deleted", count).await?;
        let delete = "WITH gone AS (DELETE FROM tailwater.streams RETURNING id)
                      INSERT INTO tailwater.garbage SELECT id, 9223372036854775807, tailwater.micros(now()) - 2000000 FROM gone";
        server.database()?.execute(delete).await;
        let started = Instant::now();
        server.until_none("sweep WHERE (SELECT min(due_at) FROM tailwater.garbage) IS NOT NULL").await?;
        let (row, value) = rate("freed", started);
        bench.report.record(row, value);
        ensure!(
            server.database()?.count("SELECT count(*) FROM tailwater.segments").await == 0,
            "not all was freed"
        );
    }
    Ok(())
}
