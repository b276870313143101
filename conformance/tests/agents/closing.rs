//! `Stream-Close-Reason`.

use serde_json::json;
use tailwater_conformance::{JSON, Reply, Setup};

use crate::kit::{Age, CLOSE, EPHEMERAL, Server, race};

on_sqlite_and_cluster!(
    the_reason_comes_back_wherever_the_close_does,
    live_readers_are_told_the_reason_of_the_first_close,
    a_bad_reason_is_refused_and_closes_nothing,
);

const REASON: &str = "stream-close-reason";

/// Checks every answer that says that this JSON stream, which has data, is closed.
pub async fn assert_closed_for(server: &Server, path: &str, reason: Option<&str>) {
    let stream = server.stream(path, JSON);
    let tail = stream.tail().await;
    let reconnect = stream.get("offset=-1&live=sse").header("last-event-id", &tail);
    for (answer, request, status) in [
        ("HEAD", stream.head(), 200),
        ("a repeated PUT", stream.put().headers(&[CLOSE]), 200),
        ("the last page", stream.get("offset=-1"), 200),
        ("an empty page", stream.get("offset=now"), 200),
        ("a long-poll with data", stream.long_poll("-1"), 200),
        ("a long-poll at the end", stream.long_poll(&tail), 204),
        ("SSE that reconnects", reconnect, 204),
        ("an append", stream.post("0"), 409),
        ("an ephemeral append", stream.post("0").headers(&[EPHEMERAL]), 409),
        ("a producer's append", stream.post("0").producer("late", 0, 0), 409),
        ("another close", stream.post("").headers(&[CLOSE, (REASON, "too late")]), 204),
    ] {
        let reply = request.await;
        let said = (reply.status, reply.header("stream-closed"), reply.header(REASON));
        assert_eq!(said, (status, Some("true"), reason), "{answer} of {path}");
    }
    for offset in ["-1", &tail] {
        let control = stream.sse(offset).await.rest().await.pop().unwrap();
        assert!(control.says("streamClosed"), "{control:?}");
        assert_eq!(control.json().get("closeReason"), reason.map(|it| json!(it)).as_ref(), "{path}");
    }
    let listed = server.listed(path).await;
    assert_eq!((&listed["closed"], listed.get("close_reason")), (&json!(true), Some(&json!(reason))));
}

async fn the_reason_comes_back_wherever_the_close_does(setup: Setup) {
    let mut server = Server::start(setup).await;
    let awkward = r#"arrêté: "429" \ 停止 🛑, 100%"#;
    let closes =
        [("bare", "stopped"), ("data", awkward), ("producer", "done"), ("put", "cached"), ("none", "")];
    for (path, reason) in closes {
        let stream = server.stream(path, JSON);
        if path != "put" {
            stream.put().body("[1, 2]").await.expect(201).expect_no_header(REASON);
        }
        let (close, status) = match path {
            "data" => (stream.post("3"), 204),
            "producer" => (stream.post("3").producer("p", 0, 0), 200),
            "put" => (stream.put().body("[1, 2]"), 201),
            _ => (stream.post(""), 204),
        };
        let closed = close.headers(&[CLOSE, (REASON, reason)]).await.expect(status);
        assert_eq!(closed.header(REASON).unwrap_or_default(), reason);
    }

    for age in Age::ALL {
        server.age_to(age).await;
        for (path, reason) in closes {
            server.assert_ages(path, &[age]).await;
            assert_closed_for(&server, path, Some(reason).filter(|it| !it.is_empty())).await;
        }
        let stream = server.stream("producer", JSON);
        stream
            .post("3")
            .producer("p", 0, 0)
            .headers(&[CLOSE])
            .await
            .expect(204)
            .expect_header(REASON, "done");
        stream.get("offset=-1&limit=1").await.expect(200).expect_no_header(REASON);
    }

    let stream = server.stream("bare", JSON);
    let fork = server.fork("fork", "bare", &stream.tail().await).await;
    fork.close().await;
    fork.head().await.expect_header("stream-closed", "true").expect_no_header(REASON);
    let stream = server.stream("data", JSON);
    stream.delete().await.expect(204);
    stream.put().headers(&[CLOSE]).body("1").await.expect(201);
    assert_closed_for(&server, "data", None).await;
}

async fn live_readers_are_told_the_reason_of_the_first_close(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("answer", JSON).await;
    let tail = stream.append("1").await;
    let readers = [stream.sse(&tail).await, stream.sse(&tail).await];
    let long_polls =
        [server.waiting(stream.long_poll(&tail)).await, server.waiting(stream.long_poll(&tail)).await];

    let closes = race((0..8).map(|racer| stream.post("").headers(&[CLOSE]).header(REASON, racer))).await;
    let first = closes[0].header(REASON).unwrap().to_owned();
    let is_told = |reply: Reply| reply.expect(204).expect_header(REASON, &first);
    for close in closes {
        is_told(close);
    }
    for long_poll in long_polls {
        is_told(long_poll.await);
    }
    for reader in readers {
        assert_eq!(reader.rest().await.pop().unwrap().json()["closeReason"], first);
    }
}

async fn a_bad_reason_is_refused_and_closes_nothing(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, new) = (server.create("answer", JSON).await, server.stream("new", JSON));
    let too_long = "x".repeat(1025);
    let bad = [&[CLOSE, (REASON, "a\tb")][..], &[CLOSE, (REASON, "a\u{85}b")], &[CLOSE, (REASON, &too_long)]];
    for headers in bad.into_iter().chain([&[(REASON, "without a close")][..]]) {
        stream.post("1").headers(headers).await.expect_error(400, "INVALID_HEADER");
        new.put().headers(headers).await.expect_error(400, "INVALID_HEADER");
    }
    let latin_1 = stream.post("").headers(&[CLOSE]).raw_header(REASON, b"arr\xEAt");
    latin_1.await.expect_error(400, "INVALID_HEADER");
    new.head().await.expect(404);

    stream.post("2").headers(&[CLOSE, (REASON, &too_long[1..])]).await.expect(204);
    assert_eq!(stream.messages().await, [2]);
    assert_closed_for(&server, "answer", Some(&too_long[1..])).await;
}
