//! Close reasons, idle closes, and an `append` that waits for input meanwhile.

use serde_json::Value;
use tailwater_conformance::{Deployment, Setup, on_each_setup};

use crate::faults::appending;
use crate::managing::info;
use crate::shell::{Shell, start};

on_each_setup!(a_close_ends_an_append_that_waits_for_input);

async fn a_close_ends_an_append_that_waits_for_input(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = [0, 1].map(|index| Shell::new(server.node(index).url()));
    let append = appending(server.node(0), &near, "append s --stop-on-close").await;
    let mut tail = near.spawn("tail s");
    assert_eq!(tail.line().await, "1");
    far.run("close s --reason stopped -q").await.exits(0).says_nothing();
    let ended = append.wait().await.exits(5).says("the stream is closed").says("\"stopped\"");
    ended.says("stored: 1 message,").says("not stored: from line 2 on");
    tail.wait().await.exits(0).says("closed: stopped\n");
    far.run("close s --reason other").await.exits(0).says("keeps the reason \"stopped\"");
}

#[tokio::test]
async fn every_way_to_close_takes_a_reason() {
    let (_node, shell) = start().await;
    shell.output("create a --closed --close-reason done").await;
    shell.output("append b 1 --create --close --close-reason done").await;
    shell.pipe("1\n", "append c --create --close --close-reason done").await.exits(0);
    shell.pipe("", "append d --create --close --close-reason done").await.exits(0);
    for stream in ["a", "b", "c", "d"] {
        assert_eq!(info(&shell, stream).await["close_reason"], "done");
    }
    assert!(shell.output("info a").await.ends_with("state         closed\nclose reason  done"));
    shell.run("append a 1").await.exits(5).says("\"done\"");
    shell.run("append e 1 --create --close-reason done").await.exits(2).says("--close");
    shell
        .pipe("1\n", "append e --create --close --close-reason a\tb")
        .await
        .exits(2)
        .says("control character");
    shell.run("info e").await.exits(4);
}

#[tokio::test]
async fn an_idle_stream_is_closed() {
    let (_node, shell) = start().await;
    shell.run("create s --idle-close 0").await.exits(2).says("more than zero");
    shell.output("create s --idle-close 1s").await;
    shell.run("tail s").await.exits(0).says("closed: idle");
    assert!(shell.output("info s").await.ends_with("close reason  idle\nidle close    after 1s"));
    let listed: Value = serde_json::from_str(&shell.output("list --json").await).unwrap();
    assert_eq!(
        (listed["close_reason"].as_str(), listed["idle_close_seconds"].as_u64()),
        (Some("idle"), Some(1))
    );
}
