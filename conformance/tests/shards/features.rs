//! What goes through all shards: listing, publishing, subscriptions, quotas and the archive.

use futures_util::future::join_all;
use http::Method;
use serde_json::json;
use tailwater_conformance::{
    AT_ONCE, Bucket, Deployment, JSON, Node, SHARDS, Setup, TEXT, eventually, output_of,
};

use crate::kit::{database, erase, name, read_in_sql, stream_in};

#[tokio::test]
async fn a_listing_is_in_order_whatever_the_shards() {
    let server = Deployment::start(Setup::Shards).await;
    let mut paths =
        Vec::from_iter((0..40).map(|number| format!("s/{}{number}", ["a", "B", "é"][number % 3])));
    join_all(paths.iter().map(|path| server.create(path, TEXT))).await;
    for shard in 0..SHARDS {
        assert!(
            database(&server).count(&format!("SELECT count(*) FROM tailwater_{shard}.streams")).await > 0
        );
    }

    let (mut listed, mut after) = (Vec::new(), Some(String::new()));
    while let Some(from) = after {
        let query = url::form_urlencoded::Serializer::new(String::new()).append_pair("after", &from).finish();
        let page = server.get(&format!("/v1/streams?limit=7&{query}")).await.expect(200).json();
        listed.extend(page["streams"].as_array().unwrap().iter().map(|entry| entry["path"].clone()));
        after = page["next"].as_str().map(str::to_owned);
    }
    paths.sort();
    assert_eq!(listed, paths);
}

#[tokio::test]
async fn a_listing_misses_nothing_when_one_shard_has_all_the_streams() {
    let server = Deployment::start(Setup::Shards).await;
    let mut paths = Vec::new();
    for number in 10..80 {
        paths.push(name(&stream_in(&server, 0, &format!("s/{number}/"), "").await).to_owned());
    }
    let last = stream_in(&server, 1, "t/", "").await;
    paths.push(name(&last).into());
    let page = server.get("/v1/streams?limit=80").await.expect(200).json();
    assert_eq!(
        Vec::from_iter(page["streams"].as_array().unwrap().iter().map(|entry| entry["path"].clone())),
        paths
    );
}

#[tokio::test]
async fn messages_from_sql_reach_each_shard_in_order_and_wake_a_subscription() {
    let server = Deployment::start(Setup::Shards).await;
    let subscription = "/v1/stream/__ds/subscriptions/s";
    server.create("wakes", JSON).await;
    let definition = json!({ "type": "pull-wake", "pattern": "orders/*", "wake_stream": "wakes" });
    server.request(Method::PUT, subscription).body(definition.to_string()).await.expect(201);

    let publish =
        "SELECT count(tailwater.publish('orders/' || n % 10, to_jsonb(n))) FROM generate_series(0, 999) AS n";
    assert_eq!(database(&server).count(publish).await, 1000);
    eventually("the outbox is empty", async || server.rows("outbox").await == 0).await;
    for first in 0..10 {
        let (stream, published) =
            (server.stream(&format!("orders/{first}"), JSON), Vec::from_iter((first..1000).step_by(10)));
        eventually("its commit has ended", async || stream.head().await.status == 200).await;
        assert_eq!(stream.messages().await, published);
        assert_eq!(
            read_in_sql(&server, &stream).await.unwrap(),
            String::from_iter(published.iter().map(i32::to_string))
        );
    }

    eventually("the wake is announced", async || !server.stream("wakes", JSON).messages().await.is_empty())
        .await;
    let wake = server
        .request(Method::POST, &format!("{subscription}/claim"))
        .body(r#"{"worker":"w"}"#)
        .await
        .expect(200)
        .json();
    assert_eq!(wake["streams"].as_array().unwrap().iter().filter(|it| it["has_pending"] == true).count(), 10);
    server.stream("orders/3", JSON).delete().await.expect(204);
    eventually("only the deleted stream's link goes", async || server.rows("links").await == 9).await;
}

#[tokio::test]
async fn a_quota_counts_all_shards() {
    let server = Deployment::with_config(Setup::Shards, "quotas = [{ each = 't', max_streams = 4 }]").await;
    for shard in 0..SHARDS as i64 {
        stream_in(&server, shard, "t/", "").await;
    }
    let one_more = server.stream("t/more", TEXT);
    eventually("a fifth is refused", async || {
        one_more.delete().await;
        one_more.put().await.status == 402
    })
    .await;
}

#[tokio::test]
async fn each_shard_archives_its_own_streams_and_an_erasure_empties_the_bucket() {
    let bucket = Bucket::start().await;
    let server = Deployment::with_nodes(Setup::Shards, bucket.attach(Node::builder()).config(AT_ONCE)).await;
    let streams = join_all((0..SHARDS as i64).map(|shard| stream_in(&server, shard, "t/", "old"))).await;
    join_all(streams.iter().map(|stream| stream.close())).await;
    eventually("all are archived", async || {
        server.rows("segments WHERE object_id IS NOT NULL").await == SHARDS as i64
    })
    .await;
    for stream in &streams {
        assert_eq!(stream.text().await, "old");
        assert!(read_in_sql(&server, stream).await.unwrap_err().contains("moved to the archive"));
    }
    let mut verify = bucket.verify();
    verify.args(["--database-url", database(&server).url()]);
    assert!(output_of(verify).await.contains("sound: 4 objects, 4 segments"));

    erase(&server, "prefix=t/").await;
    eventually("the objects are deleted", async || bucket.objects().await.is_empty()).await;
}
