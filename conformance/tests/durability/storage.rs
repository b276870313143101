//! Where ephemeral payloads never go, and that what they take is given back.

use std::fs;
use std::path::Path;

use tailwater_conformance::{Deployment, Node, Postgres, Setup, TEXT, eventually};

use crate::kit::{DURABILITY, ephemeral, has_gap, read};

on_sqlite_and_cluster!(unused_streams_end_after_the_ttl_of_their_rule);

const KEPT: &str = "durable-payload-marker";
const SECRET: &str = "ephemeral-payload-marker";

fn any_file_holds(directory: &Path, marker: &str) -> bool {
    let files =
        fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).filter(|path| path.is_file());
    files
        .map(|file| fs::read(file).unwrap())
        .any(|bytes| memchr::memmem::find(&bytes, marker.as_bytes()).is_some())
}

/// Every way in which an ephemeral payload can be written, and then a durable one to flush the log.
async fn write_markers(server: &Deployment) {
    let stream = server.stream("secrets", TEXT);
    stream.put().header(DURABILITY, "ephemeral").body(SECRET).await.expect(201);
    stream.append(SECRET.repeat(10_000)).await;
    stream.post(SECRET).producer("p", 0, 0).header("stream-seq", 1).await.expect(200);
    let json = server.create("json", "application/json").await;
    ephemeral(&json, format!("{:?}", SECRET.repeat(10_000))).await;
    stream.post(KEPT).header(DURABILITY, "durable").await.expect(204);
    assert!(stream.text().await == SECRET.repeat(10_002) + KEPT);
}

#[tokio::test]
async fn payloads_never_reach_the_sqlite_files() {
    let mut server = Deployment::start(Setup::Sqlite).await;
    let directory = server.node(0).data_dir();
    write_markers(&server).await;
    assert!(any_file_holds(&directory, KEPT) && !any_file_holds(&directory, SECRET));
    server.nodes[0].stop().await;
    assert!(any_file_holds(&directory, KEPT) && !any_file_holds(&directory, SECRET));
}

#[tokio::test]
async fn payloads_never_reach_the_postgres_wal() {
    let postgres =
        Postgres::builder().setting("wal_level", "logical").setting("wal_log_hints", "on").start().await;
    let database = postgres.database().await;
    let server = Deployment::on_database(database.clone(), 1, Node::builder()).await;
    write_markers(&server).await;
    // After a checkpoint, the first change to a logged page writes all of it to the log.
    for sql in
        ["CHECKPOINT", "VACUUM FREEZE tailwater.ephemeral, tailwater.chunks", "ANALYZE tailwater.ephemeral"]
    {
        database.execute(sql).await;
    }
    server.create("flushed", TEXT).await;
    let wal = postgres.data_dir().join("pg_wal");
    assert!(any_file_holds(&wal, KEPT));
    assert!(!any_file_holds(&wal, SECRET));
}

#[tokio::test]
async fn postgres_rows_are_freed_by_age_by_size_and_with_their_stream() {
    let config = r#"
        [streams]
        default_mode = "ephemeral"
        rules = [
            { name = "by-age", window = { max_age = "1s" } },
            { name = "by-size", window = { max_age = "1h", max_bytes = 10 } },
            { glob = "*", window = { max_age = "1h" } },
        ]"#;
    let server = Deployment::with_config(Setup::Cluster, config).await;
    for path in ["by-age", "by-size", "deleted", "kept"] {
        let stream = server.create(path, TEXT).await;
        for _ in 0..3 {
            stream.append("ten bytes.").await;
        }
    }
    server.stream("deleted", TEXT).delete().await.expect(204);
    eventually("the rows are freed", async || server.rows("ephemeral").await == 4).await;
    assert_eq!(server.stream("by-size", TEXT).text().await, "ten bytes.");
    assert_eq!(server.stream("kept", TEXT).text().await, "ten bytes.".repeat(3));
}

#[tokio::test]
async fn sqlite_refuses_what_its_memory_cannot_hold_until_that_is_freed() {
    let config = r#"
        limits.ephemeral_bytes = "100KiB"
        streams.rules = [{ name = "held", window = { max_age = "1h" } }, { name = "brief", window = { max_age = "1s" } }]
    "#;
    let server = Deployment::with_config(Setup::Sqlite, config).await;
    let (held, brief) = (server.create("held", TEXT).await, server.create("brief", TEXT).await);
    let body = "x".repeat(60 << 10);
    let send = || brief.post(body.clone()).header(DURABILITY, "ephemeral");

    ephemeral(&held, body.clone()).await;
    send().await.expect_error(503, "OVERLOADED");
    brief.append("durable").await;
    let page = read(&brief, "-1").await;
    assert_eq!((page.text(), has_gap(&page)), ("durable", false));

    held.delete().await.expect(204);
    send().await.expect(204);
    eventually("the window's memory is free again", async || send().await.status == 204).await;
}

async fn unused_streams_end_after_the_ttl_of_their_rule(setup: Setup) {
    let config = r#"
        [streams]
        default_mode = "ephemeral"
        rules = [{ glob = "brief/*", ttl = "1s" }, { glob = "long/*", ttl = "1h" }]"#;
    let server = Deployment::with_config(setup, config).await;
    let (long, own) = (server.create("long/1", TEXT).await, server.stream("brief/own", TEXT));
    long.head().await.expect_header("stream-ttl", "3600");
    long.put().await.expect(200);
    long.put().header("stream-ttl", 3600).await.expect(200);
    long.put().header("stream-ttl", 60).await.expect_error(409, "STREAM_EXISTS");
    own.put().header("stream-ttl", 7200).await.expect(201);
    assert_eq!(server.create("plain", TEXT).await.head().await.header("stream-ttl"), None);

    for n in 0..10 {
        server.stream(&format!("brief/{n}"), TEXT).put().body("hello").await.expect(201);
    }
    eventually("the unused streams are removed", async || server.rows("streams").await == 3).await;
    own.head().await.expect(200).expect_header("stream-ttl", "7200");
}
