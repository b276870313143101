//! Opens what the release stored, reads it whole, and goes on writing.

use http::Method;
use serde_json::json;
use tailwater_conformance::{
    Database, Deployment, Endpoint, JSON, Node, Setup, TEXT, eventually, on_each_store,
};

use crate::freeze::SUBSCRIPTION;
use crate::snapshot::{Exchange, Snapshot};

on_each_store!(format_1_reads_as_it_did_and_takes_writes);

async fn format_1_reads_as_it_did_and_takes_writes(setup: Setup) {
    let snapshot = Snapshot::new("format-1", setup);
    let (server, _directory) = snapshot.open().await;
    reads_as_it_did_and_takes_writes(&snapshot, &server).await;
}

pub async fn reads_as_it_did_and_takes_writes(snapshot: &Snapshot, server: &Deployment) {
    let answers_as_released = async || {
        let exchanges = snapshot.exchanges();
        assert!(exchanges.len() > 70);
        for mut released in exchanges {
            let mut found = Exchange::with(server, &released.method, &released.target).await;
            if server.database.as_ref().is_some_and(Database::has_shards) {
                found.forget_stream_id();
                released.forget_stream_id();
            }
            assert_eq!(found, released);
        }
    };
    answers_as_released().await;
    // The subscription's wake is new, and so is the published message.
    let new_rows = if snapshot.setup == Setup::Postgres { 2 } else { 1 };
    eventually("the released data is packed", async || server.rows("chunks").await <= new_rows).await;
    answers_as_released().await;
    if snapshot.setup == Setup::Postgres {
        assert_eq!(server.stream("published", JSON).messages().await, [json!({ "waiting": true })]);
    }
    producers_go_on(server).await;
    streams_go_on(server).await;
    the_subscription_goes_on(server).await;
}

/// Two nodes of format 1 that freed the same stream could leave some of its rows behind.
#[tokio::test]
async fn rows_that_format_1_orphaned_are_freed_and_no_others() {
    let (snapshot, database) = (Snapshot::new("format-1", Setup::Postgres), Database::fresh().await);
    database.execute(&std::fs::read_to_string(&snapshot.store).unwrap()).await;
    let orphan = "INSERT INTO tailwater.chunks SELECT 1 + n % 2500, n, 0, n, 0, '', 'orphan' FROM generate_series(0, 9999) AS n;
                  INSERT INTO tailwater.chunks SELECT id, 0, 0, 0, 0, '', 'o' FROM tailwater.streams
                  WHERE path = 'trimmed/log' ON CONFLICT DO NOTHING;
                  INSERT INTO tailwater.producers VALUES (9999, 0, 0, 0, 'orphan')";
    database.execute(orphan).await;
    let server = Deployment::on_database(database.clone(), 2, Node::builder()).await;
    let left = "SELECT (SELECT count(*) FROM tailwater.chunks WHERE data IN ('orphan', 'o'))
                     + (SELECT count(*) FROM tailwater.producers WHERE id = 'orphan')";
    eventually("the orphans are freed", async || database.count(left).await == 0).await;
    for released in snapshot.exchanges() {
        assert_eq!(Exchange::with(server.node(0), &released.method, &released.target).await, released);
    }
}

async fn producers_go_on(server: &Endpoint) {
    let orders = server.stream("orders", JSON);
    let tail = orders.tail().await;
    for producer in ["first", "second"] {
        orders.post("0").producer(producer, 2, 0).await.expect(403);
        orders.post("0").producer(producer, 3, 1).await.expect(204);
        orders.post(format!("{producer:?}")).producer(producer, 3, 2).await.expect(200);
    }
    orders.post("0").header("stream-seq", "m").await.expect(409);
    assert_eq!(orders.get(&format!("offset={tail}")).await.messages(), ["first", "second"]);

    let close = |seq| {
        server.stream("closed", TEXT).post("the end").producer("closer", 0, seq).header("stream-closed", true)
    };
    close(0).await.expect(204);
    close(1).await.expect_error(409, "STREAM_CLOSED");
}

async fn streams_go_on(server: &Endpoint) {
    for path in ["log", "trimmed/log", "keeps-the-start", "idle", "until", "replaced"] {
        let stream = server.stream(path, TEXT);
        let (text, tail) = (stream.text().await, stream.tail().await);
        assert!(stream.append("!").await > tail);
        assert_eq!(stream.get(&format!("offset={tail}")).await.expect(200).text(), "!");
        assert_eq!(stream.text().await, text + "!");
    }

    let presence = server.stream("presence/room", JSON);
    let tail = presence.tail().await;
    assert!(presence.append("5").await > tail);
    assert_eq!(presence.get(&format!("offset={tail}")).await.messages(), [5]);

    let (fork, grandchild) = (server.stream("fork", JSON), server.stream("fork/of-a-fork", JSON));
    fork.delete().await.expect(204);
    grandchild.append("5").await;
    assert_eq!(json!(grandchild.messages().await), json!([1, 2, 3, "fork", "grandchild", 5]));
    grandchild.delete().await.expect(204);
    let source = server.stream("source", JSON);
    eventually("the deleted source goes with its last fork", async || source.head().await.status == 404)
        .await;
}

async fn the_subscription_goes_on(server: &Endpoint) {
    let claim = server.request(Method::POST, &format!("{SUBSCRIPTION}/claim")).body(r#"{"worker":"next"}"#);
    let wake = claim.await.expect(200).json();
    assert!(wake["generation"].as_u64() > Some(1));
    let cursors = wake["streams"].as_array().unwrap();
    let cursor = cursors.iter().find(|cursor| cursor["path"] == "events/a").unwrap();
    let pending = format!("offset={}", cursor["acked_offset"].as_str().unwrap());
    assert_eq!(server.stream("events/a", JSON).get(&pending).await.messages(), ["pending"]);
    assert!(cursors.iter().any(|cursor| cursor["path"] == "not-yet"));
}
