//! Streams that the server closes once their writer has gone quiet.
//!
//! Only the earliest time of a close is checked, which no slowness of the machine can upset.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;
use tailwater_conformance::{JSON, Node, Setup, eventually};

use crate::closing::assert_closed_for;
use crate::kit::{Age, Alternating, CREATE, EPHEMERAL, Server, messages_in};

on_sqlite_and_cluster!(
    a_quiet_stream_is_closed_and_keeps_its_data_at_every_age,
    appends_of_both_kinds_keep_it_open,
    readers_and_repeats_do_not_keep_it_open,
    it_is_closed_after_the_death_of_the_node_that_created_it,
    a_writer_gets_its_idle_time_again_after_an_outage,
    the_setting_is_fixed_at_creation,
);

const IDLE_CLOSE: &str = "stream-idle-close";
const IDLE: Duration = Duration::from_secs(2);

async fn is_closed(stream: &Alternating) -> bool {
    stream.head().await.expect(200).header("stream-closed").is_some()
}

async fn until_closed(stream: &Alternating) {
    eventually("the stream is closed", async || is_closed(stream).await).await;
}

async fn a_quiet_stream_is_closed_and_keeps_its_data_at_every_age(setup: Setup) {
    join_all(Age::ALL.map(async |age| {
        let mut server = Server::with(setup, age, Node::builder()).await;
        let [patient, answer, ruled, empty] =
            ["patient", "answer", "idle/answer", "idle/empty"].map(|path| server.stream(path, JSON));
        patient.put().header(IDLE_CLOSE, 3600).body("1").await.expect(201);
        ruled.put().body("1").await.expect(201).expect_header(IDLE_CLOSE, "1");
        empty.put().await.expect(201);
        let sent = Instant::now();
        let tail = answer.put().header(IDLE_CLOSE, IDLE.as_secs()).body("[1, 2]").await.expect(201).offset();

        let (reader, long_poll) = tokio::join!(answer.sse("-1"), answer.long_poll(&tail).into_future());
        assert!(sent.elapsed() >= IDLE);
        assert_eq!(long_poll.expect(204).expect_header("stream-close-reason", "idle").offset(), tail);
        let events = reader.rest().await;
        assert_eq!(messages_in(&events), [1, 2]);
        assert_eq!(events.last().unwrap().json()["closeReason"], "idle");
        until_closed(&ruled).await;
        until_closed(&empty).await;

        server.age_to(age).await;
        for path in ["answer", "idle/answer"] {
            server.assert_ages(path, &[age]).await;
            assert_closed_for(&server, path, Some("idle")).await;
        }
        assert_eq!(answer.messages().await, [1, 2]);
        patient.append("2").await;
    }))
    .await;
}

async fn appends_of_both_kinds_keep_it_open(setup: Setup) {
    // Packing removes the rows that tell of the last append.
    let server = Server::with(setup, Age::Archived, Node::builder()).await;
    join_all(["durable", "ephemeral"].map(async |mode| {
        let (stream, quiet) = (server.stream(mode, JSON), server.stream(&format!("{mode}-quiet"), JSON));
        let mut last_sent = Instant::now();
        stream.put().header(IDLE_CLOSE, IDLE.as_secs()).await.expect(201);
        quiet.put().header(IDLE_CLOSE, IDLE.as_secs() + 1).await.expect(201);
        eventually("a quiet stream with more time is closed", async || {
            let sent = Instant::now();
            let heartbeat = stream.post("0").header("stream-durability", mode).await;
            // A machine that stalls for long enough has the stream rightly closed.
            if heartbeat.status == 409 {
                return true;
            }
            heartbeat.expect(204);
            last_sent = sent;
            is_closed(&quiet).await
        })
        .await;
        until_closed(&stream).await;
        assert!(last_sent.elapsed() >= IDLE, "{mode}: closed {:?} after an append", last_sent.elapsed());
    }))
    .await;
}

async fn readers_and_repeats_do_not_keep_it_open(setup: Setup) {
    let server = Server::start(setup).await;
    let by_producer = [("producer-id", "p"), ("producer-epoch", "0"), ("producer-seq", "0")];
    let by_key = [("idempotency-key", "k")];
    join_all([("producer", &by_producer[..]), ("key", &by_key)].map(async |(path, identity)| {
        let stream = server.stream(path, JSON);
        let append =
            || stream.post("1").headers(identity).headers(&[CREATE]).header(IDLE_CLOSE, IDLE.as_secs());
        assert!(append().await.status < 300);
        let reader = stream.sse("-1").await;
        eventually("the stream is closed", async || {
            assert!(matches!(append().await.status, 204 | 409));
            assert!(matches!(stream.post("2").header("if-match", "-1").await.status, 409 | 412));
            assert!(matches!(stream.put().await.status, 200 | 409));
            stream.get("offset=-1").await.expect(200).header("stream-closed").is_some()
        })
        .await;
        assert_eq!(messages_in(&reader.rest().await), [1]);
    }))
    .await;
}

async fn it_is_closed_after_the_death_of_the_node_that_created_it(setup: Setup) {
    let mut server = Server::start(setup).await;
    let put = server.node(0).stream("answer", JSON).put();
    put.header(IDLE_CLOSE, IDLE.as_secs()).body("1").await.expect(201);
    let nodes = &mut server.deployment.nodes;
    nodes[0].kill().await;
    match setup {
        Setup::Sqlite => nodes[0].restart().await,
        _ => drop(nodes.remove(0)),
    }
    until_closed(&server.stream("answer", JSON)).await;
    assert_closed_for(&server, "answer", Some("idle")).await;
}

async fn a_writer_gets_its_idle_time_again_after_an_outage(setup: Setup) {
    let mut server = Server::start(setup).await;
    // SQL makes it overdue while no node runs, so it cannot have been closed before.
    server.stream("s", JSON).put().header(IDLE_CLOSE, 3600).await.expect(201);
    join_all(server.deployment.nodes.iter_mut().map(Node::kill)).await;
    let overdue = format!("UPDATE tailwater.streams SET idle_close = {}, appended_at = 1", IDLE.as_secs());
    server.execute(&format!("{overdue}; UPDATE tailwater.work SET due_at = 1")).await;
    let back = Instant::now();
    join_all(server.deployment.nodes.iter_mut().map(Node::restart)).await;
    until_closed(&server.stream("s", JSON)).await;
    assert!(back.elapsed() >= IDLE);
}

async fn the_setting_is_fixed_at_creation(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, plain) = (server.stream("answer", JSON), server.create("plain", JSON).await);
    for bad in ["0", "-1", "1.5", "30s", "+5", "18446744073709551615"] {
        let refused = stream.put().header(IDLE_CLOSE, bad).await;
        assert_eq!((refused.status, &*refused.error().0), (400, "INVALID_HEADER"), "{bad}");
    }
    let tail =
        stream.put().header(IDLE_CLOSE, 3600).await.expect(201).expect_header(IDLE_CLOSE, "3600").offset();
    stream.post("1").headers(&[EPHEMERAL, CREATE, (IDLE_CLOSE, "1")]).await.expect(204);
    for request in [stream.head(), stream.put(), stream.put().header(IDLE_CLOSE, 3600)] {
        request.await.expect(200).expect_header(IDLE_CLOSE, "3600");
    }
    for other in [&stream, &plain] {
        other.put().header(IDLE_CLOSE, 60).await.expect_error(409, "STREAM_EXISTS");
    }
    server.fork("fork", "answer", &tail).await.head().await.expect(200).expect_no_header(IDLE_CLOSE);
    server.stream("idle/own", JSON).put().header(IDLE_CLOSE, 600).await.expect(201);
    for (path, seconds) in [("answer", json!(3600)), ("idle/own", json!(600)), ("fork", json!(null))] {
        assert_eq!(server.listed(path).await.get("idle_close_seconds"), Some(&seconds), "{path}");
    }

    let refusal = Node::builder().config("[[streams.rules]]\nglob = '**'\nidle_close = '0s'").refusal().await;
    assert!(refusal.contains("idle_close"), "{refusal}");
}
