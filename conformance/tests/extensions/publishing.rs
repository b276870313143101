//! `tailwater.publish` and its kin, as an application meets them.

use futures_util::future::join_all;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tailwater_conformance::{
    BINARY, Database, Deployment, Endpoint, JSON, Node, Postgres, Setup, TEXT, eventually,
};

pub async fn cluster(toml: &str) -> (Deployment, Database) {
    let server = Deployment::with_config(Setup::Cluster, toml).await;
    let database = server.database.clone().unwrap();
    (server, database)
}

pub async fn run(session: &mut PgConnection, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(session).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
}

pub async fn drained(database: &Database) {
    let waiting = "SELECT count(*) FROM tailwater.outbox";
    eventually("the outbox is empty", async || database.count(waiting).await == 0).await;
}

pub async fn metric(node: &Endpoint, name: &str) -> f64 {
    let reply = node.get("/metrics").await.expect(200);
    reply.text().lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

/// Each failure's path and reason, in order.
pub async fn failures(database: &Database) -> Vec<(String, String)> {
    let query = sqlx::query_as("SELECT path, reason FROM tailwater.outbox_failures ORDER BY id");
    query.fetch_all(&mut database.connect().await).await.unwrap()
}

async fn error_of(session: &mut PgConnection, call: &str) -> Option<String> {
    let result = sqlx::raw_sql(AssertSqlSafe(format!("SELECT tailwater.{call}"))).execute(session).await;
    result.err().map(|error| error.to_string())
}

#[tokio::test]
async fn a_commit_reaches_live_readers_and_a_rollback_does_not() {
    let (server, database) = cluster("").await;
    let stream = server.create("orders/42", JSON).await;
    let mut readers =
        [stream.via(server.node(0)).sse("-1").await, stream.via(server.node(1)).sse("-1").await];
    let mut session = database.connect().await;
    run(&mut session, "BEGIN; SELECT tailwater.publish('orders/42', '1'); ROLLBACK").await;
    run(&mut session, "BEGIN; SAVEPOINT s; SELECT tailwater.publish('orders/42', '2'); ROLLBACK TO s").await;
    run(&mut session, r#"SELECT tailwater.publish('orders/42', '{"status": "shipped"}')"#).await;

    // The open transaction holds up no other writer.
    stream.append("3").await;
    for reader in &mut readers {
        assert_eq!(reader.next_data().await.0.data, "[3]");
    }
    run(&mut session, "COMMIT").await;
    for reader in &mut readers {
        assert_eq!(reader.next_data().await.0.data, r#"[{"status": "shipped"}]"#);
    }
    assert_eq!(stream.messages().await.len(), 2);
}

#[tokio::test]
async fn one_call_is_one_durable_message_as_it_was_sent() {
    let rule = "[[streams.rules]]\nglob = \"chat/**\"\nmode = \"ephemeral\"";
    let (server, database) = cluster(rule).await;
    let mut session = database.connect().await;
    let calls = r#"
        SELECT tailwater.publish('chat/1', ' [1, 2.50] '), tailwater.publish('chat/1', '[]'::json),
               tailwater.publish('chat/1', '{"n":9007199254740993}'::jsonb),
               tailwater.publish_bytes('chat/1', '[3,4]', 'Application/JSON; charset=utf-8'),
               tailwater.publish_text('é?', 'a€'), tailwater.publish_text('é?', E'''\\\n'),
               tailwater.publish_text('csv', '1,2', 'text/csv'), tailwater.publish_bytes('raw', '\x00ff')"#;
    run(&mut session, calls).await;
    let bound = sqlx::query("SELECT tailwater.publish($1, $2)").bind("chat/1").bind("null");
    bound.execute(&mut session).await.unwrap();
    drained(&database).await;

    let chat = server.stream("chat/1", JSON);
    assert_eq!(chat.text().await, r#"[[1, 2.50],[],{"n": 9007199254740993},[3,4],null]"#);
    assert_eq!(chat.get("last=2").await.text(), "[[3,4],null]");
    chat.head().await.expect_header("stream-durability", "ephemeral").expect_header("content-type", JSON);
    assert_eq!(server.rows("ephemeral").await, 0);
    for (path, content_type, bytes) in
        [("é%3F", TEXT, "a€'\\\n".as_bytes()), ("csv", "text/csv", b"1,2"), ("raw", BINARY, b"\x00\xff")]
    {
        let reply =
            server.stream(path, content_type).get("").await.expect_header("content-type", content_type);
        assert_eq!(reply.body, bytes);
    }
}

#[tokio::test]
async fn a_transaction_that_commits_late_is_not_skipped() {
    let (server, database) = cluster("").await;
    let mut late = database.connect().await;
    run(&mut late, "BEGIN; SELECT tailwater.publish_text('log', 'late')").await;
    database.execute("SELECT tailwater.publish_text('log', 'early ')").await;
    drained(&database).await;
    run(&mut late, "COMMIT").await;
    drained(&database).await;
    assert_eq!(server.stream("log", TEXT).text().await, "early late");
}

#[tokio::test]
async fn publishers_that_lock_a_shared_row_are_delivered_in_its_order() {
    let (server, database) = cluster("").await;
    database.execute("CREATE TABLE counter AS SELECT 0 AS n").await;
    let stream = server.create("count", JSON).await;
    let publishers = join_all((0..4).map(async |_| {
        let mut session = database.connect().await;
        for round in 0..50 {
            let work = "BEGIN; UPDATE counter SET n = n + 2;
                        SELECT tailwater.publish('count', to_json(n - 1)), tailwater.publish('count', to_json(n))
                        FROM counter";
            run(&mut session, work).await;
            run(&mut session, if round % 5 == 0 { "ROLLBACK" } else { "COMMIT" }).await;
        }
    }));
    let appenders = join_all((0..2).map(async |node| {
        for _ in 0..50 {
            stream.via(server.node(node)).append("null").await;
        }
    }));
    tokio::join!(publishers, appenders);
    drained(&database).await;

    let (appended, published): (Vec<_>, Vec<_>) =
        stream.messages().await.into_iter().partition(Value::is_null);
    assert_eq!((appended.len(), published), (100, (1..=320).map(|n| json!(n)).collect()));
}

#[tokio::test]
async fn what_a_stream_refuses_is_kept_and_blocks_nothing() {
    let (server, database) = cluster("[limits]\nmax_json_depth = 2").await;
    server.create("closed", JSON).await.close().await;
    let source = server.create("gone", JSON).await;
    server.stream("fork", JSON).put().header("stream-forked-from", source.path()).await.expect(201);
    source.delete().await.expect(204);
    let calls = "SELECT tailwater.publish('good', '1'), tailwater.publish('closed', '7'),
                        tailwater.publish_text('good', 'x'), tailwater.publish('gone', '1'),
                        tailwater.publish('deep', '[[[]]]'), tailwater.publish_text('deep', '{', 'application/json'),
                        tailwater.publish_text('odd', 'x', 'plain'), tailwater.publish('good', '[[2]]')";
    database.execute(calls).await;
    drained(&database).await;

    assert_eq!(server.stream("good", JSON).text().await, "[1,[[2]]]");
    server.stream("deep", JSON).head().await.expect(404);
    let wanted = [
        ("closed", "is closed"),
        ("good", "not text/plain"),
        ("gone", "was deleted"),
        ("deep", "2 levels"),
        ("deep", "not valid JSON"),
        ("odd", "media type"),
    ];
    let found = failures(&database).await;
    assert_eq!(found.len(), wanted.len(), "{found:?}");
    for ((path, reason), (wanted_path, cause)) in found.iter().zip(wanted) {
        assert!(path == wanted_path && reason.contains(cause), "{path}: {reason}");
    }
    let total = async |name| metric(server.node(0), name).await + metric(server.node(1), name).await;
    eventually("the failures are counted", async || total("tailwater_publish_failures_total").await == 6.0)
        .await;
    assert_eq!(total("tailwater_published_total").await, 2.0);

    // As the manual has it.
    server.stream("closed", JSON).delete().await.expect(204);
    let again = "WITH failed AS (DELETE FROM tailwater.outbox_failures WHERE path = 'closed' RETURNING *)
                 SELECT tailwater.publish_bytes(path, data, content_type) FROM failed ORDER BY id";
    database.execute(again).await;
    drained(&database).await;
    assert_eq!(server.stream("closed", JSON).text().await, "[7]");
}

#[tokio::test]
async fn bad_calls_fail_at_once_under_the_limits_of_the_nodes() {
    let (server, database) = cluster("[limits]\nmax_append_bytes = 1000\nmax_path_bytes = 10").await;
    let shared = "SELECT max_append_bytes FROM tailwater.outbox_limits";
    eventually("the nodes have shared their limits", async || database.count(shared).await == 1000).await;
    let mut session = database.connect().await;
    for (call, cause) in [
        ("publish_text('a', repeat('é', 501))", "1002 bytes, and the limit is 1000"),
        ("publish('a', to_json(repeat('x', 999)))", "1001 bytes"),
        ("publish_text('éééééé', 'x')", "longer than 10 bytes"),
        ("publish_text('a', 'x', repeat('x', 2000))", "content type is longer"),
        ("publish_text('a', '')", "is empty"),
        ("publish('a', NULL)", "cannot be null"),
        ("publish_bytes(NULL, 'x')", "cannot be null"),
        ("publish('a', 'shipped')", "invalid input syntax for type json"),
    ] {
        let error = error_of(&mut session, call).await.unwrap_or_default();
        assert!(error.contains(cause), "{call}: {error}");
    }
    for path in ["", "/a", "a/", "a//b", ".", "a/../b", "__ds", "__ds/a"] {
        let error = error_of(&mut session, &format!("publish('{path}', '1')")).await.unwrap_or_default();
        assert!(error.contains("not a valid path"), "{path}: {error}");
    }
    for path in ["...", "a/__ds", "__dsa", ".a/b."] {
        assert_eq!(error_of(&mut session, &format!("publish_text('{path}', repeat('x', 1000))")).await, None);
    }
    drained(&database).await;
    assert_eq!((server.rows("streams").await, failures(&database).await), (4, vec![]));
}

#[tokio::test]
async fn a_role_needs_usage_and_execute_and_gets_nothing_else() {
    let (server, database) = cluster("").await;
    let (role, mut session) = (format!("app_{}", database.name()), database.connect().await);
    let setup = format!(
        "CREATE ROLE {role}; GRANT USAGE ON SCHEMA tailwater TO {role}; CREATE SCHEMA app AUTHORIZATION {role};
         SET ROLE {role}; SET search_path = app, pg_catalog;
         CREATE FUNCTION app.convert_to(text, name) RETURNS bytea RETURN 'the wrong function'::bytea"
    );
    run(&mut session, &setup).await;
    let calls = ["publish('a', '1')", "publish('a', '2'::json)", "publish('a', '3'::jsonb)"];
    let calls = [&calls[..], &["publish_text('b', 'x')", "publish_bytes('c', 'x')"]].concat();
    for call in &calls {
        assert!(error_of(&mut session, call).await.unwrap().contains("permission denied"), "{call}");
    }
    database.execute(&format!("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tailwater TO {role}")).await;
    for call in &calls {
        assert_eq!(error_of(&mut session, call).await, None);
    }
    let read = sqlx::query("SELECT FROM tailwater.outbox").execute(&mut session).await;
    assert!(read.unwrap_err().to_string().contains("permission denied"));
    drained(&database).await;
    assert_eq!(server.stream("a", JSON).text().await, "[1,2,3]");
}

#[tokio::test]
async fn serializable_and_prepared_transactions_can_publish() {
    let postgres = Postgres::builder().setting("max_prepared_transactions", "2").start().await;
    let database = postgres.database().await;
    let node = Node::builder().database(&database).start().await;
    let mut sessions = [database.connect().await, database.connect().await];
    for session in &mut sessions {
        run(session, "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT tailwater.publish_text('log', 'x')").await;
    }
    let [mut prepared, mut plain] = sessions;
    run(&mut prepared, "PREPARE TRANSACTION 'one'").await;
    prepared.close().await.unwrap();
    run(&mut plain, "COMMIT").await;
    run(&mut plain, "COMMIT PREPARED 'one'").await;
    drained(&database).await;
    assert_eq!(node.stream("log", TEXT).text().await, "xx");
}
