//! When rows become segments, and that nobody can tell.

use serde_json::json;
use tailwater_conformance::{Deployment, HURRY, JSON, Setup, Stream, TEXT, eventually, on_each_store};

use crate::kit::{NEVER, PACK_AT_ONCE, metric, until_rows};

on_each_store!(
    a_stream_is_packed_once_closed_or_quiet_and_a_busy_one_behind_its_tail,
    rare_messages_share_a_segment,
    packed_data_is_trimmed_and_freed_around_a_fork,
);

async fn a_stream_is_packed_once_closed_or_quiet_and_a_busy_one_behind_its_tail(setup: Setup) {
    let server = Deployment::with_config(setup, "packing.after = '1h'").await;
    let mut streams = Vec::new();
    for (path, token) in [("closed", "a".to_owned()), ("open", "b".into()), ("busy", "c".repeat(7000))] {
        let stream = server.create(path, TEXT).await;
        for seq in 0..12 {
            stream.post(token.clone()).producer("p", 0, seq).await.expect(200);
        }
        streams.push((stream, token.repeat(12)));
    }
    streams[0].0.close().await;
    let until_left = async |rows| {
        eventually("the rows are packed", async || {
            server.execute(HURRY).await;
            server.rows("chunks").await == rows
        })
        .await;
    };
    until_left(12 + 1).await;
    assert_eq!(server.rows("segments").await, 2);

    server.execute("UPDATE tailwater.chunks SET committed_at = committed_at - 10800000000").await;
    until_left(0).await;
    until_rows(&server, "work", 0).await;
    assert!(metric(&server, r#"stored_bytes{age="segments"}"#).await > 0.0);
    for (stream, text) in &streams[1..] {
        stream.post("!").producer("p", 0, 11).await.expect(204);
        stream.post("!").producer("p", 0, 12).await.expect(200);
        assert_eq!(stream.text().await, format!("{text}!"));
    }
    assert_eq!(server.rows("work").await, 2);
}

async fn rare_messages_share_a_segment(setup: Setup) {
    let server = Deployment::with_config(setup, PACK_AT_ONCE).await;
    let stream = server.create("room", JSON).await;
    for message in ["1", "[2, 3]"] {
        stream.append(message).await;
        until_rows(&server, "chunks", 0).await;
    }
    assert_eq!((server.rows("segments").await, json!(stream.messages().await)), (1, json!([1, 2, 3])));
}

async fn packed_data_is_trimmed_and_freed_around_a_fork(setup: Setup) {
    const SEGMENT: usize = 256 << 10;
    let mut server = Deployment::with_config(setup, PACK_AT_ONCE).await;
    let (source, fork) = (server.create("source", TEXT).await, server.stream("fork", TEXT));
    for letter in ["a", "b", "c", "d"] {
        source.append(letter.repeat(SEGMENT)).await;
        if letter == "a" {
            fork.put().header("stream-forked-from", source.path()).await.expect(201);
        }
    }
    until_rows(&server, "chunks", 0).await;
    // By position and not by count: a letter is in two segments if packing met it while the stream was busy.
    let unneeded = format!("segments WHERE position >= {SEGMENT} AND position < {}", 3 * SEGMENT);
    assert!(server.rows(&unneeded).await >= 2);
    server
        .restart_with(&format!(
            "{PACK_AT_ONCE}streams.rules = [{{ name = 'source', retention.max_bytes = 1 }}]"
        ))
        .await;
    until_rows(&server, &unneeded, 0).await;
    let (source, fork) = (source.via(&server), fork.via(&server));
    assert!([source.text().await, fork.text().await] == ["d", "a"].map(|letter| letter.repeat(SEGMENT)));
    for stream in [source, fork] {
        stream.delete().await.expect(204);
    }
    until_rows(&server, "segments", 0).await;
}

/// What a client or a cache can see of each answer.
async fn answers(stream: &Stream, offsets: &[String]) -> Vec<String> {
    let queries = offsets.iter().flat_map(|at| [format!("offset={at}"), format!("offset={at}&limit=2")]);
    let mut answers = Vec::new();
    for query in queries.chain([1, 5, 999].map(|count| format!("last={count}"))) {
        let mut reply = stream.get(&query).await.expect(200);
        ["date", "x-request-id"].into_iter().for_each(|name| drop(reply.headers.remove(name)));
        answers.push(format!("{query}: {} {:?}", reply.text(), reply.headers));
    }
    answers
}

#[tokio::test]
async fn every_answer_stays_the_same_and_sql_can_read_the_data() {
    let window = "streams.rules = [{ glob = '**', window.max_age = '1h' }]";
    let mut server = Deployment::with_config(Setup::Postgres, &format!("{NEVER}{window}")).await;
    let (stream, mut offsets) = (server.create("chat", JSON).await, vec!["-1".to_owned()]);
    for (body, mode) in
        [("[1, 2]", "durable"), ("3", "ephemeral"), ("\"é\"", "durable"), ("[4, 5, 6]", "durable")]
    {
        offsets.push(stream.post(body).header("stream-durability", mode).await.expect(204).offset());
    }
    let before = answers(&stream, &offsets).await;
    server.restart_with(&format!("{PACK_AT_ONCE}{window}")).await;
    until_rows(&server, "chunks", 0).await;
    assert_eq!(answers(&stream.via(&server), &offsets).await, before);
    assert_eq!(server.rows(r#"segments WHERE convert_from(data, 'UTF8') = '1,2,"é",4,5,6,'"#).await, 1);

    server.execute("UPDATE tailwater.segments SET data = overlay(data PLACING '7' FROM 1)").await;
    stream.via(&server).get("offset=-1&limit=1").await.expect_error(500, "INTERNAL");
    eventually("the log names it", async || server.node(0).logs().contains("at position 0 is damaged")).await;
}

#[tokio::test]
async fn a_node_and_its_reader_that_were_frozen_catch_up_with_packed_data() {
    let server = Deployment::with_config(Setup::Cluster, "packing.after = '1h'\nsse_max_age = '0s'").await;
    let (asleep, awake) = (server.node(0), server.node(1));
    let stream = asleep.create("log", TEXT).await;
    let mut sse = stream.sse(&stream.append("first").await).await;
    asleep.freeze();
    let mut expected = "x".repeat(80_000);
    stream.via(awake).append(expected.clone()).await;
    eventually("all but the last row is packed", async || {
        server.execute(HURRY).await;
        server.rows("chunks").await == 1
    })
    .await;
    asleep.thaw();

    stream.append("last").await;
    expected += "last";
    let mut heard = String::new();
    while heard.len() < expected.len() {
        heard += &sse.next_data().await.0.data;
    }
    assert!(heard == expected && stream.text().await == format!("first{expected}"));
}
