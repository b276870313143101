//! Ephemeral messages reach every kind of reader, on any node, in one order with the durable ones.

use serde_json::{Value, json};
use tailwater_conformance::{
    Deployment, JSON, Setup, Stream, TEXT, javascript, on_each_setup, on_each_store, output_of,
};

use crate::kit::{DURABILITY, SMALL_WINDOW, drop_ephemeral, ephemeral, events_until, has_gap, read};

on_sqlite_and_cluster!(
    a_mixed_stream_is_read_live_and_later_holds_only_durable_messages,
    concurrent_writers_of_both_kinds_give_all_readers_one_order,
    the_stock_client_reads_a_mixed_stream,
    the_stock_client_reads_appends_of_the_full_size,
);
on_each_setup!(a_producer_is_deduplicated_and_closes_with_ephemeral_batches);
on_each_store!(responses_with_ephemeral_messages_are_never_stored);

const LARGE_WINDOW: &str = r#"
[[streams.rules]]
glob = "**"
window = { max_age = "1h", max_bytes = "1GiB" }
"#;

async fn poll_until_closed(stream: Stream, mut offset: String) -> Vec<Value> {
    let mut messages = Vec::new();
    loop {
        let page = stream.long_poll(&offset).await;
        assert!(!has_gap(&page), "{page:?}");
        if page.status != 204 {
            messages.extend(page.clone().expect(200).messages());
        }
        if page.header("stream-closed").is_some() {
            return messages;
        }
        offset = page.offset();
    }
}

async fn a_mixed_stream_is_read_live_and_later_holds_only_durable_messages(setup: Setup) {
    let server = Deployment::with_config(setup, SMALL_WINDOW).await;
    let writer = server.node(0).create("chat", JSON).await;
    let reader = writer.via(server.node(1));
    let mut offsets = vec![writer.tail().await];
    let mut sse = reader.sse("now").await;

    let is_durable = |n: usize| n % 5 == 1 || n % 5 == 2;
    for n in 0..14 {
        let mode = if is_durable(n) { "durable" } else { "ephemeral" };
        let append = writer.post(n.to_string()).header(DURABILITY, mode);
        let (polled, appended) =
            tokio::join!(reader.long_poll(&offsets[n]).into_future(), append.into_future());
        let offset = appended.expect(204).offset();
        assert!(offset > offsets[n]);
        assert_eq!(
            (polled.messages(), polled.offset(), has_gap(&polled)),
            (vec![json!(n)], offset.clone(), false)
        );
        assert_eq!(events_until(&mut sse, &offset).await, (vec![json!(n)], false));
        offsets.push(offset);
    }
    for (n, offset) in offsets.iter().enumerate() {
        let page = read(&reader, offset).await;
        assert_eq!((page.json(), has_gap(&page)), (json!(Vec::from_iter(n..14)), false));
    }

    drop_ephemeral(&writer).await;
    let tail = writer.tail().await;
    let last = writer.append("14").await;
    for (n, offset) in offsets.iter().enumerate() {
        let durable: Vec<_> = (n..14).filter(|n| is_durable(*n)).chain([14]).map(Value::from).collect();
        for page in [read(&reader, offset).await, reader.long_poll(offset).await] {
            assert_eq!(
                (page.messages(), page.offset(), has_gap(&page)),
                (durable.clone(), last.clone(), true)
            );
        }
        assert_eq!(events_until(&mut reader.sse(offset).await, &last).await, (durable, true));
    }
    assert!(!has_gap(&read(&reader, &tail).await), "this reader had seen all that was dropped");
}

async fn concurrent_writers_of_both_kinds_give_all_readers_one_order(setup: Setup) {
    let server = Deployment::with_config(setup, LARGE_WINDOW).await;
    let stream = server.create("chat", JSON).await;
    let mut sse = stream.via(server.node(0)).sse("-1").await;
    let polled = tokio::spawn(poll_until_closed(stream.via(server.node(1)), "-1".into()));

    let write = async |writer: usize| {
        let stream = stream.via(server.node(writer));
        for n in 0..25 {
            let mode = if (n + writer).is_multiple_of(3) { "durable" } else { "ephemeral" };
            stream
                .post(json!({ "by": writer, "n": n }).to_string())
                .header(DURABILITY, mode)
                .await
                .expect(204);
        }
    };
    futures_util::future::join_all((0..8).map(write)).await;
    let end = stream.close().await;

    let all = stream.messages().await;
    for writer in 0..8 {
        let own: Vec<_> =
            all.iter().filter(|message| message["by"] == writer).map(|m| m["n"].clone()).collect();
        assert_eq!(json!(own), json!(Vec::from_iter(0..25)));
    }
    assert_eq!(polled.await.unwrap(), all);
    assert_eq!(events_until(&mut sse, &end).await, (all, false));
}

async fn run_stock_client(setup: Setup, scenario: &str) {
    let server = Deployment::with_config(setup, LARGE_WINDOW).await;
    let mut script = javascript("clients/ephemeral.js");
    script.args([scenario, server.node(0).url(), server.node(1).url()]);
    assert_eq!(output_of(script).await, "ok\n");
    assert!(server.rows("chunks").await <= 10, "ephemeral messages were stored as durable ones");
}

async fn the_stock_client_reads_a_mixed_stream(setup: Setup) {
    run_stock_client(setup, "mixed").await;
}

async fn the_stock_client_reads_appends_of_the_full_size(setup: Setup) {
    run_stock_client(setup, "large").await;
}

async fn a_producer_is_deduplicated_and_closes_with_ephemeral_batches(setup: Setup) {
    let server = Deployment::with_config(setup, LARGE_WINDOW).await;
    let stream = server.create("typing", TEXT).await;
    let send = |seq: u64| stream.post(seq.to_string()).header(DURABILITY, "ephemeral").producer("p", 0, seq);
    send(0).await.expect(200);
    send(0).await.expect(204);
    send(1).header("stream-closed", true).await.expect(200);
    let page = read(&stream, "-1").await.expect_header("stream-closed", "true");
    assert_eq!((page.text(), server.rows("chunks").await), ("01", 0));
}

async fn responses_with_ephemeral_messages_are_never_stored(setup: Setup) {
    let server = Deployment::with_config(setup, LARGE_WINDOW).await;
    let stream = server.create("chat", JSON).await;
    let start = stream.tail().await;
    stream.append("1").await;
    ephemeral(&stream, "2").await;
    stream.append("3").await;

    let durable = stream.get(&format!("offset={start}&limit=1")).await.expect(200);
    assert!(durable.header("cache-control").unwrap().contains("max-age"), "{durable:?}");
    for from in ["-1", &start] {
        for rest in ["", "&limit=2", "&live=long-poll"] {
            stream
                .get(&format!("offset={from}{rest}"))
                .await
                .expect(200)
                .expect_header("cache-control", "no-store");
        }
        assert!(stream.sse(from).await.headers()["cache-control"].to_str().unwrap().contains("no-store"));
    }
}
