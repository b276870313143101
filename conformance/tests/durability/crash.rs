//! A crash loses ephemeral messages. It loses no durable one, and no offset comes to mean other data.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tailwater_conformance::{Deployment, JSON, Node, Postgres, Setup, Stream, eventually};

use crate::kit::{SMALL_WINDOW, ephemeral, events_until, has_gap, read};

/// Returns the offsets that were handed out. Only the second message is durable.
async fn write_before(stream: &Stream) -> [String; 4] {
    let (first, second) = (ephemeral(stream, "1").await, stream.append("2").await);
    [first, second, ephemeral(stream, "3").await, ephemeral(stream, "4").await]
}

/// Writes on after the crash, and reads from every offset of before it. Returns the new tail.
async fn check_after(stream: &Stream, old: &[String; 4], head_went_back: bool) -> String {
    let idle = read(stream, &old[3]).await;
    assert_eq!((idle.json(), idle.offset(), has_gap(&idle)), (json!([]), old[3].clone(), head_went_back));

    let new = [ephemeral(stream, "5").await, stream.append("6").await, ephemeral(stream, "7").await];
    assert!(old.iter().chain(&new).is_sorted_by(|a, b| a < b), "{old:?} {new:?}");
    let page = read(stream, "-1").await;
    assert_eq!((page.json(), has_gap(&page)), (json!([2, 5, 6, 7]), true));
    assert_eq!(read(stream, &old[0]).await.json(), json!([2, 5, 6, 7]));
    for offset in &old[1..] {
        assert_eq!(read(stream, offset).await.json(), json!([5, 6, 7]));
        assert_eq!(stream.long_poll(offset).await.json(), json!([5, 6, 7]));
        assert_eq!(json!(events_until(&mut stream.sse(offset).await, &new[2]).await.0), json!([5, 6, 7]));
    }
    new[2].clone()
}

#[tokio::test]
async fn a_killed_sqlite_node_loses_only_ephemeral_messages() {
    let mut server = Deployment::with_config(Setup::Sqlite, SMALL_WINDOW).await;
    let old = write_before(&server.create("chat", JSON).await).await;
    server.nodes[0].kill().await;
    server.nodes[0].restart().await;
    let stream = server.stream("chat", JSON);
    assert!(has_gap(&read(&stream, &old[2]).await));
    check_after(&stream, &old, false).await;
}

#[tokio::test]
async fn a_postgres_crash_loses_only_ephemeral_messages() {
    let mut postgres = Postgres::start().await;
    let database = postgres.database().await;
    let server = Deployment::on_database(database.clone(), 2, Node::builder().config(SMALL_WINDOW)).await;

    // Any other flush saves the head too, so it may take another try to lose it.
    for attempt in 0..5 {
        let stream = async |name: &str| server.node(0).create(&format!("{name}/{attempt}"), JSON).await;
        let (flushed, durable_next, unflushed) = (stream("a").await, stream("b").await, stream("c").await);
        let mut live = unflushed.via(server.node(1)).sse("-1").await;
        let flushed_offsets = write_before(&flushed).await;

        let wal_writer = "SELECT pid::bigint FROM pg_stat_activity WHERE backend_type = 'walwriter'";
        let wal_writer = Pid::from_raw(database.count(wal_writer).await as i32).unwrap();
        let old = [ephemeral(&unflushed, "1").await, unflushed.append("2").await];
        kill_process(wal_writer, Signal::STOP).unwrap();
        let lost = ephemeral(&durable_next, "0").await;
        let old = [
            old[0].clone(),
            old[1].clone(),
            ephemeral(&unflushed, "3").await,
            ephemeral(&unflushed, "4").await,
        ];
        assert_eq!(json!(events_until(&mut live, &old[3]).await.0), json!([1, 2, 3, 4]));

        tokio::join!(postgres.crash(), async { kill_process(wal_writer, Signal::KILL).unwrap() });
        postgres.restart().await;
        for node in &server.nodes {
            eventually("the node is ready", async || node.get("/readyz").await.status == 200).await;
        }

        assert!(has_gap(&read(&flushed, &flushed_offsets[2]).await));
        check_after(&flushed.via(server.node(1)), &flushed_offsets, false).await;

        let next = durable_next.append("1").await;
        let page = read(&durable_next, &lost).await;
        assert!(next > lost);
        assert_eq!((page.json(), page.offset()), (json!([1]), next));

        let head_went_back = unflushed.tail().await < old[3];
        let tail = check_after(&unflushed, &old, head_went_back).await;
        assert_eq!(json!(events_until(&mut live, &tail).await.0), json!([5, 6, 7]));
        if head_went_back {
            return;
        }
    }
    panic!("no crash lost the head of an ephemeral append: do those commits wait for the disk?");
}
