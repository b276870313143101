//! Where an append's processor time goes on Citus. A small machine cannot show a speed-up, but this is what bounds one.

use std::time::Duration;

use anyhow::{Context, Result};
use tailwater_conformance::{Citus, Postgres};

use crate::load::saturate;
use crate::machine::micros_of;
use crate::report::{Reach, Row, Unit};
use crate::servers::Server;
use crate::streams::{Shape, Streams};
use crate::{Bench, Kind};

/// Workers, shards, nodes, and connections as a multiple of the usual number.
const CASES: [(usize, usize, Kind, usize); 6] = [
    (1, 4, Kind::Postgres, 8),
    (2, 4, Kind::Postgres, 8),
    (4, 4, Kind::Postgres, 8),
    (4, 4, Kind::Postgres, 2),
    (4, 32, Kind::Postgres, 1),
    (2, 4, Kind::TwoNodes, 8),
];

struct Costs {
    batch_size: f64,
    /// Microseconds an append: on the nodes, and on each database server.
    nodes: f64,
    servers: Vec<f64>,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let usual = bench.sizes.connections;
    let shape = Shape::plain(4 * bench.sizes.streams, 8 * usual);
    for (workers, shards, kind, load) in CASES {
        let (postgres, citus) = tokio::join!(Postgres::start(), Citus::start(workers));
        let mut plain = Streams::create(Server::on(postgres.database().await, kind).await, shape).await?;
        let database = citus.database().await.with_shards(shards, &[]).await;
        let mut sharded = Streams::create(Server::on(database, kind).await, shape).await?;
        let servers = Vec::from_iter([&citus.coordinator].into_iter().chain(&citus.workers));
        let case = format!(
            "workers: {workers}, shards: {shards}, nodes: {}, connections: {}",
            sharded.server.nodes.len(),
            load * usual
        );

        for _ in 0..bench.rounds {
            bench.settle().await;
            let on_citus = measure(&mut sharded, &servers, load * usual, bench.window).await?;
            // A batch has a fixed cost. So plain PostgreSQL is measured with smaller batches and with larger ones, and its
            // cost at the size in between is read from the line through the two.
            let connections = (2.0 * on_citus.batch_size) as usize * plain.server.nodes.len();
            let small = measure(&mut plain, &[&postgres], (connections / 2).max(2), bench.window).await?;
            let large =
                measure(&mut plain, &[&postgres], (connections * 2).min(shape.writers), bench.window).await?;
            let per_batch =
                (small.servers[0] - large.servers[0]) / (small.batch_size.recip() - large.batch_size.recip());
            let on_plain =
                large.servers[0] + per_batch * (on_citus.batch_size.recip() - large.batch_size.recip());

            let (coordinator, each) = on_citus.servers.split_first().context("no coordinator")?;
            let total: f64 = each.iter().sum();
            let mut record = |quantity: &str, part: &str, unit, reach, value| {
                let row = Row::new(format!("{case}: {quantity}"), part, unit);
                bench
                    .report
                    .record(if part == "workers" { row.against("plain") } else { row }.reach(reach), value);
            };
            record("appends in a batch", "", Unit::Plain, None, on_citus.batch_size);
            record("µs an append", "plain", Unit::Plain, None, on_plain);
            record("µs an append", "workers", Unit::Plain, Some(Reach::AtMostTimes(1.5)), total);
            for (number, cost) in (1..).zip(each) {
                record("µs an append", &format!("worker {number}"), Unit::Plain, None, *cost);
            }
            record("µs an append", "coordinator", Unit::Plain, None, *coordinator);
            record("µs an append", "nodes", Unit::Plain, None, on_citus.nodes);
            let share = 100.0 * coordinator / (coordinator + total);
            record("coordinator's share", "", Unit::Percent, Some(Reach::Under(20.0)), share);
        }
        plain.verify().await?;
        sharded.verify().await?;
    }
    Ok(())
}

async fn measure(
    streams: &mut Streams,
    servers: &[&Postgres],
    connections: usize,
    window: Duration,
) -> Result<Costs> {
    let times = |streams: &Streams| {
        (
            micros_of(&streams.server.pids()),
            Vec::from_iter(servers.iter().map(|server| micros_of(&server.pids()))),
        )
    };
    let ((appends_before, batches_before), before) = (batches(&streams.server).await?, times(streams));
    saturate(streams, connections, window).await?;
    let (after, (appends, batches)) = (times(streams), batches(&streams.server).await?);
    let appends = appends - appends_before;
    Ok(Costs {
        batch_size: appends / (batches - batches_before),
        nodes: (after.0 - before.0) / appends,
        servers: after.1.iter().zip(before.1).map(|(after, before)| (after - before) / appends).collect(),
    })
}

/// How many writes the nodes have committed, and in how many batches.
async fn batches(server: &Server) -> Result<(f64, f64)> {
    let (mut writes, mut batches) = (0.0, 0.0);
    for node in &server.nodes {
        let metrics = node.get("/metrics").await;
        let value =
            |name| metrics.text().lines().find_map(|line| line.strip_prefix(name)?.parse::<f64>().ok());
        writes += value("tailwater_batch_size_sum ").context("no batch has been counted")?;
        batches += value("tailwater_batch_size_count ").context("no batch has been counted")?;
    }
    Ok((writes, batches))
}
