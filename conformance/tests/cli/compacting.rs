//! `compact`.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde_json::{Value, json};
use sqlx::Executor;
use tailwater_conformance::{Deployment, JSON, Setup, Stream, eventually, javascript, on_each_setup};

use crate::shell::{Running, Shell, start, start_with};

on_each_setup!(compacting_beside_writers_loses_no_update);

fn change(operation: &str, key: &str, value: Value) -> Value {
    json!({ "type": "user", "key": key, "value": value, "headers": { "operation": operation } })
}

async fn append(stream: &Stream, events: impl IntoIterator<Item = Value>) {
    stream.append(Value::from_iter(events).to_string()).await;
}

#[tokio::test]
async fn the_latest_values_are_kept_as_they_were_sent() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    shell.run("compact s").await.exits(0).says("already compact");
    let control = |name| json!({ "headers": { "control": name } });
    append(
        &stream,
        [change("insert", "before-reset", json!(1)), control("reset"), control("snapshot-start")],
    )
    .await;
    append(&stream, [change("insert", "a", json!({ "n": 1 })), change("upsert", "b", json!(2))]).await;
    let value = r#"{"z": 1.10, "n":9007199254740993,"s":"\u00e9"}"#;
    let headers = r#"{"operation":"update","txid":"t"}"#;
    stream
        .append(format!(r#"{{"type":"user","key":"a","value":{value},"old_value":1,"headers":{headers}}}"#))
        .await;
    append(&stream, [change("delete", "b", Value::Null)]).await;

    let tail = shell.run("compact s").await.exits(0).says("compacted 7 messages into 1\n");
    let headers = r#"{"txid":"t","operation":"insert"}"#;
    let snapshot = format!(r#"{{"key":"a","type":"user","value":{value},"headers":{headers}}}"#);
    assert_eq!(shell.output("read s").await, snapshot);
    shell.run("compact s").await.exits(0).says("already compact: 1 message").prints(tail.text());

    append(&stream, [change("delete", "a", Value::Null)]).await;
    shell.run("compact s").await.exits(0).says("compacted 2 messages into 0");
    shell.run("read s").await.exits(0).prints("");
}

#[tokio::test]
async fn keys_that_another_snapshot_has_removed_stay_away() {
    let server = Deployment::start(Setup::Postgres).await;
    let (stream, shell) = (server.create("s", JSON).await, Shell::new(server.url()));
    append(&stream, [change("insert", "gone", json!(1)), change("update", "gone", json!(2))]).await;
    let mut holder = server.database.as_ref().unwrap().connect().await;
    holder.execute("BEGIN; SELECT FROM tailwater.streams FOR UPDATE").await.unwrap();

    // Both snapshots wait for the head, so `compact` has read the old keys when the other is stored.
    let until_waiting = async |count| {
        let line = format!("tailwater_queue_depth {count}\n");
        eventually("the writes wait", async || server.get("/metrics").await.text().contains(&line)).await;
    };
    let kept = change("insert", "kept", json!(3));
    let other = stream.post(kept.to_string()).header("stream-trim-before", "now").into_future();
    let (other, compacted) = tokio::join!(other, async {
        until_waiting(1).await;
        let compact = shell.spawn("compact s");
        until_waiting(2).await;
        holder.execute("COMMIT").await.unwrap();
        compact.wait().await
    });
    other.expect(204);
    compacted.exits(0);
    assert_eq!(stream.messages().await, [kept]);
}

#[tokio::test]
async fn ephemeral_messages_do_not_become_durable() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    let ephemeral = async |message: Value| {
        stream.post(message.to_string()).header("stream-durability", "ephemeral").await.expect(204);
    };
    ephemeral(json!("heartbeat")).await;
    shell.run("compact s").await.exits(0).says("already compact: 0 messages");
    append(&stream, [change("insert", "a", json!(1)), change("update", "a", json!(2))]).await;
    ephemeral(change("update", "a", json!(3))).await;
    shell.run("compact s").await.exits(0).says("compacted 2 messages into 1");
    assert_eq!(stream.messages().await, [change("insert", "a", json!(2))]);
}

#[tokio::test]
async fn a_stream_that_cannot_be_compacted_is_left_as_it_is() {
    let (node, shell) = start_with("[limits]\nmax_append_bytes = \"1MiB\"").await;
    let history = || [change("insert", "a", json!(1)), change("update", "a", json!(2))];
    let refused = async |stream: Stream, code, cause| {
        let before = stream.messages().await;
        let name = stream.path().rsplit('/').next().unwrap();
        shell.run(&format!("compact {name}")).await.exits(code).says(cause).says("nothing was changed");
        assert!(stream.messages().await == before);
    };
    for (name, stranger, cause) in [
        ("number", json!(7), "message 2 is not a State Protocol event: it is not an object"),
        ("plain", json!({ "id": 1 }), "no \"headers\""),
        ("operation", change("merge", "a", json!(1)), "its operation is not"),
        ("key", change("insert", "", json!(1)), "its \"key\" is missing, empty"),
        ("control", json!({ "headers": { "control": "pause" } }), "its control is not"),
    ] {
        let stream = node.create(name, JSON).await;
        append(&stream, history().into_iter().chain([stranger])).await;
        refused(stream, 3, cause).await;
    }

    let closed = node.create("closed", JSON).await;
    append(&closed, history()).await;
    closed.close().await;
    refused(closed, 5, "the stream is closed").await;

    let large = node.create("large", JSON).await;
    append(&large, history()).await;
    for key in 0..24 {
        append(&large, [change("insert", &key.to_string(), json!("x".repeat(900 << 10)))]).await;
    }
    refused(large, 3, "over the server's limits.max_append_bytes").await;

    shell.output("create text -t text/plain").await;
    shell.run("compact text").await.exits(2).says("needs a JSON stream");
}

async fn compacting_beside_writers_loses_no_update(setup: Setup) {
    const KEYS: u32 = 150;
    let server = Deployment::start(setup).await;
    let stream = server.node(0).create("s", JSON).await;
    let is_written = Cell::new(false);
    // Each key's last event is written once, so one that a snapshot misses stays missed.
    let writer = async {
        for key in 0..KEYS {
            let last = if key % 3 == 0 { "delete" } else { "update" };
            append(&stream, [change("insert", &key.to_string(), json!(0))]).await;
            append(&stream, [change(last, &key.to_string(), json!(key))]).await;
        }
        is_written.set(true);
    };
    let compactor = async |index| {
        while !is_written.get() {
            Shell::new(server.node(index).url()).output("compact s").await;
        }
    };
    tokio::join!(writer, compactor(0), compactor(1));

    Shell::new(server.url()).output("compact s").await;
    let snapshot = stream.messages().await;
    let state: BTreeMap<u32, _> = snapshot
        .iter()
        .map(|event| (event["key"].as_str().unwrap().parse().unwrap(), event["value"].clone()))
        .collect();
    assert_eq!(state, (0..KEYS).filter(|key| key % 3 != 0).map(|key| (key, json!(key))).collect());
    assert_eq!(snapshot.len(), state.len());
}

#[tokio::test]
async fn the_stock_consumers_reach_the_same_state_whether_live_or_new() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    let consumers = || {
        let mut command = javascript("tests/cli/state-consumers.js");
        command.arg(stream.url());
        Running::spawn(command)
    };
    let rows = async |consumers: &mut Running, txid: &str| -> Value {
        let marker =
            json!({ "type": "user", "key": "none", "headers": { "operation": "delete", "txid": txid } });
        append(&stream, [marker]).await;
        consumers.write(format!("{txid}\n")).await;
        serde_json::from_str(&consumers.line().await).unwrap()
    };
    let history = [
        change("insert", "ada", json!({ "name": "Ada", "age": 1 })),
        change("insert", "bob", json!({ "name": "Bob", "age": 1 })),
        change("update", "ada", json!({ "age": 2 })),
        change("delete", "bob", Value::Null),
        change("upsert", "bob", json!({ "name": "Rob" })),
        change("update", "ada", json!({ "age": 3 })),
    ];
    append(&stream, history).await;
    let expected = json!({
        "types": ["user"],
        "replaced": { "ada": { "age": 3 }, "bob": { "name": "Rob" } },
        "merged": { "ada": { "name": "Ada", "age": 3 }, "bob": { "name": "Rob" } },
    });
    let mut live = consumers();
    assert_eq!(rows(&mut live, "before").await, expected);
    shell.run("compact s").await.exits(0).says("into 3\n");
    assert_eq!(rows(&mut live, "after").await, expected);
    assert_eq!(rows(&mut consumers(), "new").await, expected);
    live.finish().await.exits(0).says_nothing();
}
