//! A model's answer, streamed token by token to a reader that goes away halfway and resumes.
//!
//! ```sh
//! cargo run -p tailwater-producer --example token_stream
//! ```
//!
//! `TAILWATER_URL` names the server, if it is not the one that `tailwater serve` starts.

use std::{
    env,
    io::{Write, stdout},
    time::Duration,
};

use tailwater_producer::{Client, Offset, ReadMode, Result, StreamHandle};
use tokio::sync::oneshot;

const OPENING: &str = "A stream outlives its connections. ";
const REST: &str = "So a reader can leave, come back with its offset, and miss nothing.";

#[tokio::main]
async fn main() -> Result<()> {
    let url = env::var("TAILWATER_URL").unwrap_or_else(|_| "http://127.0.0.1:4437".to_owned());
    let answer = Client::new(url)?.stream(format!("examples/answers/{:016x}", fastrand::u64(..)))?;
    // An answer that nobody has looked at for an hour deletes itself.
    answer.create().ttl(Duration::from_secs(3600)).await?;

    let (leave, left) = oneshot::channel();
    let browser = async {
        let checkpoint = show(&answer, None, OPENING.len()).await?;
        print!("[connection lost] ");
        let _ = leave.send(());
        // The offset is all that the reader has kept. It could now be another process, on another node.
        show(&answer, checkpoint, usize::MAX).await
    };
    tokio::try_join!(generate(&answer, left), browser)?;
    println!();
    Ok(())
}

/// Stands for the model. Only to make the demonstration certain, it pauses until the reader has left.
async fn generate(answer: &StreamHandle, reader_left: oneshot::Receiver<()>) -> Result<()> {
    let producer = answer.producer("model").build()?;
    let say = async |text: &str| -> Result<()> {
        for token in text.split_inclusive(' ') {
            producer.append_json(token).await?;
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
        Ok(())
    };
    say(OPENING).await?;
    let _ = reader_left.await;
    say(REST).await?;
    // Closing the stream is how readers, now and later, know that the answer is whole.
    producer.close_stream(None).await.map(drop)
}

/// Prints tokens until the answer ends or `leave_after` bytes are shown, and gives the offset to resume from.
async fn show(
    answer: &StreamHandle,
    mut offset: Option<Offset>,
    leave_after: usize,
) -> Result<Option<Offset>> {
    let mut reader = answer.read().start(offset.clone()).mode(ReadMode::Sse).json::<String>();
    let mut shown = 0;
    while shown < leave_after
        && let Some(batch) = reader.next_batch().await?
    {
        let text = batch.data.concat();
        print!("{text}");
        let _ = stdout().flush();
        shown += text.len();
        offset = Some(batch.offset);
    }
    Ok(offset)
}
