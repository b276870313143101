//! What an SSE reader receives, to the byte.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tailwater_conformance::{Deployment, JSON, Setup, TEXT, on_each_setup, on_each_store, within};
use tokio::time::timeout;

on_each_setup!(leading_spaces_survive, an_append_that_closes_sends_its_data_first, last_event_id_resumes);
on_each_store!(
    crlf_is_one_line_break_and_base64_is_exact,
    an_unfinished_character_is_held_back_with_its_offset,
    a_close_releases_an_unfinished_character,
    pages_of_text_end_on_character_boundaries,
    events_of_a_long_text_backlog_hold_whole_characters,
);

async fn leading_spaces_survive(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("tokens", TEXT).await;
    let mut sse = stream.sse("-1").await;
    for (text, line) in
        [("Hello", "\ndata:Hello\n"), (" world", "\ndata:  world\n"), ("a\n b\n", "\ndata:  b\n")]
    {
        stream.append(text).await;
        let (data, _) = sse.next_data().await;
        assert_eq!(data.data, text);
        assert!(data.raw.contains(line), "{data:?}");
    }
}

async fn crlf_is_one_line_break_and_base64_is_exact(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("lines", TEXT).await;
    stream.append("a\r\nb\rc").await;
    assert_eq!(stream.sse("-1").await.next_data().await.0.data, "a\nb\nc");

    let json = server.create("messages", JSON).await;
    json.append("{\r\n}").await;
    for (stream, exact) in [(stream, "a\r\nb\rc"), (json, "[{\r\n}]")] {
        let mut sse = stream.get("offset=-1&live=sse&encoding=base64").sse().await;
        assert_eq!(sse.headers()["stream-sse-data-encoding"], "base64");
        let encoded = sse.next_data().await.0.data.replace('\n', "");
        assert_eq!(BASE64_STANDARD.decode(encoded).unwrap(), exact.as_bytes());
    }
}

async fn an_unfinished_character_is_held_back_with_its_offset(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("price", TEXT).await;
    let mut sse = stream.sse("-1").await;

    let inside = stream.append(&b"5 \xE2\x82"[..]).await;
    let (data, control) = sse.next_data().await;
    assert_eq!(data.data, "5 ");
    assert!(control.offset() < inside);

    let mut resumed = stream.sse(&control.offset()).await;
    let tail = stream.append(&b"\xAC"[..]).await;
    for reader in [&mut sse, &mut resumed] {
        let (data, control) = reader.next_data().await;
        assert_eq!((data.data.as_str(), control.offset()), ("€", tail.clone()));
    }
}

async fn a_close_releases_an_unfinished_character(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("cut", TEXT).await;
    let sse = stream.sse("-1").await;
    stream.append(&b"5 \xE2\x82"[..]).await;
    let tail = stream.close().await;

    let last = sse.rest().await.pop().unwrap();
    assert!(last.says("streamClosed"), "{last:?}");
    assert_eq!(last.offset(), tail);
    assert_eq!(stream.bytes().await, b"5 \xE2\x82");
}

async fn pages_of_text_end_on_character_boundaries(setup: Setup) {
    let server = Deployment::with_config(setup, "limits.page_bytes = \"1KiB\"").await;
    let stream = server.create("long", TEXT).await;
    let text = "€🌊é".repeat(1000);
    stream.append(text.clone()).await;

    let pages = stream.pages().await;
    assert!(pages.len() > 5);
    assert_eq!(pages.iter().map(|page| page.text()).collect::<String>(), text);
}

async fn events_of_a_long_text_backlog_hold_whole_characters(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("long", TEXT).await;
    let text = "€🌊é".repeat(300_000);
    stream.append(text.clone()).await;
    stream.close().await;

    let events = stream.sse("-1").await.rest().await;
    let data: Vec<_> = events.iter().filter(|event| event.name == "data").map(|event| &*event.data).collect();
    assert!(data.iter().all(|data| data.len() <= 1 << 20));
    assert!(data.concat() == text);
}

async fn an_append_that_closes_sends_its_data_first(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("answer", TEXT).await;
    let mut sse = stream.via(server.node(1)).sse("now").await;
    assert!(sse.expect("control").await.says("upToDate"));

    stream.via(server.node(0)).post("the end").header("stream-closed", true).await.expect(204);
    assert_eq!(sse.expect("data").await.data, "the end");
    assert!(sse.rest().await.pop().unwrap().says("streamClosed"));
}

async fn last_event_id_resumes(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("tokens", TEXT).await;
    let first = stream.append("one").await;
    let (data, control) = stream.sse("-1").await.next_data().await;
    for event in [data, control] {
        // A connection cut inside an event must not have moved the browser's id on.
        assert!(event.raw.trim_end().lines().last().unwrap().starts_with("id:"), "{event:?}");
        assert_eq!(event.id.as_ref(), Some(&first));
    }

    stream.append("two").await;
    let tail = stream.close().await;
    let reconnect = |id: &str| stream.get("offset=-1&live=sse").header("last-event-id", id);
    assert_eq!(reconnect(&first).sse().await.next_data().await.0.data, "two");
    reconnect(&tail).await.expect(204).expect_header("cache-control", "no-store");
    assert!(stream.sse(&tail).await.expect("control").await.says("streamClosed"));
}

#[tokio::test]
async fn recycling_ends_cleanly_right_after_a_control_event() {
    let server =
        Deployment::with_config(Setup::Sqlite, "sse_max_age = \"300ms\"\nsse_keep_alive = \"50ms\"").await;
    let stream = server.create("ticks", TEXT).await;
    stream.append("tick").await;

    let events = stream.sse("-1").await.rest().await;
    let last = events.last().unwrap();
    assert!(last.says("upToDate") && !last.says("streamClosed"), "{last:?}");
}

#[tokio::test]
async fn recycling_is_off_at_zero() {
    let server =
        Deployment::with_config(Setup::Sqlite, "sse_max_age = \"0s\"\nsse_keep_alive = \"50ms\"").await;
    let stream = server.create("quiet", TEXT).await;
    let mut sse = stream.sse("-1").await;
    sse.expect("control").await;
    for _ in 0..10 {
        let comment = within("a comment arrives", sse.try_block()).await.unwrap().expect("the stream ended");
        assert!(comment.raw.starts_with(':'), "{comment:?}");
    }
    stream.append("still here").await;
    assert_eq!(sse.next_data().await.0.data, "still here");
}

#[tokio::test]
async fn by_default_an_idle_reader_hears_something_before_stock_clients_give_up() {
    let server = Deployment::start(Setup::Sqlite).await;
    let stream = server.create("quiet", TEXT).await;
    let mut sse = stream.sse("-1").await;
    sse.expect("control").await;

    let both = async { tokio::join!(stream.long_poll("now"), sse.try_block()) };
    let (poll, comment) = timeout(Duration::from_secs(30), both).await.expect("silent for 30 s");
    poll.expect(204);
    assert!(comment.unwrap().unwrap().raw.starts_with(':'));
}
