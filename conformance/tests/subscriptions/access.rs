//! Who may manage and claim subscriptions, and what a wake's token is good for.

use http::Method;
use serde_json::json;
use tailwater_conformance::{
    Deployment, JSON, Request, Setup, eventually, on_each_store, output_of, tailwater,
};

use crate::kit::{LONG, Subscription, done, node, pull_wake};

on_each_store!(a_listing_has_only_what_the_caller_may_manage, subscriptions_can_be_capped);

const KEY: &str = "a-service-key-that-is-long-enough-to-be-taken";
const SECRET: &str = "a-token-secret-that-is-long-enough-to-be-taken";

async fn token(allow: &str, streams: &[&str]) -> String {
    let mut command = tailwater();
    command.args(["token", "--jwt-secret", SECRET, "--allow", allow]);
    command.args(streams.iter().flat_map(|stream| ["--stream", stream]));
    output_of(command).await.trim().to_owned()
}

fn by(credential: &str, request: Request) -> Request {
    request.header("authorization", format!("Bearer {credential}"))
}

async fn guarded() -> Deployment {
    Deployment::with_nodes(Setup::Sqlite, node().flag("--api-key", KEY).flag("--jwt-secret", SECRET)).await
}

#[tokio::test]
async fn an_admin_grant_reaches_no_further_than_its_globs() {
    let server = guarded().await;
    let (admin, user) = (token("admin", &["events/*", "wake"]).await, token("read,append", &["**"]).await);
    let subscription = Subscription::at(&server, "s");
    let outside = json!({ "pattern": "events/**", "streams": ["secret"], "wake_stream": "secret" });
    for (field, value) in outside.as_object().unwrap() {
        let mut body = pull_wake(LONG);
        body[field] = value.clone();
        by(&admin, subscription.put(&body)).await.expect_error(403, "FORBIDDEN");
    }
    by(&admin, subscription.put(&pull_wake(LONG))).await.expect(201);
    by(&admin, subscription.try_claim()).await.expect_error(409, "NO_PENDING_WORK");
    let link = |path: &str| subscription.post("streams", &json!({ "streams": [path] }));
    by(&admin, link("secret")).await.expect(403);
    by(&admin, link("events/a")).await.expect(204);

    let routes = || {
        [
            subscription.put(&pull_wake(LONG)),
            subscription.request(Method::GET, ""),
            subscription.request(Method::DELETE, ""),
            subscription.request(Method::DELETE, "/streams/secret"),
            subscription.try_claim(),
            link("events/b"),
            server.request(Method::POST, "/v1/stream/__ds/keys/rotate"),
        ]
    };
    for (anonymous, other) in routes().into_iter().zip(routes()) {
        anonymous.await.expect_error(401, "UNAUTHORIZED");
        by(&user, other).await.expect_error(403, "FORBIDDEN");
    }
    by(KEY, link("secret")).await.expect(204);
    for request in routes() {
        by(&admin, request).await.expect_error(403, "FORBIDDEN");
    }
    server.get("/v1/stream/__ds/jwks.json").await.expect(200);
}

#[tokio::test]
async fn a_wakes_token_is_good_for_that_wake_alone() {
    let server = guarded().await;
    let [mine, other] = ["s", "t"].map(|id| Subscription::at(&server, id));
    for subscription in [&mine, &other] {
        by(KEY, subscription.put(&pull_wake(LONG))).await.expect(201);
    }
    let stream = server.stream("events/a", JSON);
    by(KEY, stream.put().body("1")).await.expect(201);
    let wake = by(KEY, mine.try_claim()).await.expect(200).json();
    let mut theirs = by(KEY, other.try_claim()).await.expect(200).json();

    let token = wake["token"].as_str().unwrap();
    for request in [stream.get(""), mine.try_claim(), mine.request(Method::GET, "")] {
        by(token, request).await.expect_error(401, "UNAUTHORIZED");
    }
    for credential in [token, KEY] {
        theirs["token"] = json!(credential);
        other.report("ack", &theirs, done(&theirs)).await.expect_error(401, "UNAUTHORIZED");
    }
    mine.post("ack", &wake).await.expect_error(401, "UNAUTHORIZED");
    mine.report("ack", &wake, done(&wake)).await.expect(200);
}

async fn a_listing_has_only_what_the_caller_may_manage(setup: Setup) {
    let server =
        Deployment::with_nodes(setup, node().flag("--api-key", KEY).flag("--jwt-secret", SECRET)).await;
    let hook = |stream| json!({ "type": "webhook", "webhook": { "url": "http://127.0.0.1:1/" }, "streams": [stream] });
    let theirs = json!({ "type": "pull-wake", "pattern": "other/*", "wake_stream": "wake" });
    for (name, definition) in [
        ("a", pull_wake(LONG)),
        ("hidden-1", theirs),
        ("hidden-2", hook("other")),
        ("m%2F%2F7", hook("events/x")),
        ("z", pull_wake(LONG)),
    ] {
        by(KEY, Subscription::at(&server, name).put(&definition)).await.expect(201);
    }
    // Without its streams, a subscription still has its owner.
    for (name, stream) in [("hidden-2", "other"), ("m%2F%2F7", "events/x")] {
        by(KEY, Subscription::at(&server, name).request(Method::DELETE, &format!("/streams/{stream}")))
            .await
            .expect(204);
    }
    let admin = token("admin", &["events/*", "wake"]).await;
    for (credential, expected) in
        [(KEY, &["a", "hidden-1", "hidden-2", "m//7", "z"][..]), (&admin, &["a", "m//7", "z"])]
    {
        let (mut names, mut after) = (Vec::new(), Some(String::new()));
        while let Some(from) = after {
            let page =
                by(credential, server.get(&format!("/v1/stream/__ds/subscriptions?limit=1&after={from}")));
            let page = page.await.expect(200).json();
            assert!(credential == KEY || !page.to_string().contains("hidden"), "{page}");
            names.extend(page["subscriptions"].as_array().unwrap().iter().map(|entry| entry["id"].clone()));
            after = page["next"].as_str().map(str::to_owned);
        }
        assert_eq!(names, expected);
    }
    by(&admin, Subscription::at(&server, "hidden-2").try_claim())
        .await
        .expect_error(404, "SUBSCRIPTION_NOT_FOUND");
}

async fn subscriptions_can_be_capped(setup: Setup) {
    let server = Deployment::with_config(setup, "limits.subscriptions = 2").await;
    let put = |name| Subscription::at(&server, name).put(&pull_wake(LONG));
    for (name, status) in [("a", 201), ("b", 201), ("b", 200)] {
        put(name).await.expect(status);
    }
    put("c").await.expect_error(402, "QUOTA_EXCEEDED");
    Subscription::at(&server, "a").request(Method::DELETE, "").await.expect(204);
    put("c").await.expect(201);
}

#[tokio::test]
async fn acks_count_toward_the_rate_limit() {
    let config = "limits = { requests_per_second = 1, count_by_claim = 'sub' }";
    let server = node().flag("--api-key", KEY).config(config).start().await;
    let subscription = Subscription::at(&server, "s");
    by(KEY, subscription.put(&pull_wake(LONG))).await.expect(201);
    by(KEY, server.stream("events/a", JSON).put().body("1")).await.expect(201);
    let wake = by(KEY, subscription.try_claim()).await.expect(200).json();
    subscription.report("ack", &wake, json!({})).await.expect(200);
    eventually("one is refused", async || subscription.report("ack", &wake, json!({})).await.status == 429)
        .await;
}
