//! Webhooks: signatures, callbacks, retries and keys.

use http::{Method, StatusCode};
use serde_json::{Value, json};
use tailwater_conformance::{Deployment, Endpoint, JSON, Setup, on_each_setup, on_each_store};
use tailwater_producer::{Client, ErrorKind};

use crate::kit::{LONG, Receiver, SHORT, Subscription, ack, done, start};

on_each_setup!(done_acknowledges_what_the_wake_listed, every_node_follows_a_rotation);
on_each_store!(a_callback_works_on_after_the_answer, failures_are_retried_as_new_generations);

async fn done_acknowledges_what_the_wake_listed(setup: Setup) {
    let server = start(setup).await;
    let (subscription, mut receiver) = Receiver::subscribed(&server, LONG).await;
    let stream = server.create("events/a", JSON).await;
    let first = stream.append("1").await;
    let call = receiver.next().await;
    let keys = Client::new(server.url()).unwrap().webhook_keys().await.unwrap();
    keys.verify(&call.signature, &call.body).unwrap();
    assert_eq!(keys.verify(&call.signature, "{}").unwrap_err().kind(), ErrorKind::BadSignature);

    let second = stream.append("2").await;
    let old = call.done();
    let new = receiver.next().await.done();
    assert_eq!([&old["generation"], &new["generation"]], [1, 2]);
    assert_eq!([&new["streams"][0]["acked_offset"], &new["streams"][0]["tail_offset"]], [&first, &second]);
    subscription.caught_up().await;
    assert!(receiver.is_quiet());
}

async fn a_callback_works_on_after_the_answer(setup: Setup) {
    let server = start(setup).await;
    let (subscription, mut receiver) = Receiver::subscribed(&server, LONG).await;
    let tail = server.create("events/a", JSON).await.append("1").await;
    let wake = receiver.next().await.answer(StatusCode::ACCEPTED);
    assert_eq!(wake["callback_url"], format!("{}/v1/stream/__ds/subscriptions/s/callback", server.url()));
    subscription.until("the answer is recorded", |state| state["holder"] == "webhook").await;
    subscription.try_claim().await.expect_error(400, "INVALID_REQUEST");
    subscription.report("callback", &wake, ack("events/a", &tail)).await.expect(200);
    assert_eq!(subscription.acked("events/a").await, tail);
    subscription.report("callback", &wake, json!({ "done": true })).await.expect(200);
    subscription.report("callback", &wake, json!({})).await.expect_error(409, "FENCED");
}

async fn failures_are_retried_as_new_generations(setup: Setup) {
    let server = start(setup).await;
    let (subscription, mut receiver) = Receiver::subscribed(&server, LONG).await;
    let elsewhere = Receiver::start().await;
    server.create("events/a", JSON).await.append("1").await;

    let first =
        receiver.next().await.answer((StatusCode::TEMPORARY_REDIRECT, [("location", elsewhere.url.clone())]));
    let call = receiver.next().await;
    let state = subscription.get().await;
    assert_eq!(
        [&state["status"], &state["last_error"]],
        ["failed", "the receiver answered 307 Temporary Redirect"]
    );
    subscription.report("callback", &first, done(&first)).await.expect_error(409, "FENCED");

    call.answer(format!(r#"{{"done":true}}{}"#, " ".repeat(64 << 10)));
    let call = receiver.next().await;
    assert!(subscription.get().await["last_error"].as_str().unwrap().contains("65536 bytes"));
    assert_eq!(call.done()["generation"], 3);
    subscription.caught_up().await;
    assert_eq!(subscription.get().await["status"], "active");
    assert!(elsewhere.is_quiet());
}

#[tokio::test]
async fn a_receiver_that_never_answers_or_never_calls_back_is_called_again() {
    let server = start(Setup::Sqlite).await;
    let (_, mut receiver) = Receiver::subscribed(&server, SHORT).await;
    server.create("events/a", JSON).await.append("1").await;
    let unanswered = receiver.next().await;
    receiver.next().await.answer(StatusCode::OK);
    let third = receiver.next().await;
    assert_eq!(third.wake["streams"], unanswered.wake["streams"]);
}

#[tokio::test]
async fn a_slow_receiver_with_many_subscriptions_delays_no_other() {
    let server = start(Setup::Sqlite).await;
    let mut slow = Receiver::start().await;
    for number in 0..300 {
        Subscription::at(&server, &number.to_string()).put(&slow.definition(LONG)).await.expect(201);
    }
    let (_, mut quick) = Receiver::subscribed(&server, LONG).await;
    let stream = server.create("events/a", JSON).await;
    stream.append("1").await;
    let mut held = Vec::new();
    while held.len() < 256 {
        held.push(slow.next().await);
    }
    for _ in 0..3 {
        quick.next().await.done();
        stream.append("2").await;
    }
    assert!(slow.is_quiet());
    held.pop().unwrap().done();
    slow.next().await;
}

#[tokio::test]
async fn a_loopback_receiver_needs_the_flag_when_registered_and_when_called() {
    let receiver = Receiver::start().await;
    let mut server = Deployment::with_config(Setup::Sqlite, "allow_loopback_webhooks = true").await;
    let subscription = Subscription::at(&server, "s");
    subscription.put(&receiver.definition(LONG)).await.expect(201);

    server.nodes[0].stop().await;
    server.nodes[0].set_config("");
    server.nodes[0].restart().await;
    Subscription::at(&server, "t")
        .put(&receiver.definition(LONG))
        .await
        .expect_error(400, "WEBHOOK_URL_REJECTED");
    server.create("events/a", JSON).await.append("1").await;
    let state =
        subscription.via(&server).until("the wake has failed", |state| state["status"] == "failed").await;
    assert!(state["last_error"].as_str().unwrap().contains("--allow-loopback-webhooks"), "{state}");
    assert!(receiver.is_quiet());
}

#[tokio::test]
async fn a_receiver_is_reached_by_name_and_past_a_proxy_setting() {
    let (mut receiver, proxy) = (Receiver::start().await, Receiver::start().await);
    let node = crate::kit::node().env("http_proxy", &proxy.url).env("no_proxy", "").env("NO_PROXY", "");
    let server = Deployment::with_nodes(Setup::Sqlite, node).await;
    receiver.url = receiver.url.replace("127.0.0.1", "localhost");
    Subscription::at(&server, "s").put(&receiver.definition(LONG)).await.expect(201);
    server.create("events/a", JSON).await.append("1").await;
    receiver.next().await.done();
    assert!(proxy.is_quiet());
}

async fn key_ids(server: &Endpoint) -> Vec<Value> {
    let reply = server.get("/v1/stream/__ds/jwks.json").await.expect(200);
    let reply = reply.expect_header("content-type", "application/jwk-set+json");
    reply.json()["keys"].as_array().unwrap().iter().map(|key| key["kid"].clone()).collect()
}

async fn every_node_follows_a_rotation(setup: Setup) {
    let mut server = start(setup).await;
    let (first, same) = tokio::join!(key_ids(server.node(0)), key_ids(server.node(1)));
    assert!(first.len() == 1 && first == same);
    server.nodes[0].kill().await;
    server.nodes[0].restart().await;

    let (subscription, mut receiver) = Receiver::subscribed(server.node(1), LONG).await;
    let stream = server.node(1).create("events/a", JSON).await;
    let rotate =
        |body: &'static str| server.node(0).request(Method::POST, "/v1/stream/__ds/keys/rotate").body(body);
    let mut signer = async || {
        stream.append("1").await;
        let call = receiver.next().await;
        let id = json!(call.signature.split(',').find_map(|part| part.strip_prefix("kid=")));
        call.done();
        subscription.caught_up().await;
        id
    };

    let second = rotate("").await.expect(200).json()["kid"].clone();
    assert_eq!(key_ids(server.node(1)).await, [first[0].clone(), second]);
    assert_eq!(signer().await, first[0]);

    rotate(r#"{"revok":true}"#).await.expect_error(400, "INVALID_REQUEST");
    let third = rotate(r#"{"revoke":true}"#).await.expect(200).json()["kid"].clone();
    assert_eq!(signer().await, third);
    assert_eq!(key_ids(server.node(1)).await, [third]);
    assert_eq!(server.rows("signing_keys").await, 1);
}

#[tokio::test]
async fn heartbeats_keep_a_delivery_open_until_it_is_answered() {
    let server = start(Setup::Sqlite).await;
    let (subscription, mut receiver) = Receiver::subscribed(&server, 3000).await;
    server.create("events/a", JSON).await.append("1").await;
    let call = receiver.next().await;
    // What is tested is that more than one lease passes.
    for _ in 0..16 {
        subscription.report("callback", &call.wake, serde_json::json!({})).await.expect(200);
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
    }
    call.done();
    subscription.caught_up().await;
    assert_eq!(subscription.get().await["generation"], 1);
}
