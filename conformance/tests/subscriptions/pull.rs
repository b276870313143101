//! Pull-wake: events, claims, acks and leases.

use futures_util::future::join_all;
use serde_json::json;
use tailwater_conformance::{Deployment, JSON, Setup, eventually, on_each_setup, on_each_store};

use crate::kit::{
    LONG, SHORT, Subscription, ack, cursor, done, pull_wake, start, subscribe_to_pull, wake_event,
};

on_each_setup!(one_worker_wins_each_wake, a_lease_that_runs_out_fences_its_holder);
on_each_store!(
    acks_move_cursors_forward_and_to_real_places_only,
    ephemeral_and_inherited_data_is_not_work,
    a_new_life_of_a_stream_is_read_from_its_start,
    a_cursor_that_retention_overtakes_moves_to_the_new_start,
    a_missing_wake_stream_is_reported_and_retried,
);

async fn one_worker_wins_each_wake(setup: Setup) {
    let server = start(setup).await;
    let (subscription, wakes) = subscribe_to_pull(&server, LONG).await;
    let stream = server.create("events/a", JSON).await;
    stream.append("0").await;
    for generation in 1..=5 {
        let event = wake_event(&wakes, generation).await;
        assert_eq!([&event["type"], &event["subscription_id"], &event["stream"]], ["wake", "s", "events/a"]);
        let claims = join_all((0..8).map(|_| subscription.try_claim().into_future())).await;
        let (won, lost): (Vec<_>, Vec<_>) = claims.into_iter().partition(|reply| reply.status == 200);
        assert_eq!(won.len(), 1);
        for reply in lost {
            let error = &reply.expect_error(409, "ALREADY_CLAIMED").json()["error"];
            assert_eq!(
                (&error["current_holder"], &error["generation"]),
                (&json!("tester"), &json!(generation))
            );
        }
        let wake = won[0].json();
        if generation % 2 == 0 {
            subscription.report("release", &wake, json!({})).await.expect(204);
        } else {
            stream.via(server.node(0)).append("1").await;
            let reply = subscription.via(server.node(1)).report("ack", &wake, done(&wake)).await;
            assert_eq!(reply.expect(200).json(), json!({ "ok": true, "next_wake": true }));
        }
        subscription.report("release", &wake, json!({})).await.expect_error(409, "FENCED");
    }
}

async fn a_lease_that_runs_out_fences_its_holder(setup: Setup) {
    let server = start(setup).await;
    let (subscription, wakes) = subscribe_to_pull(&server, SHORT).await;
    server.create("events/a", JSON).await.append("1").await;
    let stale = subscription.claim().await;
    wake_event(&wakes, 2).await;
    subscription.report("ack", &stale, done(&stale)).await.expect_error(409, "FENCED");
    let fresh = subscription.claim().await;
    subscription.report("ack", &stale, done(&stale)).await.expect_error(409, "FENCED");
    assert_eq!(fresh["streams"], stale["streams"]);
    assert_eq!(subscription.acked("events/a").await, stale["streams"][0]["acked_offset"]);
}

async fn acks_move_cursors_forward_and_to_real_places_only(setup: Setup) {
    let server = start(setup).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let stream = server.create("events/a", JSON).await;
    let (first, second) = (stream.append("111").await, stream.append("222").await);
    let tail = stream.append("333").await;
    let wake = subscription.claim().await;
    for offset in [&second, &first, "-1"] {
        subscription.report("ack", &wake, ack("events/a", offset)).await.expect(200);
    }
    let at = |position: u64| format!("{position:016}{}", &tail[16..]);
    for offset in [&at(9), &at(99), "now", "x"] {
        subscription.report("ack", &wake, ack("events/a", offset)).await.expect_error(400, "INVALID_OFFSET");
    }
    let acks = json!([{ "stream": "events/a", "offset": tail }, { "stream": "wake", "offset": tail }]);
    let mixed = subscription.report("ack", &wake, json!({ "acks": acks, "done": true }));
    mixed.await.expect_error(409, "STREAM_NOT_LINKED");
    subscription.report("callback", &wake, done(&wake)).await.expect_error(400, "INVALID_REQUEST");
    assert_eq!(subscription.acked("events/a").await, second);
    assert_eq!(subscription.get().await["holder"], "tester");
}

async fn ephemeral_and_inherited_data_is_not_work(setup: Setup) {
    let server = start(setup).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let source = server.create("source", JSON).await;
    source.append("1").await;
    let fork = server.stream("events/fork", JSON);
    fork.put().header("stream-forked-from", source.path()).await.expect(201);
    let stream = server.create("events/a", JSON).await;
    stream.post("1").header("stream-durability", "ephemeral").await.expect(204);
    stream.close().await;
    subscription.try_claim().await.expect_error(409, "NO_PENDING_WORK");

    fork.append("2").await;
    let wake = subscription.claim().await;
    let from = cursor(&wake, "events/fork")["acked_offset"].as_str().unwrap();
    assert_eq!(fork.get(&format!("offset={from}")).await.expect(200).messages(), [2]);
}

async fn a_new_life_of_a_stream_is_read_from_its_start(setup: Setup) {
    let server = start(setup).await;
    let stream = server.create("events/a", JSON).await;
    stream.append("[1,2,3]").await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    stream.append("4").await;
    let wake = subscription.claim().await;
    stream.delete().await.expect(204);
    stream.put().body("5").await.expect(201);
    assert_eq!(subscription.report("ack", &wake, done(&wake)).await.expect(200).json()["next_wake"], true);

    let wake = subscription.claim().await;
    let from = wake["streams"][0]["acked_offset"].as_str().unwrap();
    assert_eq!(stream.get(&format!("offset={from}")).await.expect(200).messages(), [5]);
}

async fn a_cursor_that_retention_overtakes_moves_to_the_new_start(setup: Setup) {
    let rules = r#"streams.rules = [{ glob = "events/*", retention = { max_bytes = 8 } }]"#;
    let server = Deployment::with_config(setup, rules).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let stream = server.create("events/a", JSON).await;
    let trimmed = stream.append("100").await;
    let wake = subscription.claim().await;
    for message in ["101", "102", "103", "104"] {
        stream.append(message).await;
    }
    let read = async |offset: &str| stream.get(&format!("offset={offset}")).await;
    eventually("retention has trimmed all it will", async || read("-1").await.messages() == [103, 104]).await;
    read(&trimmed).await.expect_error(410, "OFFSET_TRIMMED");
    assert_eq!(subscription.report("ack", &wake, done(&wake)).await.expect(200).json()["next_wake"], true);

    let wake = subscription.claim().await;
    assert_eq!(read(wake["streams"][0]["acked_offset"].as_str().unwrap()).await.messages(), [103, 104]);
}

async fn a_missing_wake_stream_is_reported_and_retried(setup: Setup) {
    let server = start(setup).await;
    let subscription = Subscription::at(&server, "s");
    subscription.put(&pull_wake(LONG)).await.expect(201);
    server.create("events/a", JSON).await.append("1").await;
    let state = subscription.until("the wake has failed", |state| state["status"] == "failed").await;
    assert!(state["last_error"].as_str().unwrap().contains("wake stream"), "{state}");
    assert_eq!(wake_event(&server.create("wake", JSON).await, 1).await["generation"], 1);
    subscription.until("it has recovered", |state| state["status"] == "active").await;
}
