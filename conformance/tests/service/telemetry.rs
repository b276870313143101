//! Metrics and logs.

use std::collections::BTreeSet;

use serde_json::Value;
use tailwater_conformance::{Database, Node, TEXT, eventually};

use crate::support::{Bearer, KEY, Watched, guarded, lock_head};

#[tokio::test]
async fn metrics_count_what_happened_and_name_no_stream() {
    let database = Database::fresh().await;
    let server = Watched::start(Node::builder().database(&database)).await;
    let stream = server.create("confidential", TEXT).await;
    for (epoch, status) in [(1, 200), (1, 204), (1, 204), (0, 403)] {
        stream.post("x").producer("p", epoch, 0).await.expect(status);
    }
    stream.head().await.expect(200);
    stream.long_poll("-1").await.expect(200);
    server.get("/v1/stream/confidential/absent").await.expect(404);
    server.get("/confidential").await.expect(404);
    let _sse = stream.sse("-1").await;

    for (series, value) in [
        (r#"requests_total{operation="create",status="201"}"#, 1),
        (r#"requests_total{operation="append",status="204"}"#, 2),
        (r#"requests_total{operation="append",status="403"}"#, 1),
        (r#"requests_total{operation="head",status="200"}"#, 1),
        (r#"requests_total{operation="read",status="404"}"#, 1),
        (r#"requests_total{operation="long_poll",status="200"}"#, 1),
        (r#"requests_total{operation="sse",status="200"}"#, 1),
        (r#"request_duration_seconds_bucket{operation="append",le="+Inf"}"#, 4),
        (r#"batch_size_bucket{le="1"}"#, 5),
        ("commit_duration_seconds_count", 5),
        ("duplicates_total", 2),
        ("fencings_total", 1),
        ("live_readers", 1),
        ("listener_up", 1),
    ] {
        server.until(series, value).await;
    }
    assert!(server.metric("commit_duration_seconds_sum").await > 0.0);
    assert!(server.metric(r#"pool_connections{state="open"}"#).await > 0.0);
    assert!(!server.metrics.get("/metrics").await.text().contains("confidential"));
}

#[tokio::test]
async fn metrics_show_work_that_is_held_up() {
    let database = Database::fresh().await;
    let server = Watched::start(Node::builder().database(&database).config("database_wait = '1s'")).await;
    let stream = server.create("brief", TEXT).await;
    let is_above = async |series: &str, least: f64| server.metric(series).await > least;

    // It expired an hour ago, and cannot be removed.
    let undeletable =
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE TRIGGER refuse BEFORE DELETE ON tailwater.streams EXECUTE FUNCTION refuse();
        UPDATE tailwater.streams SET deadline = created_at - 3600000000;
        INSERT INTO tailwater.work SELECT id, 0, deadline FROM tailwater.streams";
    database.execute(undeletable).await;
    let lag = r#"upkeep_lag_seconds{task="expiry"}"#;
    eventually("expiry lags", async || is_above(lag, 3599.0).await).await;
    eventually("upkeep fails", async || is_above("upkeep_failures_total", 0.0).await).await;
    database.execute("DROP TRIGGER refuse ON tailwater.streams; UPDATE tailwater.work SET lease = 0").await;
    server.until(lag, 0).await;

    let mut lock = lock_head(&database, "brief").await;
    sqlx::raw_sql("LOCK tailwater.streams").execute(&mut lock).await.unwrap();
    let _read = tokio::spawn(stream.head().try_send());
    eventually("the pool is in use", async || is_above(r#"pool_connections{state="busy"}"#, 0.0).await).await;
}

#[tokio::test]
async fn the_manual_lists_every_metric() {
    let server = Watched::start(Node::builder()).await;
    server.create("log", TEXT).await;
    let reply =
        server.metrics.get("/metrics").await.expect_header("content-type", "text/plain; version=0.0.4");
    let served: BTreeSet<_> =
        reply.text().lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let manual =
        include_str!("../../../docs/operations.md").lines().filter(|line| line.starts_with("| `tailwater_"));
    let listed: BTreeSet<_> = manual.filter_map(|line| line.split('`').nth(1)).collect();
    assert_eq!(served, listed);
}

#[tokio::test]
async fn a_separate_address_serves_metrics_to_anyone_and_no_streams() {
    let server = Watched::start(guarded()).await;
    server.stream("log", TEXT).put().bearer(KEY).await.expect(201);
    for target in ["/metrics", "/healthz", "/readyz"] {
        server.metrics.get(target).await.expect(200);
    }
    for target in ["/v1/stream/log", "/v1/streams", "/ui", "/v1/stream/__ds/jwks.json"] {
        server.metrics.get(target).bearer(KEY).await.expect_error(404, "NOT_FOUND");
    }
    server.get("/metrics").bearer(KEY).await.expect_error(404, "NOT_FOUND");
}

fn json_lines(logs: &str) -> Vec<Value> {
    logs.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
        .collect()
}

#[tokio::test]
async fn json_logs_carry_the_id_that_the_client_was_given() {
    let mut server = Node::builder().flag("--log-format", "json").flag("--log-level", "debug").start().await;
    let stream = server.stream("log", TEXT);
    let mut ids = Vec::new();
    for request in [
        stream.get("offset=-1"),
        stream.get("").header("x-request-id", "from-the-balancer"),
        stream.get("").header("x-request-id", "\" forged=\"field"),
    ] {
        ids.push(request.await.header("x-request-id").unwrap().to_owned());
    }
    assert!(ids[1] == "from-the-balancer" && ids[0] != ids[2] && !ids[2].contains("forged"), "{ids:?}");

    server.stop().await;
    let lines = json_lines(&server.logs());
    for id in ids {
        let line = lines.iter().find(|line| line["request_id"] == *id).expect("a request was not logged");
        assert!(line["method"] == "GET" && line["path"] == "/v1/stream/log", "{line}");
        assert!(line["status"] == 404 && line["code"] == "STREAM_NOT_FOUND", "{line}");
        assert!(
            line["ms"].is_number() && line["timestamp"].is_string() && line["level"] == "DEBUG",
            "{line}"
        );
    }
}

#[tokio::test]
async fn by_default_only_the_servers_own_failures_are_logged() {
    let database = Database::fresh().await;
    let node = Node::builder().database(&database).flag("--log-format", "json");
    let mut server = node.config("database_wait = '2s'").start().await;
    server.get("/v1/stream/absent").await.expect(404);
    database.execute("ALTER VIEW tailwater.heads RENAME TO gone").await;
    let fail = async |target| server.get(target).header("x-request-id", "failed").await.expect(503);
    tokio::join!(fail("/v1/stream/log"), fail("/v1/streams"));

    server.stop().await;
    let lines = json_lines(&server.logs());
    assert_eq!(lines.iter().filter_map(|line| line.get("request_id")).collect::<Vec<_>>(), ["failed"; 2]);
}
