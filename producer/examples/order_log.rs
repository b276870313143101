//! An order log, and a ledger that counts each order once however often it is stopped.
//!
//! ```sh
//! cargo run -p tailwater-producer --example order_log -- place 100
//! cargo run -p tailwater-producer --example order_log -- tally ledger.json
//! ```
//!
//! `TAILWATER_URL` names the server, if it is not the one that `tailwater serve` starts.

use std::{env, error::Error, io, path::Path};

use serde::{Deserialize, Serialize};
use tailwater_producer::{Client, Offset, StreamHandle};
use tokio::{fs, io::AsyncWriteExt};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
struct Order {
    item: String,
    cents: u64,
}

/// The totals and the offset are saved together. Saved apart, a crash between the two would count orders
/// twice or never. With a database, write both in one transaction.
#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    orders: u64,
    cents: u64,
    checkpoint: Option<Offset>,
}

#[tokio::main]
async fn main() -> Result {
    let url = env::var("TAILWATER_URL").unwrap_or_else(|_| "http://127.0.0.1:4437".to_owned());
    let log = Client::new(url)?.stream("examples/orders")?;
    log.create().await?;

    let args: Vec<String> = env::args().skip(1).collect();
    match &args[..] {
        [command, count] if command == "place" => place(&log, count.parse()?).await,
        [command, file] if command == "tally" => tally(&log, file.as_ref()).await,
        _ => Err("usage: order_log place COUNT | tally FILE".into()),
    }
}

async fn place(log: &StreamHandle, count: u64) -> Result {
    // The id is the same in every run. Each run claims a new epoch, so its orders are never taken for repeats.
    let producer = log.producer("checkout").build()?;
    for number in 1..=count {
        producer.append_json(&Order { item: format!("item {number}"), cents: 100 * number }).await?;
    }
    producer.close().await?;
    println!("placed {} orders", producer.progress().stored);
    Ok(())
}

async fn tally(log: &StreamHandle, file: &Path) -> Result {
    let mut ledger = load(file).await?;
    let before = ledger.orders;

    // The limit bounds each batch, and so the work that a crash can undo.
    let mut reader = log.read().start(ledger.checkpoint.clone()).limit(1000).json::<Order>();
    while let Some(batch) = reader.next_batch().await? {
        if batch.gap {
            return Err("orders were trimmed from the log before they were counted".into());
        }
        ledger.orders += batch.data.len() as u64;
        ledger.cents += batch.data.iter().map(|order| order.cents).sum::<u64>();
        ledger.checkpoint = Some(batch.offset);
        save(file, &ledger).await?;
    }
    println!("{} new, {} orders and {} cents in all", ledger.orders - before, ledger.orders, ledger.cents);
    Ok(())
}

async fn load(file: &Path) -> Result<Ledger> {
    match fs::read(file).await {
        Ok(saved) => Ok(serde_json::from_slice(&saved)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Ledger::default()),
        Err(error) => Err(error.into()),
    }
}

/// The rename replaces the file in one step.
async fn save(file: &Path, ledger: &Ledger) -> Result {
    let draft = file.with_added_extension("new");
    let mut output = fs::File::create(&draft).await?;
    output.write_all(&serde_json::to_vec(ledger)?).await?;
    output.flush().await?;
    output.sync_data().await?;
    Ok(fs::rename(draft, file).await?)
}
