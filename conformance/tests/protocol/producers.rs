//! What the stock producers need of a server.

use std::time::Duration;

use tailwater_conformance::{
    Deployment, Node, Postgres, Reply, Request, Setup, TEXT, on_each_setup, on_each_store,
};
use tokio::task::JoinHandle;
use tokio::time::sleep;

on_each_setup!(an_early_batch_waits_for_its_predecessor, a_gap_that_stays_open_is_refused);
on_each_store!(a_repeated_batch_is_told_the_tail, a_batch_on_a_closed_stream_is_told_what_was_stored);

/// Sends a request and gives it a head start, well within the 2 s for which a batch is held.
async fn send_early(request: Request) -> JoinHandle<Reply> {
    let reply = tokio::spawn(request.into_future());
    sleep(Duration::from_millis(50)).await;
    reply
}

async fn a_repeated_batch_is_told_the_tail(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("log", TEXT).await;
    stream.post("a").producer("p", 0, 0).await.expect(200);
    stream.post("b").producer("p", 0, 1).await.expect(200);
    let tail = stream.append("c").await;

    let repeat = stream.post("a").producer("p", 0, 0).await.expect(204);
    repeat.expect_header("stream-next-offset", &tail).expect_header("producer-seq", "1");
    assert_eq!(stream.text().await, "abc");
}

async fn a_batch_on_a_closed_stream_is_told_what_was_stored(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("log", TEXT).await;
    stream.post("a").producer("p", 3, 0).await.expect(200);
    stream.post("b").producer("p", 3, 1).await.expect(200);
    let tail = stream.close().await;

    for seq in [1, 2] {
        let refusal = stream.post("x").producer("p", 3, seq).await.expect_error(409, "STREAM_CLOSED");
        let refusal =
            refusal.expect_header("stream-closed", "true").expect_header("stream-next-offset", &tail);
        refusal.expect_header("producer-epoch", "3").expect_header("producer-seq", "1");
    }
    let stranger = stream.post("x").producer("other", 0, 0).await.expect_error(409, "STREAM_CLOSED");
    assert_eq!(stranger.header("producer-seq"), None);
    stream.post("x").producer("p", 2, 0).await.expect_error(403, "PRODUCER_FENCED");
}

async fn an_early_batch_waits_for_its_predecessor(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("log", TEXT).await;
    let batch = |epoch: u64, seq: u64| {
        stream.via(server.node(seq as usize)).post(format!("{epoch}.{seq} ")).producer("p", epoch, seq)
    };
    // An unknown producer, a known epoch and a new epoch: each gets its batches in reverse.
    for (epoch, first) in [(0, 0), (0, 3), (1, 0)] {
        let early = [send_early(batch(epoch, first + 2)).await, send_early(batch(epoch, first + 1)).await];
        batch(epoch, first).await.expect(200);
        for reply in early {
            reply.await.unwrap().expect(200);
        }
    }
    assert_eq!(stream.text().await, "0.0 0.1 0.2 0.3 0.4 0.5 1.0 1.1 1.2 ");
}

async fn a_gap_that_stays_open_is_refused(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("log", TEXT).await;
    stream.post("a").producer("p", 0, 0).await.expect(200);

    let gap = send_early(stream.post("x").producer("p", 0, 2)).await;
    let new_epoch = send_early(stream.post("x").producer("p", 1, 1)).await;
    let unknown = send_early(stream.post("x").producer("other", 0, 1)).await;

    // Neither another writer nor a batch too far ahead to hold waits behind those.
    stream.append("b").await;
    stream.post("x").producer("p", 0, 18).await.expect_error(409, "PRODUCER_SEQ_GAP");
    assert!(!unknown.is_finished());

    let gap = gap.await.unwrap().expect_error(409, "PRODUCER_SEQ_GAP");
    gap.expect_header("producer-expected-seq", "1").expect_header("producer-received-seq", "2");
    new_epoch.await.unwrap().expect_error(400, "PRODUCER_EPOCH_START");
    unknown.await.unwrap().expect_error(409, "PRODUCER_SEQ_GAP").expect_header("producer-expected-seq", "0");
    assert_eq!(stream.text().await, "ab");
}

#[tokio::test]
async fn held_batches_leave_room_for_their_predecessor() {
    // There is memory for two of the three bodies.
    let limits = "[limits]\nmax_append_bytes = \"64KiB\"\nbytes_in_flight = \"128KiB\"";
    let server = Deployment::with_config(Setup::Sqlite, limits).await;
    let stream = server.create("log", TEXT).await;
    let batch = |seq: u64| stream.post(vec![b'x'; 50 << 10]).producer("p", 0, seq);

    let early = [send_early(batch(2)).await, send_early(batch(1)).await];
    batch(0).await.expect(200);
    for reply in early {
        reply.await.unwrap().expect(200);
    }
}

/// One 503 stops a stock producer for good.
#[tokio::test]
async fn a_short_database_outage_costs_no_error() {
    let mut postgres = Postgres::start().await;
    let node = Node::builder().database(&postgres.database().await).config(r#"database_wait = "50s""#);
    let node = node.start().await;
    let stream = node.create("log", TEXT).await;
    let before = stream.post("a").producer("p", 0, 0).await.expect(200).offset();
    let mut sse = stream.sse(&before).await;

    postgres.crash().await;
    let append = send_early(stream.post("b").producer("p", 0, 1)).await;
    let read = send_early(stream.get("offset=-1")).await;
    postgres.restart().await;

    append.await.unwrap().expect(200);
    assert!(read.await.unwrap().expect(200).text().starts_with('a'));
    assert_eq!(sse.next_data().await.0.data, "b");
    assert_eq!(stream.text().await, "ab");
}
