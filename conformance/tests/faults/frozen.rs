//! A node that stops while it holds a stream's lock.

use std::time::{Duration, Instant};

use tailwater_conformance::{Caught, Node, Step, TEXT, eventually};

use crate::commits::Proxied;

/// Freezes the node whose request was caught. Returns what must be resumed after the thaw.
pub async fn freeze_at(node: &Node, mut caught: Caught, in_mid_message: bool) -> Option<Caught> {
    node.freeze();
    // Until the thread that took the signal gets to run, the others go on, and could still commit.
    let status = || std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    eventually("the node has stopped", async || status().contains("T (stopped)")).await;
    if in_mid_message {
        caught.deliver_a_part().await;
        Some(caught)
    } else {
        caught.resume();
        None
    }
}

#[tokio::test]
async fn a_node_frozen_between_statements_loses_its_locks() {
    writes_go_on_elsewhere(false).await;
}

#[tokio::test]
async fn a_node_frozen_in_mid_message_loses_its_locks() {
    writes_go_on_elsewhere(true).await;
}

/// Prints the delays, for `--nocapture`.
async fn writes_go_on_elsewhere(in_mid_message: bool) {
    let frozen = Proxied::start("database_wait = \"60s\"").await;
    // One writer, so that the free stream shares its batches with the held one.
    let healthy = Node::builder().database(&frozen.database).config("[database]\nwriters = 1").start().await;
    let free = healthy.create("free", TEXT).await;

    let (held, caught, interrupted) = frozen.catch_append("held", Step::Save).await;
    let stalled = freeze_at(&frozen.node, caught, in_mid_message).await;

    let (held, began) = (held.via(&healthy), Instant::now());
    let delayed = tokio::spawn(held.post("y").into_future());
    let (mut served_meanwhile, mut slowest) = (0, Duration::ZERO);
    eventually("the held stream is written", async || {
        let began = Instant::now();
        free.append("z").await;
        slowest = slowest.max(began.elapsed());
        served_meanwhile += usize::from(!delayed.is_finished());
        delayed.is_finished()
    })
    .await;
    delayed.await.unwrap().expect(204);
    println!("the held stream waited {:.2?}, and another at most {slowest:.2?}", began.elapsed());
    assert!(served_meanwhile > 2, "another stream waited for the frozen node too");

    frozen.node.thaw();
    stalled.into_iter().for_each(|caught| caught.resume());
    interrupted.await.unwrap().expect(204);
    assert_eq!(held.text().await, "yx");
}
