//! Prints every message of a pull-wake subscription. Start several to see them share the work.
//!
//! `cargo run -p tailwater-producer --example pull_worker -- http://127.0.0.1:4437 SUBSCRIPTION`

use std::error::Error;

use serde_json::Value;
use tailwater_producer::{Client, Work};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, subscription] = &arguments[..] else {
        return Err("usage: pull_worker URL SUBSCRIPTION".into());
    };

    let worker = Client::new(url)?.worker(subscription, format!("printer-{}", std::process::id()))?;
    let print = async |work: Work<Vec<Value>>| {
        for message in work.data {
            println!("{}: {message}", work.stream);
        }
        // Returning acknowledges the batch. After an error or a crash it would be delivered again.
        Ok(())
    };
    Err(worker.run_json(print).await)
}
