//! Whole clients: Tailwater's producer and the stock JavaScript one, both with their default settings.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::value::RawValue;
use tailwater_conformance::{JSON, javascript, output_of};
use tailwater_producer::{Client, Message};

use crate::Bench;
use crate::Kind::{Peer, Postgres, Sqlite, Url};
use crate::http::Connection;
use crate::report::{Reach, Row, Unit};
use crate::streams::fresh_path;

const STOCK: &str = "src/bin/bench/workloads/stock-producer.js";
/// Brings a message to 100 bytes.
const PADDING: &str = "Z3kQ8vLr1TxW6mYc9HbN4sJd7FgP2aUe5RoK0iVn8CwM3yXq6EtB1hSz4DlG7uAf9OjI2pTk5WrY";
/// Messages are numbered from here, so that all have the same length.
const FIRST: usize = 10_000_000;

fn message(n: usize) -> String {
    format!(r#"{{"n":{n},"text":"{PADDING}"}}"#)
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let count = bench.sizes.messages;
    let name = format!("a producer of {} B JSON messages", message(FIRST).len());
    let stock_server = if bench.smoke { Postgres } else { Peer };
    let baseline = format!("stock on {stock_server}");
    let servers = bench.servers.start(&[Peer, Postgres, Sqlite, Url]).await?;
    for _ in 0..bench.rounds {
        for server in &servers {
            let clients: &[_] = if server.kind == stock_server { &["stock", "ours"] } else { &["ours"] };
            for client in clients {
                let path = fresh_path();
                server.target().connect().await?.create(&path, JSON).await?;
                bench.settle().await;
                let url = server.target().url(&path);
                let seconds =
                    if *client == "stock" { stock(&url, count).await? } else { ours(url, count).await? };
                let row = Row::new(&name, format!("{client} on {}", server.kind), Unit::PerSecond);
                let reach = (server.kind == Postgres).then_some(Reach::AtLeastTimes(2.0));
                bench.report.record(row.against(&baseline).reach(reach), count as f64 / seconds);

                let mut connection = server.target().connect().await?;
                verify(&mut connection, &path, count).await?;
                // Elsewhere the whole store goes, and freeing the stream would disturb the next round.
                if server.kind == Url {
                    connection.delete(&path).await?;
                }
            }
        }
    }
    Ok(())
}

/// The seconds from the first message to the last acknowledgement.
async fn ours(url: String, count: usize) -> Result<f64> {
    let produce = async move {
        let producer = Client::new(&url)?.stream_at(&url)?.content_type(JSON).producer("bench").build()?;
        let start = Instant::now();
        for n in FIRST..FIRST + count {
            producer.append(Message::raw_json(message(n))?).await?;
        }
        producer.close().await?;
        Ok(start.elapsed().as_secs_f64())
    };
    // The runtime that `#[tokio::main]` gives an application.
    tokio::task::spawn_blocking(|| tokio::runtime::Runtime::new()?.block_on(produce)).await?
}

async fn stock(url: &str, count: usize) -> Result<f64> {
    let mut node = javascript(STOCK);
    node.args([url, &FIRST.to_string(), &count.to_string(), PADDING]);
    Ok(output_of(node).await.trim().parse()?)
}

async fn verify(connection: &mut Connection, path: &str, count: usize) -> Result<()> {
    let (mut next, mut read) = (Some("-1".to_owned()), 0);
    while let Some(offset) = next {
        connection.get(path, &format!("offset={offset}")).await?;
        for stored in serde_json::from_slice::<Vec<&RawValue>>(&connection.rest().await?)? {
            ensure!(stored.get() == message(FIRST + read), "message {read} is {stored}");
            read += 1;
        }
        next = connection.next_page()?;
    }
    ensure!(read == count, "{count} messages were acknowledged, and {read} stored");
    Ok(())
}
