//! What a token allows and for how long, public streams, and what caches may share.

use serde_json::json;
use tailwater_conformance::{Endpoint, JSON, Node, TEXT};

use crate::support::{Bearer, Http, KEY, SECRET, claims, guarded, now, over_each_http, sign, token};

const PUBLIC: &str = "[[streams.rules]]\nglob = 'news/**'\npublic_read = true";

over_each_http!(live_reads_end_when_their_token_expires);

async fn live_reads_end_when_their_token_expires(http: Http) {
    let server = guarded().config("long_poll_timeout = '1h'\nsse_max_age = '0s'").start().await;
    let stream = http.client(&server).stream("log", TEXT);
    stream.put().bearer(KEY).await.expect(201);
    // On a busy machine a token may run out before its read has begun, so each try gets a longer one.
    for seconds in [2, 8, 32] {
        let (mut claims, expiry) = (claims("log", "read"), now() + seconds);
        claims["exp"] = expiry.into();
        let token = sign(&claims, SECRET);
        let poll = tokio::spawn(stream.long_poll("now").bearer(&token).into_future());
        let sse = stream.get(&format!("offset=-1&live=sse&access_token={token}")).await;
        if sse.status == 200 {
            assert!(now() >= expiry, "the read ended early");
            let last = sse.text().trim_end().rsplit("\n\n").next().unwrap();
            assert!(last.starts_with("event: error\n"), "{sse:?}");
            assert!(last.contains("UNAUTHORIZED") && last.contains("expired"), "{last}");
            assert!(poll.await.unwrap().expect_error(401, "UNAUTHORIZED").error().1.contains("expired"));
            return;
        }
    }
    panic!("no read began");
}

#[tokio::test]
async fn a_fork_needs_read_on_its_source_whether_or_not_that_exists() {
    let server = guarded().config(PUBLIC).start().await;
    for path in ["private/a", "news/a"] {
        server.stream(path, TEXT).put().bearer(KEY).body(path).await.expect(201);
    }
    let mut claims = claims("mine/*", "create read");
    let fork = async |path: &str, source: &str, token: &str| {
        let request = server.stream(path, TEXT).put().bearer(token);
        request.header("stream-forked-from", format!("/v1/stream/{source}")).await
    };
    let token = sign(&claims, SECRET);
    let existing = fork("mine/a", "private/a", &token).await.expect_error(403, "FORBIDDEN");
    assert_eq!(fork("mine/a", "private/absent", &token).await.expect(403).body, existing.body);
    fork("mine/a", "mine/../private/a", &token).await.expect_error(400, "INVALID_PATH");
    fork("mine/a", "news/a", &token).await.expect(201);

    claims["grants"].as_array_mut().unwrap().push(json!({ "stream": "private/a", "allow": ["read"] }));
    fork("mine/b", "private/a", &sign(&claims, SECRET)).await.expect(201);
    assert_eq!(server.stream("mine/b", TEXT).get("").bearer(&token).await.expect(200).text(), "private/a");
}

#[tokio::test]
async fn grants_are_matched_against_the_decoded_path() {
    let server = guarded().start().await;
    let token = token("chat/é/*", "create");
    for (path, status) in [("chat/%C3%A9/a", 201), ("%63hat%2F%C3%A9/b", 201), ("chat/%C3%A9/a%2Fb", 403)] {
        server.stream(path, TEXT).put().bearer(&token).await.expect(status);
    }
}

#[tokio::test]
async fn anyone_may_read_a_public_stream_and_do_nothing_else() {
    let server = guarded().config(PUBLIC).start().await;
    let (public, private) = (server.stream("news/a", JSON), server.stream("newsroom", JSON));
    for stream in [&public, &private] {
        stream.put().bearer(KEY).body("1").await.expect(201);
    }
    assert_eq!(public.messages().await, [1]);
    assert_eq!(public.long_poll("-1").await.expect(200).text(), "[1]");
    assert_eq!(public.sse("-1").await.next_data().await.0.data, "[1]");
    public.head().bearer(&token("elsewhere", "read")).await.expect(200);
    public.head().bearer("wrong").await.expect(401);
    for request in [public.post("2"), public.put(), public.delete(), private.get("")] {
        request.await.expect_error(401, "UNAUTHORIZED");
    }
    let listing = server.get("/v1/streams").await.expect(200).json();
    assert_eq!(
        listing["streams"].as_array().unwrap().iter().map(|it| &it["path"]).collect::<Vec<_>>(),
        ["news/a"]
    );
}

/// `Cache-Control` of a page that may be cached, and of one that must be checked again.
async fn caching(server: &Endpoint, path: &str, query: &str) -> [String; 2] {
    let stream = server.stream(path, TEXT);
    let offset = stream.put().bearer(KEY).await.expect(201).offset();
    stream.post("x").bearer(KEY).await.expect(204);
    let of = async |read: String| {
        let reply = stream.get(&format!("{read}&{query}")).await.expect(200);
        reply.header("cache-control").unwrap().split(", stale").next().unwrap().to_owned()
    };
    [of(format!("offset={offset}&live=long-poll")).await, of("offset=-1".into()).await]
}

#[tokio::test]
async fn shared_caches_get_only_what_anyone_may_read() {
    let (shared, private) =
        (["public, max-age=60", "no-cache"], ["private, max-age=60", "private, no-cache"]);
    let server = guarded().config(PUBLIC).start().await;
    assert_eq!(caching(&server, "news/a", "").await, shared);
    assert_eq!(caching(&server, "orders", &format!("access_token={KEY}")).await, private);

    // A gateway may have checked a cookie, or removed the header that it checked.
    let behind_gateway = Node::builder().arg("--allow-anonymous").config(PUBLIC).start().await;
    assert_eq!(caching(&behind_gateway, "news/a", "").await, shared);
    assert_eq!(caching(&behind_gateway, "orders", "").await, private);
}
