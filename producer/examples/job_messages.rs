//! Messages to and from a running job, on one stream: send with an idempotency key, list, and subscribe.
//!
//! ```sh
//! cargo run -p tailwater-producer --example job_messages
//! ```
//!
//! `TAILWATER_URL` names the server, if it is not the one that `tailwater serve` starts.

use std::{env, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tailwater_producer::{Client, Message, Novelty, Offset, ReadMode, Result, StreamHandle};

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Direction {
    ToJob,
    FromJob,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    direction: Direction,
    name: String,
    body: Value,
}

/// Both directions share a stream, so that everybody sees questions and answers in the same order.
struct Mailbox(StreamHandle);

impl Mailbox {
    /// Safe to repeat with the same key, after a time-out or from a job that was restarted.
    async fn send(&self, key: &str, direction: Direction, name: &str, body: Value) -> Result<Novelty> {
        let message = Message::json(&Envelope { direction, name: name.to_owned(), body })?;
        Ok(self.0.append(message).request_key(key).await?.novelty)
    }

    /// The bodies of the matching messages after an offset, and the offset for the next call.
    async fn list(
        &self,
        mut after: Option<Offset>,
        direction: Direction,
        name: &str,
    ) -> Result<(Vec<Value>, Option<Offset>)> {
        let wanted = json!({ "direction": direction, "name": name });
        let mut reader = self.0.read().start(after.clone()).matching(wanted).json::<Envelope>();
        let mut bodies = Vec::new();
        while let Some(batch) = reader.next_batch().await? {
            bodies.extend(batch.data.into_iter().map(|sent| sent.body));
            after = Some(batch.offset);
        }
        Ok((bodies, after))
    }

    /// All messages in one direction, past and future, until the mailbox is closed.
    fn subscribe(&self, direction: Direction) -> BoxStream<'static, Result<Envelope>> {
        let read = self.0.read().mode(ReadMode::Sse).matching(json!({ "direction": direction }));
        read.json().map_ok(|batch| stream::iter(batch.data).map(Ok)).try_flatten().boxed()
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = env::var("TAILWATER_URL").unwrap_or_else(|_| "http://127.0.0.1:4437".to_owned());
    let stream = Client::new(url)?.stream(format!("examples/jobs/{:016x}", fastrand::u64(..)))?;
    stream.create().ttl(Duration::from_secs(3600)).await?;

    let mailbox = Mailbox(stream);
    tokio::try_join!(job(&mailbox), operator(&mailbox)).map(drop)
}

/// Builds, asks for approval, and deploys.
async fn job(mailbox: &Mailbox) -> Result<()> {
    mailbox.send("built", Direction::FromJob, "progress", json!("built")).await?;
    mailbox.send("ask", Direction::FromJob, "question", json!("deploy?")).await?;

    let mut inbox = mailbox.subscribe(Direction::ToJob);
    while let Some(message) = inbox.try_next().await? {
        if message.name == "approval" {
            mailbox.send("deployed", Direction::FromJob, "progress", json!("deployed")).await?;
            break;
        }
    }
    mailbox.0.close().await.map(drop)
}

async fn operator(mailbox: &Mailbox) -> Result<()> {
    let mut seen = None;
    let mut outbox = mailbox.subscribe(Direction::FromJob);
    while let Some(message) = outbox.try_next().await? {
        println!("job: {} {}", message.name, message.body);
        if message.name == "question" {
            let progress;
            (progress, seen) = mailbox.list(None, Direction::FromJob, "progress").await?;
            println!("progress so far: {}", json!(progress));

            // The button is clicked twice, and the job hears of it once.
            for _ in 0..2 {
                let novelty =
                    mailbox.send("approve-deploy", Direction::ToJob, "approval", json!("yes")).await?;
                println!("approval: {novelty:?}");
            }
        }
    }
    let (progress, _) = mailbox.list(seen, Direction::FromJob, "progress").await?;
    println!("progress since: {}", json!(progress));
    let (approvals, _) = mailbox.list(None, Direction::ToJob, "approval").await?;
    println!("approvals: {}", json!(approvals));
    Ok(())
}
