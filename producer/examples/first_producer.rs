//! The program of `docs/first-stream.md`: writes 1,000 messages, and reads the last two back.

use serde_json::{Value, json};
use tailwater_producer::{Client, Result, Start};

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("TAILWATER_URL").unwrap_or_else(|_| "http://127.0.0.1:4437".to_owned());
    let stream = Client::new(url)?.stream("readings")?;
    stream.create().await?;

    let producer = stream.producer("sensor-1").build()?;
    for number in 1..=1000 {
        // Waits only for room in the buffer. Batching and retries happen in the background.
        producer.append_json(&json!({ "number": number })).await?;
    }
    // Returns when all 1,000 are stored, or with the reason why not.
    producer.close().await?;

    let mut reader = stream.read().start(Start::Last(2)).json::<Value>();
    while let Some(batch) = reader.next_batch().await? {
        for message in batch.data {
            println!("{message}");
        }
    }
    Ok(())
}
