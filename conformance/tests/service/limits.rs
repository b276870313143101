//! What one credential may ask of a node. Each limit is so low that the machine's speed does not matter.

use std::time::Instant;

use serde_json::json;
use tailwater_conformance::{Node, TEXT, eventually};

use crate::provider::with;
use crate::support::{Bearer, KEY, SECRET, claims, guarded, sign};

/// Each call gives another token.
fn token_of(user: &str) -> String {
    sign(
        &with(claims("**", "read append"), json!({ "user": { "id": user }, "jti": fastrand::u64(..) })),
        SECRET,
    )
}

async fn limited(limit: &str) -> Node {
    let server = guarded().config(&format!("[limits]\ncount_by_claim = 'user.id'\n{limit}")).start().await;
    server.stream("s", TEXT).put().bearer(KEY).await.expect(201);
    server
}

#[tokio::test]
async fn a_users_tokens_share_a_rate_that_others_and_the_back_end_do_not_feel() {
    let server = limited("requests_per_second = 1").await;
    let stream = server.stream("s", TEXT);
    eventually("a new token is refused", async || stream.head().bearer(&token_of("ann")).await.status == 429)
        .await;
    stream.head().bearer(&token_of("bob")).await.expect(200);
    for _ in 0..5 {
        stream.head().bearer(KEY).await.expect(200);
    }
}

#[tokio::test]
async fn bytes_past_the_rate_are_refused_on_the_way_in_and_slowed_on_the_way_out() {
    let server = limited("bytes_per_second = '1KB'").await;
    let stream = server.stream("s", TEXT);
    stream.post("a".repeat(2000)).bearer(&token_of("bob")).await.expect(204);
    let other = server.stream("other", TEXT);
    other.put().bearer(KEY).await.expect(201);
    // Takes 1,000 s to pay for.
    other.post("a".repeat(1_000_000)).bearer(&token_of("ann")).await.expect(204);
    let chunked = reqwest::Body::wrap_stream(futures_util::stream::iter([Ok::<_, std::io::Error>("b")]));
    for body in ["b".into(), chunked] {
        let refused = stream.post(body).bearer(&token_of("ann")).await.expect_error(429, "RATE_LIMITED");
        assert!(refused.header("retry-after").unwrap().parse::<u32>().unwrap() > 900);
    }

    let started = Instant::now();
    let read = stream.get("").bearer(&token_of("ann")).await.expect_header("content-length", "2000");
    assert_eq!(read.text(), "a".repeat(2000));
    assert!(started.elapsed().as_secs() >= 1, "two seconds' worth came at once");
    stream.post("").header("stream-closed", true).bearer(&token_of("ann")).await.expect(204);
}

#[tokio::test]
async fn a_user_has_only_so_many_live_readers() {
    let server = limited("live_readers_per_credential = 1").await;
    let follow = |mode: &str, user| {
        server.stream("s", TEXT).get(&format!("offset=-1&live={mode}")).bearer(&token_of(user))
    };
    let (first, _bobs) = (follow("sse", "ann").sse().await, follow("sse", "bob").sse().await);
    for mode in ["sse", "long-poll"] {
        let refused = follow(mode, "ann").await.expect_error(429, "RATE_LIMITED");
        assert!(refused.error().1.contains("live readers"));
    }
    server.stream("s", TEXT).get("").bearer(&token_of("ann")).await.expect(200);
    drop(first);
    eventually("the place is free", async || follow("sse", "ann").open().await.unwrap().status() == 200)
        .await;
}
