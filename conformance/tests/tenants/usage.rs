//! `GET /v1/usage`, and how a fork names its source.

use serde_json::{Value, json};
use tailwater_conformance::{Deployment, Node, Setup, TEXT, eventually, on_each_store, output_of, tailwater};

use crate::kit::{fork, stream_with, trim, usage};

on_each_store!(usage_follows_appends_trims_and_deletes, forked_data_counts_once_for_as_long_as_it_is_kept);

async fn usage_follows_appends_trims_and_deletes(setup: Setup) {
    let server = Deployment::with_config(setup, "packing.after = '0s'").await;
    let (log, _) = (stream_with(&server, "u/4/log", "12").await, stream_with(&server, "u/42/é", "1").await);
    let middle = log.append("345").await;
    log.append("x".repeat(20_000)).await;
    log.post("not kept").header("stream-durability", "ephemeral").await.expect(204);
    log.append("6").await;
    for (prefix, expected) in
        [("u/4/", (1, 20_006)), ("u/4", (2, 20_007)), ("", (2, 20_007)), ("u/42/é", (1, 1)), ("%25", (0, 0))]
    {
        assert_eq!(usage(&server, prefix).await, expected, "{prefix}");
    }
    eventually("all is packed", async || server.rows("chunks").await == 0).await;
    trim(&log, &middle).await.expect(204);
    assert_eq!(usage(&server, "u/4/").await, (1, 20_001));
    log.delete().await.expect(204);
    assert_eq!(usage(&server, "u/4/").await, (0, 0));
    for wrong in ["/u", "u//", "%00", "a&prefix=b"] {
        server.get(&format!("/v1/usage?prefix={wrong}")).await.expect_error(400, "INVALID_QUERY");
    }
}

async fn forked_data_counts_once_for_as_long_as_it_is_kept(setup: Setup) {
    let server = Deployment::start(setup).await;
    let source = stream_with(&server, "ann/source", "12").await;
    let early = fork(&server, "bob/early", &source).await;
    let gap_ends = source.append("345").await;
    source.append("6789").await;
    let late = fork(&server, "bob/late", &source).await;
    late.append("ab").await;
    let nested = fork(&server, "bob/nested", &late).await;
    source.append("0").await;
    let both = async || [usage(&server, "ann/").await, usage(&server, "bob/").await];
    assert_eq!(both().await, [(1, 10), (3, 2)]);

    source.delete().await.expect(204);
    assert_eq!(both().await, [(0, 9), (3, 2)]);
    late.delete().await.expect(204);
    trim(&nested, &gap_ends).await.expect(204);
    assert_eq!(both().await, [(0, 2 + 4), (2, 2)]);
    nested.delete().await.expect(204);
    assert_eq!(both().await, [(0, 2), (1, 0)]);
    early.delete().await.expect(204);
    assert_eq!(usage(&server, "").await, (0, 0));
}

#[tokio::test]
async fn a_fork_names_its_source_only_to_a_caller_who_may_read_that() {
    let server = Node::builder().flag("--api-key", "key").flag("--jwt-secret", "secret").start().await;
    let (source, copy) = (server.stream("ann/a b", TEXT), server.stream("bob/copy", TEXT));
    source.put().header("authorization", "Bearer key").await.expect(201);
    let forked = copy.put().header("stream-forked-from", "/v1/stream/ann/a%20b");
    forked.header("authorization", "Bearer key").await.expect(201);
    for (readable, header, field) in
        [("**", Some("/v1/stream/ann/a%20b"), json!("ann/a b")), ("bob/**", None, Value::Null)]
    {
        let mut mint = tailwater();
        mint.args(["token", "--jwt-secret", "secret", "--allow", "read", "--stream", readable]);
        let token = output_of(mint).await.trim().to_owned();
        let head = copy.head().header("authorization", format!("Bearer {token}")).await.expect(200);
        assert_eq!(head.header("stream-fork-source"), header);
        let page =
            server.get(&format!("/v1/streams?prefix=bob&access_token={token}")).await.expect(200).json();
        assert_eq!(page["streams"][0]["forked_from"], field);
    }
}
