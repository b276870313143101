//! What it costs to count, bound and erase one tenant among many.

use std::time::Instant;

use anyhow::{Result, ensure};
use http::Method;
use tailwater_conformance::{Endpoint, Node, TEXT, eventually};

use super::counted;
use crate::Bench;
use crate::Kind::Postgres;
use crate::load::saturate;
use crate::pace::Latencies;
use crate::report::{Reach, Row, Unit};
use crate::streams::{Shape, Streams};

const STREAMS_PER_TENANT: usize = 100;
const QUOTAS: &str = "quotas = [{ each = 'u/*', max_streams = 1000, max_bytes = '1TiB' }]";
/// A tenant that is past half of its quota is counted far more often.
const TIGHT_QUOTAS: &str = "quotas = [{ each = 'u/*', max_streams = 150, max_bytes = '1TiB' }]";
/// Packing comes in bursts, each of which would halve the rate of whichever case it fell on.
const NO_PACKING: &str = "packing.after = 'never'";
const FIRST: &str = "u/t-0/0";

/// Copies the one stream, which is open, so that each count must look for its last row.
fn copies(count: usize) -> String {
    format!(
        "INSERT INTO tailwater.streams
         SELECT copy.* FROM tailwater.streams s, generate_series(1, {count} - 1) AS n, jsonb_populate_record(s, jsonb_build_object(
             'id', n, 'path', format('u/t-%s/%s', n % tenants, n / tenants))) AS copy;
         INSERT INTO tailwater.chunks
         SELECT copy.* FROM tailwater.chunks c, generate_series(1, {count} - 1) AS n,
              jsonb_populate_record(c, jsonb_build_object('stream_id', n)) AS copy"
    )
    .replace("tenants", &(count / STREAMS_PER_TENANT).to_string())
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (count, connections) = (bench.sizes.idle_streams, bench.sizes.connections);
    let tenants = count / STREAMS_PER_TENANT;
    let server = bench.servers.start_with(Postgres, None, Node::builder().config(NO_PACKING)).await?;
    server.until_none("sweep WHERE rules < 0 OR after IS NOT NULL").await?;
    server.nodes[0].create(FIRST, TEXT).await.append("some text").await;
    server.database()?.execute(&copies(count)).await;
    server.database()?.execute("VACUUM ANALYZE").await;
    server.database()?.execute("CHECKPOINT").await;

    let size = format!("{} in {}", counted(count, "stream"), counted(tenants, "tenant"));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..bench.rounds {
        let mut times = Vec::new();
        for _ in 0..tenants.min(200) {
            times.push(
                usage(&server.nodes[0], &format!("u/t-{}/", random.usize(..tenants)), STREAMS_PER_TENANT)
                    .await?,
            );
        }
        let row = |case| Row::new(format!("usage, {size}"), case, Unit::Millis);
        bench.report.record(
            row("one tenant, p99").reach(Reach::Under(100.0)),
            Latencies::from_iter(times).percentile(99),
        );
        bench.report.record(row("all"), usage(&server.nodes[0], "", count).await?.as_secs_f64() * 1000.0);
    }

    // Each is a tenant's own path, with its idle streams below it.
    let active = bench.sizes.streams.min(tenants);
    let mut set = Streams::create_at(server, Shape::plain(active, connections), "u/t".into()).await?;
    let name = format!("quotas: appends, {connections} connections, {}", counted(active, "active tenant"));
    for _ in 0..bench.rounds {
        for (case, config) in [("off", ""), ("on", QUOTAS), ("on, and all past half of theirs", TIGHT_QUOTAS)]
        {
            set.server.reconfigure(&format!("{NO_PACKING}\n{config}")).await;
            // A node that has just started counts all the tenants at once, and again if it could not yet hear hints.
            let node = &set.server.nodes[0];
            let hears = async || node.get("/metrics").await.text().contains("tailwater_listener_up 1");
            eventually("hints arrive", hears).await;
            saturate(&mut set, connections, bench.window * 2).await?;
            bench.settle().await;
            // Long enough for such a tenant to be counted again.
            let load = saturate(&mut set, connections, bench.window * 4).await?;
            let row = Row::new(&name, case, Unit::PerSecond).against("off").reach(Reach::AtLeastTimes(0.9));
            bench.report.record_with(row, load.per_second, &load.cpu);
        }
    }
    let server = set.server.share();
    let server = std::mem::replace(&mut set.server, server);
    set.verify().await?;
    let node = &server.nodes[0];

    // One tenant, and then the hundredth of all whose numbers begin with 99.
    for prefix in
        [format!("u/t-{}/", tenants / 2), "u/t-99".into()].iter().take(if bench.smoke { 1 } else { 2 })
    {
        let state = async || node.get(&format!("/v1/erasures?prefix={prefix}")).await.expect(200).json();
        let (streams, started) = (state().await["streams"].as_u64().unwrap_or(0), Instant::now());
        node.request(Method::DELETE, &format!("/v1/streams?prefix={prefix}")).await.expect(202);
        eventually("the erasure ends", async || state().await["running"] == false).await;
        let row =
            Row::new("an erasure, until all is freed", counted(streams as usize, "stream"), Unit::Millis);
        bench.report.record(row, started.elapsed().as_secs_f64() * 1000.0);
        usage(node, prefix, 0).await?;
    }
    Ok(())
}

/// How long it took.
async fn usage(node: &Endpoint, prefix: &str, streams: usize) -> Result<std::time::Duration> {
    let started = Instant::now();
    let usage = node.get(&format!("/v1/usage?prefix={prefix}")).await.expect(200).json();
    ensure!(usage["streams"] == streams && usage["bytes"] == 9 * streams, "{prefix} has {usage}");
    Ok(started.elapsed())
}
