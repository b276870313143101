//! What gzip saves and costs in a catch-up of State Protocol updates.

use std::io::Read;
use std::time::Instant;

use anyhow::{Result, ensure};
use flate2::read::GzDecoder;
use tailwater_conformance::JSON;

use super::counted;
use crate::Bench;
use crate::Kind::Postgres;
use crate::http::Connection;
use crate::report::{Row, Unit};

const PATH: &str = "state";
const KEYS: usize = 100;
const PLAIN: &str = "plain";

pub async fn run(bench: &mut Bench) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let updates = Vec::from_iter((0..bench.sizes.state_updates).map(|number| update(number, &mut random)));
    let mut server = bench.servers.start_one(Postgres, None).await?;
    let stream = server.nodes[0].create(PATH, JSON).await;
    for batch in updates.chunks(100) {
        stream.append(format!("[{}]", batch.join(","))).await;
    }
    stream.close().await;
    server.pack().await?;

    let name = format!("catch-up of {} to {KEYS} keys", counted(updates.len(), "update"));
    for _ in 0..bench.rounds {
        for (case, headers) in [(PLAIN, ""), ("gzip", "accept-encoding: gzip\r\n")] {
            server.forget().await;
            bench.settle().await;
            let mut connection = server.target().connect().await?;
            // So that the node has connected to its database.
            connection.tail(PATH).await?;
            let start = Instant::now();
            let (pages, wire_bytes) = catch_up(&mut connection, headers).await?;
            let elapsed = start.elapsed();

            let messages = pages.iter().filter_map(|page| page.strip_prefix('[')?.strip_suffix(']'));
            ensure!(Vec::from_iter(messages).join(",") == updates.join(","), "{case} gave other updates");
            let is_compressed = wire_bytes < pages.iter().map(String::len).sum();
            ensure!(is_compressed == (case != PLAIN), "{case} took {wire_bytes} bytes");
            let row = |what, unit| Row::new(format!("{name}: {what}"), case, unit).against(PLAIN);
            bench.report.record(row("bytes on the wire", Unit::Count), wire_bytes as f64);
            bench.report.record(row("time", Unit::Millis), elapsed.as_secs_f64() * 1000.0);
        }
    }
    Ok(())
}

fn update(number: usize, random: &mut fastrand::Rng) -> String {
    let (key, done) = (random.usize(..KEYS), random.bool());
    let value =
        format!(r#"{{"id":"task-{key}","title":"Task number {key}","done":{done},"revision":{number}}}"#);
    format!(r#"{{"type":"task","key":"task-{key}","value":{value},"headers":{{"operation":"update"}}}}"#)
}

/// The pages, decoded, and the length of their bodies as they were sent.
async fn catch_up(connection: &mut Connection, headers: &str) -> Result<(Vec<String>, usize)> {
    let (mut next, mut pages, mut wire_bytes) = (Some("-1".to_owned()), Vec::new(), 0);
    while let Some(offset) = next {
        connection.get_with(PATH, &format!("offset={offset}"), headers).await?;
        let body = connection.rest().await?;
        wire_bytes += body.len();
        pages.push(if connection.header("content-encoding") == Some("gzip") {
            let mut page = String::new();
            GzDecoder::new(&body[..]).read_to_string(&mut page)?;
            page
        } else {
            String::from_utf8(body)?
        });
        next = connection.next_page()?;
    }
    Ok((pages, wire_bytes))
}
