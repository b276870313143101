//! `DELETE /v1/streams?prefix=`.

use std::process::Command;

use futures_util::{StreamExt, stream};
use http::Method;
use object_store::ObjectStoreExt;
use serde_json::{Value, json};
use tailwater_conformance::{
    Bucket, Deployment, Endpoint, HURRY, JSON, Node, Postgres, Request, Setup, TEXT, Trouble, eventually,
    eventually_some, on_each_setup, on_each_store, output_of,
};

use crate::kit::{fork, listed, stream_with, trim, usage};

on_each_setup!(forks_elsewhere_are_reported_and_deleted_only_if_told);
on_each_store!(
    an_erasure_outlives_its_node_and_spares_later_streams,
    shared_objects_are_rewritten_also_for_streams_deleted_before,
    an_upload_that_an_erasure_overtakes_is_rewritten,
);

const MARKER: &str = "marker-5e1f07";
const ARCHIVING: &str = "packing.after = '0s'\narchive = { after = '0s', keep_deleted = '0s' }\n";

fn erase(server: &Endpoint, query: &str) -> Request {
    server.request(Method::DELETE, &format!("/v1/streams?{query}"))
}

async fn state(server: &Endpoint, prefix: &str) -> Value {
    server.get(&format!("/v1/erasures?prefix={prefix}")).await.expect(200).json()
}

async fn ended(server: &Endpoint, prefix: &str) -> Value {
    eventually_some("the erasure ends", async || {
        Some(state(server, prefix).await).filter(|it| it["running"] == false)
    })
    .await
}

fn nothing_left() -> Value {
    json!({ "running": false, "streams": 0, "bytes": 0, "freeing": 0, "objects": 0, "fork_count": 0, "forks": [] })
}

/// Every object, unpacked.
async fn in_bucket(bucket: &Bucket) -> String {
    let mut all = String::new();
    for (key, _) in bucket.objects().await {
        // It may have been deleted since it was listed.
        if let Ok(bytes) = async { bucket.direct().get(&key).await?.bytes().await }.await {
            all += &String::from_utf8_lossy(&zstd::decode_all(&bytes[..]).unwrap());
        }
    }
    all
}

/// Far more than the erased streams have, so that an object which they share stays mostly alive.
async fn neighbour(server: &Endpoint) -> String {
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(20_000).collect();
    stream_with(server, "u/bystander/log", &text).await.close().await;
    text
}

async fn until_rows(server: &Deployment, table: &str, count: i64) {
    eventually(&format!("{table} has {count} rows"), async || server.rows(table).await == count).await;
}

/// Puts all that there is into one object.
async fn archive(server: &mut Deployment) {
    until_rows(server, "chunks", 0).await;
    server.restart_with(ARCHIVING).await;
    until_rows(server, "segments WHERE object_id IS NULL", 0).await;
    assert_eq!(server.rows("objects").await, 1);
}

#[tokio::test]
async fn no_trace_is_left_in_a_dump_or_in_the_bucket() {
    let (postgres, bucket) = tokio::join!(Postgres::start(), Bucket::start());
    let (database, prefix) = (postgres.database().await, format!("u/{MARKER}/"));
    let node = bucket.attach(Node::builder()).config("packing.after = '0s'");
    let mut server = Deployment::on_database(database.clone(), 1, node).await;
    let kept = neighbour(&server).await;
    let archived = stream_with(&server, &format!("{prefix}archived"), MARKER).await;
    archive(&mut server).await;
    // Rows stay rows from here on.
    server.restart_with(&ARCHIVING.replacen("'0s'", "'1h'", 1)).await;
    fork(&server, "shared/copy", &archived.via(&server)).await;

    let definition = json!({ "type": "pull-wake", "pattern": "u/**", "wake_stream": "wakes" });
    server
        .request(Method::PUT, "/v1/stream/__ds/subscriptions/s")
        .body(definition.to_string())
        .await
        .expect(201);
    let rows = stream_with(&server, &format!("{prefix}rows"), MARKER).await;
    rows.post(MARKER).producer(MARKER, 0, 0).header("stream-seq", MARKER).await.expect(200);
    rows.post(MARKER).header("idempotency-key", MARKER).await.expect(204);
    rows.post(MARKER).header("stream-durability", "ephemeral").await.expect(204);
    rows.post("").header("stream-closed", true).header("stream-close-reason", MARKER).await.expect(204);
    server.execute(&format!("SELECT tailwater.publish_text('{prefix}rows', '{MARKER}')")).await;
    until_rows(&server, "outbox_failures", 1).await;
    until_rows(&server, "links WHERE path LIKE '%/rows'", 1).await;

    // A message waits for as long as its stream is locked.
    stream_with(&server, &format!("{prefix}locked"), "").await;
    let mut holder = database.connect().await;
    let lock = "BEGIN; SELECT FROM tailwater.streams WHERE path LIKE '%/locked' FOR UPDATE";
    sqlx::raw_sql(lock).execute(&mut holder).await.unwrap();
    server.execute(&format!("SELECT tailwater.publish_text('{prefix}locked', '{MARKER}')")).await;

    let traces = async || {
        let mut dump: Command = postgres.command("pg_dump");
        dump.args(["--data-only", database.url()]);
        let (dump, hex) =
            (output_of(dump).await, String::from_iter(MARKER.bytes().map(|byte| format!("{byte:02x}"))));
        let tables =
            dump.split("COPY tailwater.").filter(|table| table.contains(MARKER) || table.contains(&hex));
        Vec::from_iter(tables.map(|table| table.split(' ').next().unwrap().to_owned()))
    };
    assert_eq!(traces().await, ["chunks", "ephemeral", "links", "outbox", "outbox_failures", "streams"]);
    assert!(in_bucket(&bucket).await.contains(MARKER));

    erase(&server, &format!("prefix={prefix}&forks=delete")).await.expect(202);
    assert_eq!(server.rows("outbox").await, 0);
    drop(holder);
    assert_eq!(ended(&server, &prefix).await, nothing_left());
    assert_eq!(traces().await, [""; 0]);
    assert_eq!([server.rows("keys").await, server.rows("segments").await], [0, 1]);
    eventually("the old object is deleted", async || !in_bucket(&bucket).await.contains(MARKER)).await;
    assert_eq!(server.stream("u/bystander/log", TEXT).text().await, kept);
}

async fn shared_objects_are_rewritten_also_for_streams_deleted_before(setup: Setup) {
    let bucket = Bucket::start().await;
    let mut server =
        Deployment::with_nodes(setup, bucket.attach(Node::builder()).config("packing.after = '0s'")).await;
    let kept = neighbour(&server).await;
    for name in ["deleted", "trimmed"] {
        stream_with(&server, &format!("u/4/{name}"), MARKER)
            .await
            .post("1")
            .header("idempotency-key", "k")
            .await
            .expect(204);
    }
    archive(&mut server).await;
    server.stream("u/4/deleted", TEXT).delete().await.expect(204);
    trim(&server.stream("u/4/trimmed", TEXT), "now").await.expect(204);
    until_rows(&server, "segments", 1).await;
    assert_eq!(state(&server, "u/4/").await["objects"], 1);
    assert_eq!(in_bucket(&bucket).await.matches(MARKER).count(), 2);

    bucket.set_trouble(Trouble::Refusing);
    erase(&server, "prefix=u/4/").await.expect(202);
    until_rows(&server, "objects WHERE must_rewrite", 1).await;
    assert_eq!((&state(&server, "u/4/").await["running"], server.rows("keys").await), (&json!(true), 0));
    bucket.set_trouble(Trouble::None);
    assert_eq!(ended(&server, "u/4/").await, nothing_left());
    eventually("the old object is deleted", async || !in_bucket(&bucket).await.contains(MARKER)).await;
    assert_eq!(server.stream("u/bystander/log", TEXT).text().await, kept);
}

async fn an_upload_that_an_erasure_overtakes_is_rewritten(setup: Setup) {
    let bucket = Bucket::start().await;
    let mut server =
        Deployment::with_nodes(setup, bucket.attach(Node::builder()).config("packing.after = '0s'")).await;
    let kept = neighbour(&server).await;
    stream_with(&server, "u/4/log", MARKER).await.close().await;
    until_rows(&server, "chunks", 0).await;
    bucket.set_trouble(Trouble::HangingOnReads);
    server.restart_with(ARCHIVING).await;
    eventually("it is uploaded", async || in_bucket(&bucket).await.contains(MARKER)).await;

    erase(&server, "prefix=u/4/").await.expect(202);
    until_rows(&server, "segments", 1).await;
    bucket.set_trouble(Trouble::None);
    eventually("the object is replaced", async || !in_bucket(&bucket).await.contains(MARKER)).await;
    assert_eq!(server.stream("u/bystander/log", TEXT).text().await, kept);
}

async fn forks_elsewhere_are_reported_and_deleted_only_if_told(setup: Setup) {
    let server = Deployment::start(setup).await;
    let template = stream_with(&server, "templates/a", "public ").await;
    let own = fork(&server, "u/4/chat", &template).await;
    own.append("private").await;
    let inside = fork(&server, "u/4/branch", &own).await;
    let between = fork(&server, "x/deleted", &inside).await;
    let holder = fork(&server, "x/holder", &between).await;
    between.delete().await.expect(204);
    // It reads nothing of its source any more, but keeps that one's path.
    trim(&fork(&server, "x/trimmed", &own).await, "now").await.expect(204);
    fork(&server, "x/unrelated", &template).await;
    stream_with(&server, "u/42/chat", "another's").await;
    let held = json!({ "running": false, "streams": 2, "bytes": 7, "fork_count": 2, "forks": ["x/holder", "x/trimmed"] });
    let is_like = |state: &Value, part: &Value| {
        part.as_object().unwrap().iter().all(|(name, value)| state[name] == *value)
    };
    assert!(is_like(&state(&server, "u/4/").await, &held));

    let accepted = erase(&server, "prefix=u/4/").await.expect(202);
    assert!(accepted.header("location").unwrap().ends_with("/v1/erasures?prefix=u%2F4%2F"));
    let left = ended(&server, "u/4/").await;
    assert!(
        is_like(&left, &json!({ "streams": 0, "bytes": 7, "forks": ["x/holder", "x/trimmed"] })),
        "{left}"
    );
    assert_eq!(holder.text().await, "public private");
    // Most of a day has passed since the freeing of the three deleted streams that the fork reads was put off.
    server.execute("UPDATE tailwater.garbage SET due_at = due_at - 80000000000").await;
    assert_eq!((server.rows("garbage").await, &state(&server, "u/4/").await["freeing"]), (3, &json!(0)));

    erase(&server, "prefix=u/4/&forks=delete").await.expect(202);
    assert_eq!(ended(&server, "u/4/").await, nothing_left());
    assert_eq!(listed(&server).await, ["templates/a", "u/42/chat", "x/unrelated"]);
    assert_eq!(server.stream("x/unrelated", TEXT).text().await, "public ");
    assert_eq!([server.rows("chunks").await, server.rows("streams").await], [2, 3]);
}

async fn an_erasure_outlives_its_node_and_spares_later_streams(setup: Setup) {
    let mut server = Deployment::start(setup).await;
    let definition = json!({ "type": "pull-wake", "streams": ["u/4/0"], "wake_stream": "wakes" });
    server.create("wakes", JSON).await;
    let create = async |number| drop(stream_with(&server, &format!("u/4/{number}"), MARKER).await);
    stream::iter(0..1200).for_each_concurrent(32, create).await;
    server
        .request(Method::PUT, "/v1/stream/__ds/subscriptions/s")
        .body(definition.to_string())
        .await
        .expect(201);

    erase(&server, "prefix=u/4/").await.expect(202);
    let later = stream_with(&server, "u/4/later", "new").await;
    server.nodes[0].kill().await;
    assert_eq!(server.rows("erasures").await, 1);
    server.execute(HURRY).await;
    server.nodes[0].restart().await;
    eventually("it ends, although the prefix always has new garbage", async || {
        stream_with(&server, "u/4/brief", "x").await.delete().await.expect(204);
        state(&server, "u/4/").await["running"] == false
    })
    .await;
    assert_eq!((usage(&server, "u/4/").await, later.via(&server).text().await), ((1, 3), "new".into()));
    assert_eq!([server.rows("links").await, server.rows("links WHERE acked IS NULL").await], [1, 1]);
}

#[tokio::test]
async fn a_request_that_may_not_mean_what_it_says_erases_nothing() {
    let server = Deployment::start(Setup::Sqlite).await;
    stream_with(&server, "u/4/chat", "kept").await;
    for query in [
        "",
        "prefix=",
        "prefix=/",
        "prefix=/u/4/",
        "prefix=u/&limit=1",
        "prefix=u/&dry-run",
        "prefix=u/&forks=no",
        "prefix=u/4/&prefix=u/",
    ] {
        erase(&server, query).await.expect_error(400, "INVALID_QUERY");
    }
    erase(&server, "prefix=u/").body(r#"{"dry_run":true}"#).await.expect_error(400, "INVALID_BODY");
    assert_eq!((server.rows("erasures").await, usage(&server, "").await), (0, (1, 4)));
}
