//! What subscriptions cost the appends that wake them.

use anyhow::{Result, ensure};
use serde_json::json;
use tailwater_conformance::{JSON, eventually};

use super::{counted, on_postgres, verify};
use crate::Bench;
use crate::http::Connection;
use crate::load::saturate;
use crate::report::{Reach, Row, Unit};
use crate::streams::{Shape, Streams, for_each};

const WAKES: &str = "wakes";

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (connections, streams) = (bench.sizes.connections, bench.sizes.streams);
    let name = format!("subscriptions: appends, {connections} connections, {}", counted(streams, "stream"));
    let watched = on_postgres(bench, Shape::plain(streams, connections)).await?;
    let mut connection = watched.server.target().connect().await?;
    connection.create(WAKES, JSON).await?;
    let each = async |connection: &mut Connection, stream| subscribe(&watched, connection, stream).await;
    for_each(watched.server.target(), 0..streams, each).await?;

    let unwatched = on_postgres(bench, watched.shape).await?;
    let mut cases = [("none".to_owned(), unwatched), (counted(streams, "subscription"), watched)];
    for _ in 0..bench.rounds {
        for (case, set) in &mut cases {
            bench.settle().await;
            let load = saturate(set, connections, bench.window).await?;
            let row = Row::new(&name, case, Unit::PerSecond).against("none").reach(Reach::AtLeastTimes(0.9));
            bench.report.record_with(row, load.per_second, &load.cpu);
        }
    }

    let [(_, unwatched), (_, watched)] = cases;
    let written = watched.counts().iter().filter(|count| **count > 0).count();
    ensure!(written > 0, "nothing was appended");
    let wakes = watched.server.nodes[0].stream(WAKES, JSON);
    eventually("every append's subscription wakes", async || wakes.messages().await.len() >= written).await;
    verify([unwatched, watched]).await
}

async fn subscribe(set: &Streams, connection: &mut Connection, stream: usize) -> Result<()> {
    let body = json!({ "type": "pull-wake", "streams": [set.path(stream)], "wake_stream": WAKES });
    let path = format!("__ds/subscriptions/watch-{stream}");
    let status = connection.write("PUT", &path, JSON, body.to_string().as_bytes()).await?;
    connection.expect(status, 201).await?;
    connection.rest().await.map(drop)
}
