//! Whether packing keeps up with chats, and what it costs them.

use anyhow::{Context, Result};
use tailwater_conformance::Node;

use super::chats::search;
use crate::Bench;
use crate::Kind::TwoNodes;
use crate::chats::Chats;
use crate::report::{Reach, Row, Unit};
use crate::streams::MIB;

const LAG: &str =
    "SELECT greatest(0, tailwater.micros(now()) - min(due_at)) FROM tailwater.work WHERE task = 3";
const BESIDE_SEGMENTS: &str = "SELECT sum(pg_total_relation_size(name))::bigint
                               FROM unnest('{tailwater.chunks, tailwater.work, tailwater.receipts}'::regclass[]) AS name";

pub async fn run(bench: &mut Bench) -> Result<()> {
    if !bench.servers.has(TwoNodes) {
        return Ok(());
    }
    let (length, trials) = (bench.sizes.answer_tokens, if bench.smoke { 1 } else { 20 });
    let start = async |config| {
        anyhow::Ok(Chats::new(
            bench.servers.start_with(TwoNodes, None, Node::builder().config(config)).await?,
            length,
        ))
    };
    let (packed, unpacked) = (start("").await?, start("packing.after = 'never'").await?);
    let slots = (search(bench, &unpacked, None).await? / 2).max(1);
    let name = format!("{slots} chats for {:?}", bench.hold);
    let p99 = |case| {
        Row::new(format!("{name}, p99"), case, Unit::Millis)
            .against("no packing")
            .reach(Reach::AtMostTimes(1.25))
    };
    let window = bench.hold / trials;

    // The trials without packing come before and after, since packing goes on for a while after the load.
    let unpacked_trials = async |bench: &mut Bench| {
        for _ in 0..trials.div_ceil(10) {
            let outcome = unpacked.trial(slots, window).await?;
            bench.report.record_with(
                p99("no packing"),
                outcome.p99.context("a trial was given up")?,
                &outcome.cpu,
            );
        }
        anyhow::Ok(())
    };
    unpacked_trials(bench).await?;
    let (mut latencies, mut lag) = (Vec::new(), 0);
    for trial in 0..trials {
        let outcome = packed.trial(slots, window).await?;
        let database = packed.server.database()?;
        lag = database.count(LAG).await.max(lag);
        let size = database.count(BESIDE_SEGMENTS).await as f64 / MIB as f64;
        eprintln!("    p99 {:.1?} ms; {}", outcome.p99, outcome.cpu);
        latencies.push(outcome.p99.unwrap_or(f64::INFINITY));
        bench.report.record(
            Row::new(
                format!("{name}, rows, queue and receipts"),
                format!("quarter {}", 1 + 4 * trial / trials),
                Unit::Mebibytes,
            ),
            size,
        );
    }
    packed.server.pack().await?;
    unpacked_trials(bench).await?;

    // The median of the trials, set against each of those without packing.
    latencies.sort_by(f64::total_cmp);
    (0..2 * trials.div_ceil(10))
        .for_each(|_| bench.report.record(p99("packing"), latencies[latencies.len() / 2]));
    bench.report.record(
        Row::new(format!("{name}, worst lag of packing"), TwoNodes, Unit::Millis),
        lag as f64 / 1000.0,
    );
    packed.verify().await
}
