//! Trimming by size and by age, and forgetting idle producers.

use std::time::{Duration, Instant};

use serde_json::json;
use tailwater_conformance::{Deployment, HURRY, JSON, Setup, TEXT, eventually, on_each_store};

use crate::kit::{ephemeral, events_until, has_gap, read, trimmed};

on_sqlite_and_cluster!(
    size_trims_whole_appends_while_the_stream_goes_on,
    age_trims_what_is_old_and_nothing_else,
    a_stream_can_be_trimmed_to_nothing_and_go_on,
    idle_producers_are_forgotten_only_where_a_rule_says_so,
);
on_each_store!(retention_follows_the_present_configuration);

fn rule(path: &str, retention: &str) -> String {
    format!(
        "packing.after = 'never'\n[[streams.rules]]\nname = {path:?}\nretention = {{ {retention} }}\nwindow.max_age = '1h'\n"
    )
}

async fn size_trims_whole_appends_while_the_stream_goes_on(setup: Setup) {
    let server = Deployment::with_config(setup, &rule("log", "max_bytes = 22")).await;
    let stream = server.create("log", JSON).await;
    // Nine bytes an append: the limit falls between two messages of the second.
    let first = stream.append("[10, 11, 12]").await;
    let second = stream.append("[20, 21, 22]").await;
    ephemeral(&stream, "0").await;
    stream.append("[30, 31, 32]").await;
    let tail = stream.append("[40, 41, 42]").await;

    assert_eq!(trimmed(&stream, &first).await, second);
    for live in ["long-poll", "sse"] {
        let refusal = stream.get(&format!("offset={first}&live={live}")).await;
        refusal.expect_error(410, "OFFSET_TRIMMED").expect_header("stream-start-offset", &second);
    }
    let kept = json!([0, 30, 31, 32, 40, 41, 42]);
    for (query, gap) in
        [("offset=-1".into(), true), (format!("offset={second}"), false), ("last=99".into(), true)]
    {
        let page = stream.get(&query).await.expect(200);
        assert_eq!(
            (page.json(), has_gap(&page), page.offset()),
            (kept.clone(), gap, tail.clone()),
            "{query}"
        );
    }
    let mut sse = stream.sse("-1").await;
    assert_eq!(events_until(&mut sse, &tail).await, (kept.as_array().unwrap().clone(), true));

    // The newest append stays, however large it is.
    let large = json!("x".repeat(20_000));
    let end = stream.append(large.to_string()).await;
    assert_eq!(events_until(&mut sse, &end).await, (vec![large.clone()], false));
    assert_eq!(trimmed(&stream, &second).await, tail);
    eventually("the trimmed rows are freed", async || server.rows("chunks").await == 1).await;
    assert_eq!(stream.messages().await, [large]);
}

async fn age_trims_what_is_old_and_nothing_else(setup: Setup) {
    let server = Deployment::with_config(setup, &rule("log", "max_age = \"1h\"")).await;
    let (stream, other) = (server.create("log", TEXT).await, server.create("other", TEXT).await);
    other.append("no rule, no retention").await;
    let start = stream.tail().await;
    let mut ends = Vec::new();
    for letter in ["a", "b", "c"] {
        ends.push(stream.append(letter.repeat(20_000)).await);
        // This leaves the first append 75 minutes old, the second 50 and the third 25.
        let age = "UPDATE tailwater.chunks SET committed_at = committed_at - 1500000000;
                   UPDATE tailwater.streams SET oldest_at = oldest_at - 1500000000";
        server.execute(age).await;
    }
    server.execute(HURRY).await;
    assert_eq!(trimmed(&stream, &start).await, ends[0]);
    assert!(stream.text().await == "b".repeat(20_000) + &"c".repeat(20_000));
    assert_eq!(other.text().await, "no rule, no retention");
}

async fn a_stream_can_be_trimmed_to_nothing_and_go_on(setup: Setup) {
    let server = Deployment::with_config(setup, &rule("log", "max_age = \"1s\"")).await;
    let stream = server.create("log", JSON).await;
    let (start, sent) = (stream.tail().await, Instant::now());
    let tail = stream.post("1").producer("p", 0, 0).await.expect(200).offset();
    assert_eq!(trimmed(&stream, &start).await, tail);
    assert!(sent.elapsed() >= Duration::from_secs(1));

    let page = read(&stream, "-1").await.expect_header("stream-up-to-date", "true");
    assert_eq!((page.json(), page.offset(), has_gap(&page)), (json!([]), tail.clone(), true));
    assert!(!has_gap(&read(&stream, &tail).await));
    stream.post("1").producer("p", 0, 0).await.expect(204);
    let next = stream.post("2").producer("p", 0, 1).await.expect(200).offset();
    assert!(next > tail);
    assert_eq!(trimmed(&stream, &tail).await, next);
}

async fn retention_follows_the_present_configuration(setup: Setup) {
    // `a` is written first, so once `z` is trimmed, `a` would have been too.
    let mut server = Deployment::with_config(setup, &rule("z", "max_bytes = 1")).await;
    let write = async |server: &Deployment, path: &str| {
        let stream = server.stream(path, TEXT);
        assert!(stream.put().await.status < 300);
        let start = stream.tail().await;
        stream.append("old ").await;
        stream.append("new ").await;
        start
    };
    let start = write(&server, "a").await;
    trimmed(&server.stream("z", TEXT), &write(&server, "z").await).await;
    assert_eq!(server.stream("a", TEXT).text().await, "old new ");

    server.restart_with(&rule("a", "max_bytes = 4")).await;
    trimmed(&server.stream("a", TEXT), &start).await;
    assert_eq!(server.stream("a", TEXT).text().await, "new ");

    server.restart_with(&rule("z", "max_bytes = 1")).await;
    write(&server, "a").await;
    trimmed(&server.stream("z", TEXT), &write(&server, "z").await).await;
    assert_eq!(server.stream("a", TEXT).text().await, "new old new ");
}

async fn idle_producers_are_forgotten_only_where_a_rule_says_so(setup: Setup) {
    let config = r#"streams.rules = [{ glob = "brief/*", producer_max_age = "1s" }]"#;
    let server = Deployment::with_config(setup, config).await;
    let [kept, closed, brief] = ["kept", "brief/closed", "brief/open"].map(|path| server.stream(path, TEXT));
    for stream in [&kept, &closed, &brief] {
        stream.put().await.expect(201);
    }
    // So many long ids overflow a head's list of producers, and the first of them move to rows.
    let producers: Vec<_> = (0..20).map(|number| format!("{number:01000}")).collect();
    for producer in &producers {
        kept.post("a").producer(producer, 3, 0).await.expect(200);
    }
    let kept_rows = server.rows("producers").await;
    assert!(kept_rows > 0);
    let close = || closed.post("a").producer("q", 3, 0).header("stream-closed", true);
    close().await.expect(200);
    let sent = Instant::now();
    for producer in &producers {
        brief.post("a").producer(producer, 3, 0).await.expect(200);
    }

    for producer in &producers {
        // Far ahead, so that it is refused at once, and is no use of the producer.
        let expected = async || brief.post("c").producer(producer, 3, 99).await.expect(409);
        let is_new = async || expected().await.header("producer-expected-seq") == Some("0");
        eventually("the producer is forgotten", is_new).await;
        assert!(sent.elapsed() >= Duration::from_secs(1));
    }
    assert_eq!(server.rows("producers").await, kept_rows);
    close().await.expect(204);
    for producer in &producers {
        kept.post("a").producer(producer, 3, 0).await.expect(204);
        brief.post("b").producer(producer, 0, 0).await.expect(200);
    }
    assert_eq!(brief.text().await, "a".repeat(20) + &"b".repeat(20));

    // A closed stream also keeps a closer that came after other producers.
    let shared = server.create("brief/shared", TEXT).await;
    for producer in &producers {
        shared.post("a").producer(producer, 0, 0).await.expect(200);
    }
    let close = || shared.post("a").producer("q", 0, 0).header("stream-closed", true);
    close().await.expect(200);
    for producer in ["r", "s"] {
        brief.post("c").producer(producer, 3, 0).await.expect(200);
    }
    let probe = async || brief.post("c").producer("s", 3, 99).await.expect(409);
    let is_new = async || probe().await.header("producer-expected-seq") == Some("0");
    eventually("a later producer is forgotten", is_new).await;
    close().await.expect(204);
}
