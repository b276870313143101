//! A fork inherits durable data only, and keeps from retention just what it can read.

use serde_json::json;
use tailwater_conformance::{Deployment, JSON, Request, Setup, Stream, TEXT, eventually, on_each_store};

use crate::kit::{DURABILITY, SMALL_WINDOW, ephemeral, has_gap, read, trimmed};

on_each_store!(a_fork_inherits_durable_data_only, forks_pin_only_what_they_can_read);

/// So that rows can be counted.
const UNPACKED: &str = "packing.after = 'never'\n";

fn fork(new: &Stream, source: &Stream, offset: &str) -> Request {
    new.put().header("stream-forked-from", source.path()).header("stream-fork-offset", offset)
}

async fn a_fork_inherits_durable_data_only(setup: Setup) {
    let server = Deployment::with_config(setup, SMALL_WINDOW).await;
    let (source, child) = (server.stream("source", JSON), server.stream("child", JSON));
    source.put().header(DURABILITY, "ephemeral").body("1").await.expect(201);
    source.post("2").header(DURABILITY, "durable").await.expect(204);
    let middle = source.append("3").await;
    source.post("4").header(DURABILITY, "durable").await.expect(204);
    let end = source.append("5").await;

    fork(&child, &source, &end).await.expect(201).expect_header(DURABILITY, "durable");
    ephemeral(&child, "6").await;
    child.append("7").await;
    for (offset, expected) in
        [("-1", json!([2, 4, 6, 7])), (&middle, json!([4, 6, 7])), (&end, json!([6, 7]))]
    {
        let page = read(&child, offset).await;
        assert_eq!((page.json(), has_gap(&page)), (expected, false), "{offset}");
    }
    assert_eq!(read(&source, "-1").await.json(), json!([1, 2, 3, 4, 5]));
}

/// Waits until only this many rows are left, without the seconds between two looks at pinned rows.
async fn rows_fall_to(server: &Deployment, count: i64) {
    eventually(&format!("{count} rows are left"), async || {
        server.execute("UPDATE tailwater.garbage SET due_at = 0").await;
        server.rows("chunks").await <= count
    })
    .await;
    assert_eq!(server.rows("chunks").await, count);
}

async fn forks_pin_only_what_they_can_read(setup: Setup) {
    let mut server = Deployment::with_config(setup, UNPACKED).await;
    let streams =
        |server: &Deployment| ["source", "child", "grandchild"].map(|path| server.stream(path, TEXT));
    let [source, child, grandchild] = streams(&server);
    let mut offsets = vec![source.put().await.expect(201).offset()];
    // One row each.
    for part in ["00", "11", "22", "33", "44", "55", "66", "77"] {
        offsets.push(source.append(part).await);
    }
    fork(&child, &source, &offsets[5]).body("cc").await.expect(201);
    fork(&grandchild, &child, &offsets[2]).header("stream-fork-sub-offset", 1).await.expect(201);
    let limit = |path: &str, bytes: u32| {
        format!("{UNPACKED}[[streams.rules]]\nname = {path:?}\nretention.max_bytes = {bytes}\n")
    };

    server.restart_with(&limit("source", 2)).await;
    let [source, child, grandchild] = streams(&server);
    rows_fall_to(&server, 7).await;
    assert_eq!([source.text().await, child.text().await], ["77", "0011223344cc"]);
    let late = server.stream("late", TEXT);
    fork(&late, &source, &offsets[3]).await.expect_error(410, "OFFSET_TRIMMED");
    fork(&late, &source, &offsets[8]).await.expect(201);
    let page = read(&late, "-1").await;
    assert_eq!((page.text(), has_gap(&page)), ("77", true));

    // The fork of the deleted fork reads the first three rows, the late one the last, and nobody those between.
    child.delete().await.expect(204);
    rows_fall_to(&server, 4).await;
    assert_eq!(grandchild.text().await, "00112");

    server.restart_with(&limit("grandchild", 3)).await;
    let [source, _, grandchild] = streams(&server);
    trimmed(&grandchild, &offsets[0]).await;
    rows_fall_to(&server, 3).await;
    assert_eq!(grandchild.text().await, "112");

    grandchild.delete().await.expect(204);
    rows_fall_to(&server, 1).await;
    assert_eq!(source.text().await, "77");
    eventually("no clean-up is pending", async || {
        server.execute("UPDATE tailwater.garbage SET due_at = 0").await;
        server.rows("garbage").await == 0
    })
    .await;
}
