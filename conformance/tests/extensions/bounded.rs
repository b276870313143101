//! `limit`, `max-bytes` and `last`, in every read mode.

use serde_json::{Value, json};
use tailwater_conformance::{BINARY, Deployment, JSON, Setup, Stream, TEXT, on_each_setup, on_each_store};

on_each_setup!(
    pages_of_messages_are_bounded,
    pages_of_bytes_are_bounded,
    last_starts_before_the_tail,
    live_readers_keep_their_bounds,
);
on_each_store!(ephemeral_messages_count_for_limit_but_not_for_last, bad_bounds_are_refused);

const MODES: [&str; 3] = ["", "live=long-poll", "live=sse"];

/// The bodies or data events of a closed stream, from `start` to its end.
async fn pages(stream: &Stream, mode: &str, start: &str, bounds: &str) -> Vec<Vec<u8>> {
    if mode == "live=sse" {
        let events = stream.get(&format!("{mode}&{start}&{bounds}")).sse().await.rest().await;
        assert!(events.last().unwrap().says("streamClosed"));
        return events
            .into_iter()
            .filter(|event| event.name == "data")
            .map(|event| event.data.into())
            .collect();
    }
    let (mut pages, mut start) = (Vec::new(), start.to_owned());
    loop {
        let reply = stream.get(&format!("{mode}&{start}&{bounds}")).await;
        assert!(matches!(reply.status, 200 | 204), "{reply:?}");
        let is_last = reply.header("stream-closed").is_some();
        assert_eq!(reply.header("stream-up-to-date").is_some(), is_last, "{reply:?}");
        if !matches!(&reply.body[..], b"" | b"[]") {
            pages.push(reply.body.to_vec());
        }
        if is_last {
            return pages;
        }
        let next = format!("offset={}", reply.offset());
        assert_ne!(std::mem::replace(&mut start, next), start, "a page is no step forward");
    }
}

fn messages(page: impl AsRef<[u8]>) -> Vec<Value> {
    serde_json::from_slice(page.as_ref()).unwrap()
}

/// Messages of very uneven sizes, in a closed fork that inherits the first half.
async fn uneven(server: &Deployment) -> (Stream, Vec<Value>) {
    let size = |n: usize| if n % 17 == 5 { 20_000 } else { n * n % 700 };
    let sent: Vec<_> = (0..60).map(|n| json!([n, "x".repeat(size(n))])).collect();
    let source = server.node(0).create("source", JSON).await;
    let fork = server.node(0).stream("fork", JSON);
    for (index, batch) in sent.chunks(10).enumerate() {
        if index == 3 {
            fork.put().header("stream-forked-from", source.path()).await.expect(201);
            source.append("\"not inherited\"").await;
        }
        if index < 3 { &source } else { &fork }.append(json!(batch).to_string()).await;
    }
    fork.close().await;
    (fork.via(server.node(1)), sent)
}

async fn pages_of_messages_are_bounded(setup: Setup) {
    let server = Deployment::start(setup).await;
    let (stream, sent) = uneven(&server).await;
    for mode in MODES {
        for limit in [1, 7, 60, 61] {
            let pages = pages(&stream, mode, "offset=-1", &format!("limit={limit}")).await;
            assert!(pages.iter().map(messages).eq(sent.chunks(limit)), "{mode} limit={limit}");
        }
        for (max_bytes, limit) in [(1, 99), (1000, 99), (21_000, 4), (45_000, 99)] {
            let pages =
                pages(&stream, mode, "offset=-1", &format!("max-bytes={max_bytes}&limit={limit}")).await;
            assert_eq!(pages.iter().flat_map(messages).collect::<Vec<_>>(), sent);
            let mut taken = 0;
            for page in pages {
                let count = messages(&page).len();
                assert!(count == 1 || (page.len() <= max_bytes && count <= limit), "{mode} {max_bytes}");
                taken += count;
                let has_room =
                    |next: &Value| count < limit && page.len() + next.to_string().len() < max_bytes;
                assert!(!sent.get(taken).is_some_and(has_room), "{mode} {max_bytes}: a page ends early");
            }
        }
    }
}

async fn pages_of_bytes_are_bounded(setup: Setup) {
    let server = Deployment::start(setup).await;
    for (name, content_type) in [("text", TEXT), ("binary", BINARY)] {
        let stream = server.node(0).create(name, content_type).await;
        stream.append("ab€").await;
        stream.append("😀cdefg").await;
        stream.close().await;
    }
    let (text, binary) = (server.node(1).stream("text", TEXT), server.node(1).stream("binary", BINARY));
    for mode in MODES {
        let cut = async |bounds| pages(&text, mode, "offset=-1", bounds).await;
        assert_eq!(cut("max-bytes=4").await, ["ab", "€", "😀", "cdef", "g"].map(str::as_bytes), "{mode}");
        assert_eq!(
            cut("max-bytes=1").await,
            ["a", "b", "€", "😀", "c", "d", "e", "f", "g"].map(str::as_bytes)
        );
    }
    for mode in &MODES[..2] {
        let pages = pages(&binary, mode, "offset=-1", "max-bytes=4").await;
        assert!(pages.iter().eq("ab€😀cdefg".as_bytes().chunks(4)), "{mode} {pages:?}");
    }
    let events = pages(&binary, "live=sse", "offset=-1", "max-bytes=6").await;
    assert_eq!(events, ["YWLigqzw", "n5iAY2Rl", "Zmc="].map(str::as_bytes));
}

async fn last_starts_before_the_tail(setup: Setup) {
    let server = Deployment::start(setup).await;
    let (stream, sent) = uneven(&server).await;
    for mode in MODES {
        let counts: Vec<usize> =
            if mode.is_empty() { (0..62).collect() } else { vec![0, 1, 30, 31, 1 << 50] };
        for last in counts {
            let pages = pages(&stream, mode, &format!("last={last}"), "limit=25").await;
            assert!(
                pages.iter().map(messages).eq(sent[60 - last.min(60)..].chunks(25)),
                "{mode} last={last}"
            );
        }
    }
    stream.get("last=5&limit=1").await.expect_header("cache-control", "no-store");
}

async fn live_readers_keep_their_bounds(setup: Setup) {
    let server = Deployment::start(setup).await;
    let writer = server.node(0).create("feed", JSON).await;
    let reader = writer.via(server.node(1));
    assert_eq!(reader.get("last=3").await.expect(200).text(), "[]");
    let tail = writer.append("[1,2,3]").await;

    // Readers at one place share pages, which must not lift the bounds of any of them.
    let mut whole = reader.get("live=sse&last=0").sse().await;
    let mut pairs = reader.get("live=sse&last=1&limit=2").sse().await;
    let mut small = reader.get("live=sse&offset=now&max-bytes=7").sse().await;
    let poll = tokio::spawn(reader.get(&format!("live=long-poll&offset={tail}&limit=1")).into_future());
    let (_, control) = pairs.next_data().await;
    writer.append("[4,5,6,7]").await;

    assert_eq!(whole.next_data().await.0.data, "[4,5,6,7]");
    assert_eq!(poll.await.unwrap().text(), "[4]");
    for (sse, wanted) in [(&mut pairs, ["[4,5]", "[6,7]"]), (&mut small, ["[4,5,6]", "[7]"])] {
        assert_eq!([sse.next_data().await.0.data, sse.next_data().await.0.data], wanted);
    }
    // A browser reconnects with the same URL.
    let mut again = reader.get("live=sse&last=1").header("last-event-id", control.offset()).sse().await;
    assert_eq!(again.next_data().await.0.data, "[4,5,6,7]");
}

async fn ephemeral_messages_count_for_limit_but_not_for_last(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("chat", JSON).await;
    for (durable, ephemeral) in [("[1,2]", "[-1,-2]"), ("3", "-3")] {
        stream.append(durable).await;
        stream.post(ephemeral).header("stream-durability", "ephemeral").await.expect(204);
    }
    stream.close().await;
    for mode in MODES {
        let threes = pages(&stream, mode, "offset=-1", "limit=3").await;
        assert_eq!(threes, ["[1,2,-1]", "[-2,3,-3]"].map(str::as_bytes), "{mode}");
        assert_eq!(pages(&stream, mode, "last=1", "").await, [b"[3,-3]"], "{mode}");
        assert_eq!(pages(&stream, mode, "last=2", "").await, [b"[2,-1,-2,3,-3]"], "{mode}");
    }
    assert_eq!(stream.get("last=1").await.header("stream-gap"), None);
}

async fn bad_bounds_are_refused(setup: Setup) {
    let server = Deployment::start(setup).await;
    let (json, text) = (server.create("json", JSON).await, server.create("text", TEXT).await);
    for mode in MODES {
        for query in ["limit=0", "limit=1.5", "limit=", "max-bytes=0", "max-bytes=1&max-bytes=2", "last=1"] {
            json.get(&format!("{mode}&offset=-1&{query}")).await.expect_error(400, "INVALID_QUERY");
        }
        json.get(&format!("{mode}&last=-1")).await.expect_error(400, "INVALID_QUERY");
        for query in ["offset=-1&limit=1", "last=1"] {
            text.get(&format!("{mode}&{query}")).await.expect_error(400, "INVALID_QUERY");
        }
    }
}
