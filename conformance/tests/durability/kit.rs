//! What the tests of this suite share.

use serde_json::Value;
use tailwater_conformance::{Reply, Sse, Stream, eventually_some};

pub const DURABILITY: &str = "stream-durability";

/// Messages stay until [`drop_ephemeral`] pushes them out, so no test races against a window.
pub const SMALL_WINDOW: &str = r#"
[[streams.rules]]
glob = "**"
window = { max_age = "1h", max_bytes = "16KiB" }
"#;

pub async fn ephemeral(stream: &Stream, body: impl Into<reqwest::Body>) -> String {
    stream.post(body).header(DURABILITY, "ephemeral").await.expect(204).offset()
}

/// Overflows [`SMALL_WINDOW`] with a message that is itself too large to stay, and waits until it has gone.
pub async fn drop_ephemeral(stream: &Stream) {
    let before = stream.tail().await;
    ephemeral(stream, format!("\"{}\"", "x".repeat(20_000))).await;
    first_gap(stream, &before).await;
}

/// Reads from `offset` until the answer reports a gap.
pub async fn first_gap(stream: &Stream, offset: &str) -> Reply {
    let probe = async || Some(read(stream, offset).await).filter(has_gap);
    eventually_some("a gap is reported", probe).await
}

pub async fn read(stream: &Stream, offset: &str) -> Reply {
    stream.get(&format!("offset={offset}")).await.expect(200)
}

pub fn has_gap(reply: &Reply) -> bool {
    reply.header("stream-gap").inspect(|value| assert_eq!(*value, "true")).is_some()
}

/// The JSON messages up to the control event that gives `offset`, and whether a gap was reported.
pub async fn events_until(sse: &mut Sse, offset: &str) -> (Vec<Value>, bool) {
    let (mut messages, mut gap) = (Vec::new(), false);
    loop {
        let event = sse.next().await.expect("the events ended early");
        if event.name == "data" {
            messages.extend_from_slice(event.json().as_array().unwrap());
            continue;
        }
        gap |= event.says("streamGap");
        if event.offset() == offset {
            return (messages, gap);
        }
    }
}

/// Waits until a read from `offset` is refused as trimmed, and returns the stream's new start.
pub async fn trimmed(stream: &Stream, offset: &str) -> String {
    let probe = async || Some(stream.get(&format!("offset={offset}")).await).filter(|r| r.status == 410);
    let refusal = eventually_some("the offset is trimmed", probe).await.expect_error(410, "OFFSET_TRIMMED");
    refusal.header("stream-start-offset").expect("no Stream-Start-Offset").to_owned()
}
