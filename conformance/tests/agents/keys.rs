//! `Idempotency-Key`.

use std::time::{Duration, Instant};

use serde_json::json;
use tailwater_conformance::{JSON, Reply, Request, Setup, Stream, eventually};

use crate::kit::{CLOSE, EPHEMERAL, Server, TRIM_ALL, race};
use crate::samples::{MESSAGES, assert_messages, body, samples};

on_sqlite_and_cluster!(
    a_repeat_gets_the_first_answer_whatever_has_happened_since,
    concurrent_repeats_are_stored_once,
    another_request_under_the_same_key_conflicts,
    a_refused_request_does_not_use_up_its_key,
    a_key_belongs_to_one_stream,
    keys_expire_and_are_freed,
);

const REPLAYED: &str = "idempotent-replayed";
const TABLE: &str = "keys";

fn keyed(stream: &Stream, key: &str, body: &str) -> Request {
    stream.post(body.to_owned()).header("idempotency-key", key)
}

fn is_replayed(reply: &Reply) -> bool {
    reply.header(REPLAYED) == Some("true")
}

async fn a_repeat_gets_the_first_answer_whatever_has_happened_since(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let assert_remembered = async || {
            for (key, first) in [("part-1", 9), ("part-2", 18)] {
                let repeat = keyed(sample, key, &body(first..first + 3)).await.expect(204);
                assert_eq!(repeat.expect_header(REPLAYED, "true").offset(), sample.offsets[first + 3]);
                keyed(sample, key, "1").await.expect_error(409, "IDEMPOTENCY_CONFLICT");
            }
        };
        assert_remembered().await;
        assert_messages(&sample.messages().await, 0..MESSAGES, sample.name);
        sample.post("").headers(&[TRIM_ALL]).await.expect(204);
        assert_remembered().await;
        assert_eq!(sample.close().await, sample.offsets[MESSAGES]);
        assert_remembered().await;
        keyed(sample, "new", "1").await.expect_error(409, "STREAM_CLOSED");
    }
}

async fn concurrent_repeats_are_stored_once(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, mut stored) = (server.create("orders", JSON).await, Vec::new());
    for round in 0..10 {
        // Two keys at once, each with two bodies, and each of those on both nodes.
        let request =
            |racer: usize| (format!("{round}-{}", racer / 8), json!([[round, racer / 8, racer / 2 % 2]]));
        let replies =
            race((0..16).map(request).map(|(key, body)| keyed(&stream, &key, &body.to_string()))).await;
        for racers in [0..8, 8..16] {
            let is_first = |racer: &usize| replies[*racer].status == 204 && !is_replayed(&replies[*racer]);
            let [first] = Vec::from_iter(racers.clone().filter(is_first))[..] else { panic!("{replies:?}") };
            for racer in racers {
                let reply = replies[racer].clone();
                if request(racer) == request(first) {
                    assert_eq!(reply.expect(204).offset(), replies[first].offset());
                } else {
                    reply.expect_error(409, "IDEMPOTENCY_CONFLICT");
                }
            }
            stored.push((replies[first].offset(), request(first).1[0].clone()));
        }
    }
    stored.sort_by_key(|(offset, _)| offset.clone());
    assert_eq!(stream.messages().await, Vec::from_iter(stored.into_iter().map(|(_, message)| message)));
}

async fn another_request_under_the_same_key_conflicts(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("orders", JSON).await;
    let reason = |text| ("stream-close-reason", text);
    keyed(&stream, "plain", "1").await.expect(204).expect_header(REPLAYED, "false");
    for other in [
        keyed(&stream, "plain", "2"),
        keyed(&stream, "plain", "1").headers(&[CLOSE]),
        keyed(&stream, "plain", "1").headers(&[EPHEMERAL]),
        keyed(&stream, "plain", "1").headers(&[TRIM_ALL]),
        keyed(&stream, "plain", "1").producer("p", 0, 0),
    ] {
        other.await.expect_error(409, "IDEMPOTENCY_CONFLICT");
    }

    let requests: [&dyn Fn() -> Request; 3] = [
        &|| keyed(&stream, "producer", "2").producer("p", 0, 0),
        &|| keyed(&stream, "ephemeral", "3").headers(&[EPHEMERAL]),
        &|| keyed(&stream, "close", "4").headers(&[CLOSE, reason("done")]),
    ];
    for request in requests {
        let first = request().await.expect_header(REPLAYED, "false");
        let repeat = request().await.expect(204).expect_header(REPLAYED, "true");
        assert!(first.status < 300, "{first:?}");
        for name in [
            "stream-next-offset",
            "stream-durability",
            "stream-closed",
            "stream-close-reason",
            "producer-seq",
        ] {
            assert_eq!(repeat.header(name), first.header(name), "{name}");
        }
    }
    for other in [
        keyed(&stream, "producer", "2").producer("p", 0, 1),
        keyed(&stream, "close", "4"),
        keyed(&stream, "close", "4").headers(&[CLOSE, reason("failed")]),
    ] {
        other.await.expect_error(409, "IDEMPOTENCY_CONFLICT");
    }
    assert_eq!(stream.messages().await, [1, 2, 3, 4]);
}

async fn a_refused_request_does_not_use_up_its_key(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.stream("orders", JSON);
    keyed(&stream, "k", "0").await.expect(404);
    stream.put().await.expect(201);
    let tail = stream.post("1").header("stream-seq", "b").await.expect(204).offset();
    keyed(&stream, "k", "{").await.expect_error(400, "INVALID_JSON");
    keyed(&stream, "k", "0").header("if-match", "-1").await.expect_error(412, "OFFSET_MISMATCH");
    keyed(&stream, "k", "0").header("stream-seq", "a").await.expect_error(409, "SEQ_CONFLICT");
    keyed(&stream, "k", "0").producer("p", 0, 99).await.expect_error(409, "PRODUCER_SEQ_GAP");
    keyed(&stream, &"k".repeat(1025), "0").await.expect_error(400, "INVALID_HEADER");

    // The repeat meets neither of its conditions any more.
    let guarded = || keyed(&stream, "k", "2").header("if-match", &tail).header("stream-seq", "c");
    guarded().await.expect(204).expect_header(REPLAYED, "false");
    guarded().await.expect(204).expect_header(REPLAYED, "true");
    assert_eq!(stream.messages().await, [1, 2]);
}

async fn a_key_belongs_to_one_stream(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, other) = (server.create("orders", JSON).await, server.create("other", JSON).await);
    let is_stored =
        async |stream: &Stream, key: &str| !is_replayed(&keyed(stream, key, "1").await.expect(204));
    for key in ["k", "K", "clé \"1\"", &"k".repeat(1024)] {
        assert!(is_stored(&stream, key).await && !is_stored(&stream, key).await, "{key}");
    }
    assert!(is_stored(&stream, "").await && is_stored(&stream, "").await);
    assert!(is_stored(&other, "k").await);
    let fork = server.fork("fork", "orders", &stream.tail().await).await;
    assert!(is_stored(&fork, "k").await);

    other.delete().await.expect(204);
    other.put().await.expect(201);
    assert!(is_stored(&other, "k").await);
}

async fn keys_expire_and_are_freed(setup: Setup) {
    let server = Server::start(setup).await;
    let (kept, brief) = (server.create("kept", JSON).await, server.create("brief-keys/a", JSON).await);
    keyed(&kept, "k", "1").await.expect(204);
    let sent = Instant::now();
    for key in ["k", "never repeated"] {
        keyed(&brief, key, "1").await.expect(204);
    }
    eventually("the key has expired", async || keyed(&brief, "k", "2").await.status == 204).await;
    assert!(sent.elapsed() >= Duration::from_secs(1));
    assert_eq!(brief.messages().await, [1, 1, 2]);

    let deleted = server.create("brief-keys/deleted", JSON).await;
    keyed(&deleted, "k", "1").await.expect(204);
    deleted.delete().await.expect(204);
    brief.close().await;
    server.until_rows(TABLE, 1).await;
    keyed(&kept, "k", "1").await.expect(204).expect_header(REPLAYED, "true");
}
