//! How long ephemeral messages stay, and how readers are told of those that they missed.

use std::time::{Duration, Instant};

use serde_json::json;
use tailwater_conformance::{Deployment, JSON, Setup, Stream, TEXT, eventually_some};

use crate::kit::{SMALL_WINDOW, drop_ephemeral, ephemeral, events_until, first_gap, has_gap, read};

on_sqlite_and_cluster!(
    a_message_stays_for_its_window_and_for_two_seconds_at_least,
    a_full_window_drops_its_oldest_messages_only,
    a_gap_is_told_once_to_those_who_missed_something,
);

/// Polls as a reader who is between two long-polls would, and returns how long the message was there.
async fn lifetime(writer: Stream, reader: Stream) -> Duration {
    let (before, sent) = (writer.tail().await, Instant::now());
    ephemeral(&writer, "soon gone, ").await;
    writer.append("kept").await;
    eventually_some("the message is dropped", async || {
        let page = reader.long_poll(&before).await.expect(200);
        assert_eq!(page.text(), if has_gap(&page) { "kept" } else { "soon gone, kept" });
        has_gap(&page).then(|| sent.elapsed())
    })
    .await
}

async fn a_message_stays_for_its_window_and_for_two_seconds_at_least(setup: Setup) {
    let config = r#"
        [streams]
        rules = [
            { name = "tiny", window = { max_bytes = 1 } },
            { name = "brief", window = { max_age = "1ms" } },
            { name = "longer", window = { max_age = "3s" } },
        ]"#;
    let server = Deployment::with_config(setup, config).await;
    let check = async |path: &str, seconds: u64| {
        let writer = server.node(0).create(path, TEXT).await;
        let lifetime = lifetime(writer.clone(), writer.via(server.node(1))).await;
        assert!(lifetime >= Duration::from_secs(seconds), "{path}: {lifetime:?}");
        // The default window would also end, after a minute.
        assert!(lifetime < Duration::from_secs(50), "{path}: {lifetime:?}");
    };
    tokio::join!(check("tiny", 2), check("brief", 2), check("longer", 3));
}

async fn a_full_window_drops_its_oldest_messages_only(setup: Setup) {
    let server = Deployment::with_config(setup, SMALL_WINDOW).await;
    let stream = server.create("cursors", TEXT).await;
    let parts = ["a", "b", "c", "d", "e", "f"].map(|letter| letter.repeat(4096));
    let mut offsets = Vec::new();
    for part in &parts {
        offsets.push(ephemeral(&stream, part.clone()).await);
    }
    let page = first_gap(&stream, &offsets[0]).await.expect_header("cache-control", "no-store");
    assert!(page.text() == parts[2..].concat(), "{page:?}");
    assert!(!has_gap(&read(&stream, &offsets[1]).await));
}

async fn a_gap_is_told_once_to_those_who_missed_something(setup: Setup) {
    let server =
        Deployment::with_config(setup, &format!("long_poll_timeout = \"200ms\"\n{SMALL_WINDOW}")).await;
    let stream = server.create("chat", JSON).await;
    let start = stream.tail().await;
    let before = stream.append("[1, 2]").await;
    drop_ephemeral(&stream).await;
    let tail = stream.tail().await;

    // With nothing else to send, every read mode still tells of the gap, and moves past it.
    for page in [read(&stream, &before).await, stream.long_poll(&before).await.expect(204)] {
        let page = page.expect_header("stream-gap", "true").expect_header("cache-control", "no-store");
        assert_eq!(page.offset(), tail);
    }
    let mut sse = stream.sse(&before).await;
    assert_eq!(events_until(&mut sse, &tail).await, (vec![], true));

    let last = stream.append("3").await;
    assert_eq!(events_until(&mut sse, &last).await, (vec![json!(3)], false));
    for query in
        [format!("offset={start}&limit=1"), format!("offset={tail}"), "offset=now".into(), "last=1".into()]
    {
        assert!(!has_gap(&stream.get(&query).await.expect(200)), "{query}");
    }
    let all = read(&stream, "-1").await.expect_header("cache-control", "no-store");
    assert_eq!((all.json(), has_gap(&all)), (json!([1, 2, 3]), true));
}
