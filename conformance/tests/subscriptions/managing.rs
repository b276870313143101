//! Creating, reading and deleting subscriptions, and which streams belong to them.

use futures_util::{StreamExt, future::join_all, stream};
use http::Method;
use serde_json::{Value, json};
use tailwater_conformance::{JSON, Setup, eventually, on_each_setup, on_each_store};

use crate::kit::{LONG, Subscription, cursor, done, pull_wake, start, subscribe_to_pull};

on_each_setup!(one_of_many_equal_requests_creates);
on_each_store!(
    explicit_links_come_and_go,
    thousands_of_streams_are_backfilled_and_paged,
    deleting_fences_workers_and_leaves_nothing_behind,
    bad_requests_are_refused_with_their_cause,
);

async fn one_of_many_equal_requests_creates(setup: Setup) {
    let server = start(setup).await;
    let subscription = Subscription::at(&server, "a%2Fb%20%E2%82%AC'");
    let mut body =
        json!({ "type": "pull-wake", "wake_stream": "w", "streams": ["b", "a"], "description": "\0'\"" });
    let replies = join_all((0..8).map(|_| subscription.put(&body).into_future())).await;
    let mut statuses: Vec<_> = replies.iter().map(|reply| reply.status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 200, 201]);

    body["streams"] = json!(["a", "b", "a"]);
    body["lease_ttl_ms"] = json!(30_000);
    let state = subscription.put(&body).await.expect(200).json();
    assert_eq!((&state["id"], &state["description"]), (&json!("a/b €'"), &body["description"]));
    let others = json!({ "streams": ["a"], "pattern": "*", "wake_stream": "v", "lease_ttl_ms": 1000, "description": "" });
    for (field, value) in others.as_object().unwrap() {
        let mut other = body.clone();
        other[field] = value.clone();
        subscription.put(&other).await.expect_error(409, "SUBSCRIPTION_EXISTS");
    }
}

async fn explicit_links_come_and_go(setup: Setup) {
    let server = start(setup).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let tail = server.create("old/a%20b", JSON).await.append("1").await;
    server.create("events/a", JSON).await;
    subscription.post("streams", &json!({ "streams": ["old/a b", "later", "events/a"] })).await.expect(204);
    let state = subscription.get().await;
    assert_eq!(cursor(&state, "old/a b")["acked_offset"], tail);
    assert_eq!(cursor(&state, "later")["acked_offset"], "-1");
    assert_eq!(cursor(&state, "events/a")["link_type"], "explicit");
    subscription.try_claim().await.expect_error(409, "NO_PENDING_WORK");

    server.create("later", JSON).await.append("1").await;
    subscription.post("streams", &json!({ "streams": ["later"] })).await.expect(204);
    assert_eq!(cursor(&subscription.claim().await, "later")["has_pending"], true);
    for path in ["old%2Fa%20b", "events/a", "never"] {
        subscription.request(Method::DELETE, &format!("/streams/{path}")).await.expect(204);
    }
    let state = subscription.get().await;
    assert_eq!(cursor(&state, "old/a b"), &Value::Null);
    assert_eq!(cursor(&state, "events/a")["link_type"], "glob");
}

async fn thousands_of_streams_are_backfilled_and_paged(setup: Setup) {
    let server = start(setup).await;
    let mut paths: Vec<_> = (0..2100).map(|number| format!("events/{number}")).collect();
    let others = ["events", "events-x/1", "events/1/deep", "f"].map(String::from);
    let create = async |path: &String| _ = server.stream(path, JSON).put().body("1").await.expect(201);
    stream::iter(paths.iter().chain(&others)).for_each_concurrent(64, create).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    assert_eq!(server.rows("links").await, 2100);

    let (mut listed, mut from) = (Vec::new(), json!(""));
    while let Some(start) = from.as_str() {
        let query: String = url::form_urlencoded::byte_serialize(start.as_bytes()).collect();
        let page = subscription.request(Method::GET, &format!("?from={query}")).await.expect(200).json();
        for cursor in page["streams"].as_array().unwrap() {
            assert_eq!(cursor["acked_offset"], cursor["tail_offset"]);
            listed.push(cursor["path"].as_str().unwrap().to_owned());
        }
        from = page["streams_next"].clone();
    }
    paths.sort_unstable();
    assert_eq!(listed, paths);

    // More than one wake can list, and all beyond what a claim looks at by itself.
    let append = async |path: &String| _ = server.stream(path, JSON).append("2").await;
    stream::iter(&paths[1700..]).for_each_concurrent(64, append).await;
    let mut woken = Vec::new();
    eventually("every stream has been in a wake", async || {
        let reply = subscription.try_claim().await;
        if reply.status == 200 {
            let wake = reply.json();
            let cursors = wake["streams"].as_array().unwrap();
            assert!(cursors.len() <= 256);
            let pending = cursors.iter().filter(|cursor| cursor["has_pending"] == true);
            woken.extend(pending.map(|cursor| cursor["path"].as_str().unwrap().to_owned()));
            subscription.report("ack", &wake, done(&wake)).await.expect(200);
        }
        woken.len() >= 400
    })
    .await;
    woken.sort_unstable();
    assert_eq!(woken, paths[1700..]);
}

async fn deleting_fences_workers_and_leaves_nothing_behind(setup: Setup) {
    let server = start(setup).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let [kept, deleted] = [server.create("events/a", JSON).await, server.create("events/b", JSON).await];
    kept.append("1").await;
    let wake = subscription.claim().await;
    assert_eq!(server.rows("links").await, 2);
    deleted.delete().await.expect(204);
    eventually("the deleted stream's link is freed", async || server.rows("links").await == 1).await;

    for _ in 0..2 {
        subscription.request(Method::DELETE, "").await.expect(204);
    }
    subscription.request(Method::GET, "").await.expect_error(404, "SUBSCRIPTION_NOT_FOUND");
    subscription.report("ack", &wake, done(&wake)).await.expect_error(404, "SUBSCRIPTION_NOT_FOUND");
    eventually("all links are freed", async || server.rows("links").await == 0).await;

    subscription.put(&pull_wake(LONG)).await.expect(201);
    kept.append("2").await;
    assert_eq!(subscription.claim().await["generation"], wake["generation"]);
    subscription.report("ack", &wake, done(&wake)).await.expect_error(401, "UNAUTHORIZED");
}

async fn bad_requests_are_refused_with_their_cause(setup: Setup) {
    let server = start(setup).await;
    let subscription = Subscription::at(&server, "s");
    let wrong = [
        ("type", json!("push"), "type"),
        ("type", json!("webhook"), "webhook.url"),
        ("pattern", json!(null), "pattern"),
        ("pattern", json!("events*"), "whole segments"),
        ("pattern", json!("a\0"), "NUL"),
        ("pattern", json!("__ds/**"), "reserved"),
        ("pattern", json!("a".repeat(1025)), "1024"),
        ("streams", json!(["a//b"]), "streams"),
        ("streams", json!(["wake"]), "wake_stream"),
        ("streams", json!(vec!["a"; 10_001]), "10000"),
        ("streams", json!("a"), "sequence"),
        ("wake_stream", json!(null), "wake_stream"),
        ("wake_stream", json!("/wake"), "wake_stream"),
        ("lease_ttl_ms", json!(999), "lease_ttl_ms"),
        ("lease_ttl_ms", json!(i64::MAX), "lease_ttl_ms"),
        ("description", json!("a".repeat(1025)), "description"),
    ];
    for (field, value, cause) in wrong {
        let mut body = pull_wake(LONG);
        body[field] = value;
        let (_, message) = subscription.put(&body).await.expect_error(400, "INVALID_REQUEST").error();
        assert!(message.contains(cause), "{message}");
    }
    for body in ["", "{", "[]", "null"] {
        subscription.request(Method::PUT, "").body(body).await.expect_error(400, "INVALID_REQUEST");
    }
    subscription.put(&json!("a".repeat(1 << 20))).await.expect_error(413, "PAYLOAD_TOO_LARGE");
    for id in ["", "%00", "%FF", &"a".repeat(257)] {
        Subscription::at(&server, id).put(&pull_wake(LONG)).await.expect_error(400, "INVALID_REQUEST");
    }
    subscription.request(Method::PUT, "/claim").await.expect(405).expect_header("allow", "POST, OPTIONS");
    subscription.request(Method::PUT, "/other").await.expect_error(400, "INVALID_PATH");
    subscription.try_claim().await.expect_error(404, "SUBSCRIPTION_NOT_FOUND");
    assert_eq!((server.rows("subscriptions").await, server.rows("streams").await), (0, 0));
}
