//! States of a subscription that requests reach only by a race.

use std::time::Duration;

use super::{JSON, Node, Place, TEXT, append, create, path};
use crate::model::subscription::{Definition, Link, Name, View};

on_each_store!(work_that_came_between_two_pages_of_a_backfill_wakes);

async fn work_that_came_between_two_pages_of_a_backfill_wakes(node: Node) {
    let (streams, store) = (&node.streams, &node.streams.node.store);
    node.create("wake", create(JSON)).await;
    node.create("e/a", create(TEXT)).await;
    node.append("e/a", append(TEXT, "x")).await;

    // The first page has linked `e/a`, and an append to it has been noticed since.
    let body = br#"{"type":"pull-wake","pattern":"e/*","wake_stream":"wake"}"#;
    let (name, definition) = (Name::stored("s"), Definition::parse(body, 1024, false).unwrap());
    let moment = (store.now().await.unwrap(), 1);
    let mut view = View::create(name.clone(), &definition, String::new(), "key".into(), moment);
    let head = streams.node.shards.with_home[0].heads(&[path("e/a")]).await.unwrap().heads.into_iter().next();
    view.load(path("e/a"), Some(Link { explicit: false, acked: None, pending_since: None }), head);
    view.backfilled(Some("e/b".into()));
    assert!(view.has_pending());
    assert_eq!(store.revise(&[view.finish().unwrap()]).await.unwrap().len(), 1);

    streams.subscriptions.create(&name, &definition, "").await.unwrap();
    let woken = async {
        while streams.subscriptions.get(&name).await.unwrap().state.generation == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), woken).await.expect("no wake was issued");
}
