//! Who may manage and claim subscriptions, and what a wake's token is good for.

use http::Method;
use serde_json::json;
use tailwater_conformance::{Deployment, JSON, Request, Setup, output_of, tailwater};

use crate::kit::{LONG, Subscription, done, node, pull_wake};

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
