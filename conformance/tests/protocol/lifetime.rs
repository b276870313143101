//! Creating, closing, expiring and deleting, and what readers see of them.

use std::time::Duration;

use tailwater_conformance::{Deployment, Setup, Sse, Stream, TEXT, eventually, on_each_setup, on_each_store};
use tokio::time::sleep;

on_each_setup!(
    live_readers_keep_a_stream_alive,
    live_readers_learn_of_a_delete,
    live_readers_learn_of_an_expiry
);
on_each_store!(
    stream_closed_is_true_in_any_case,
    a_repeated_put_matches_what_is_stored,
    an_expired_source_is_kept_for_its_forks,
);

async fn stream_closed_is_true_in_any_case(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("job", TEXT).await;
    for ignored in ["false", "yes", "1", ""] {
        let reply = stream.post("x").header("stream-closed", ignored).await.expect(204);
        assert_eq!(reply.header("stream-closed"), None);
    }
    stream.post("").header("stream-closed", "TRUE").await.expect(204).expect_header("stream-closed", "true");
    stream.post("x").await.expect_error(409, "STREAM_CLOSED");

    let born_closed = server.stream("done", TEXT);
    born_closed
        .put()
        .header("stream-closed", "True")
        .await
        .expect(201)
        .expect_header("stream-closed", "true");
}

async fn a_repeated_put_matches_what_is_stored(setup: Setup) {
    let server = Deployment::with_config(setup, "[[streams.rules]]\nname = \"ruled\"\nttl = \"1h\"").await;

    let dated = server.stream("dated", TEXT);
    let until = |instant| dated.put().header("stream-expires-at", instant);
    until("2099-01-01T00:00:00Z").await.expect(201);
    until("2099-01-01T02:00:00.000+02:00").await.expect(200);
    until("2099-01-01T00:00:01Z").await.expect_error(409, "STREAM_EXISTS");

    let source = server.stream("source", TEXT);
    source.put().header("stream-ttl", 3600).body("before").await.expect(201);
    let fork = server.stream("fork", TEXT);
    let branch = || fork.put().header("stream-forked-from", source.path());
    let at = branch().await.expect(201).offset();
    let later = source.append("after").await;
    branch().await.expect(200);
    branch().header("stream-fork-offset", at).header("stream-ttl", 3600).await.expect(200);
    branch().header("stream-fork-offset", later).await.expect_error(409, "STREAM_EXISTS");
    branch().header("stream-ttl", 60).await.expect_error(409, "STREAM_EXISTS");

    let ruled = server.create("ruled", TEXT).await;
    ruled.head().await.expect_header("stream-ttl", "3600");
    ruled.put().await.expect(200);
    ruled.put().header("stream-ttl", 3600).await.expect(200);
}

async fn live_readers_keep_a_stream_alive(setup: Setup) {
    let server = Deployment::with_config(setup, r#"long_poll_timeout = "1m""#).await;
    let with_ttl = async |path| {
        let stream = server.node(0).stream(path, TEXT);
        stream.put().header("stream-ttl", 3).await.expect(201);
        stream
    };
    let polled = with_ttl("polled").await;
    let poll = tokio::spawn(polled.via(server.node(1)).long_poll("-1").into_future());
    let followed = with_ttl("followed").await;
    let mut sse = followed.via(server.node(1)).sse("-1").await;

    // An unread stream is the clock. Its TTL is the longer, so the others need more than a first renewal.
    let unread = server.stream("unread", TEXT);
    unread.put().header("stream-ttl", 5).await.expect(201);
    eventually("the unread stream expires", async || unread.head().await.status == 404).await;

    followed.append("alive").await;
    polled.append("alive").await;
    assert_eq!(sse.next_data().await.0.data, "alive");
    assert_eq!(poll.await.unwrap().expect(200).text(), "alive");

    drop(sse);
    for stream in [followed, polled] {
        eventually("a stream that lost its reader expires", async || stream.head().await.status == 404).await;
    }
}

async fn expect_error_event(mut sse: Sse) {
    let error = sse.expect("error").await.json();
    assert_eq!(error["code"], "STREAM_NOT_FOUND");
    assert!(error["message"].as_str().is_some_and(|message| !message.is_empty()));
    assert!(sse.next().await.is_none());
}

async fn follow(stream: &Stream) -> Sse {
    let mut sse = stream.sse("-1").await;
    sse.expect("control").await;
    sse
}

async fn live_readers_learn_of_a_delete(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.node(1).create("doomed", TEXT).await;
    let poll = tokio::spawn(stream.long_poll("-1").into_future());
    let sse = follow(&stream).await;
    // Nothing shows that the poll is waiting. If it is not yet, its answer is the same.
    sleep(Duration::from_millis(100)).await;

    stream.via(server.node(0)).delete().await.expect(204);
    poll.await.unwrap().expect_error(404, "STREAM_NOT_FOUND");
    expect_error_event(sse).await;
}

async fn live_readers_learn_of_an_expiry(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.stream("doomed", TEXT);
    let soon = humantime::format_rfc3339_millis(std::time::SystemTime::now() + Duration::from_secs(3));
    stream.put().header("stream-expires-at", soon).await.expect(201);
    let sse = follow(&stream).await;

    stream.long_poll("-1").await.expect_error(404, "STREAM_NOT_FOUND");
    expect_error_event(sse).await;
}

async fn an_expired_source_is_kept_for_its_forks(setup: Setup) {
    let server = Deployment::start(setup).await;
    let source = server.stream("source", TEXT);
    source.put().header("stream-ttl", 2).body("inherited").await.expect(201);
    let fork = server.stream("fork", TEXT);
    fork.put().header("stream-forked-from", source.path()).header("stream-ttl", 3600).await.expect(201);

    eventually("the source expires", async || source.head().await.status != 200).await;
    source.get("offset=-1").await.expect_error(410, "STREAM_DELETED");
    source.post("x").await.expect_error(410, "STREAM_DELETED");
    source.delete().await.expect_error(410, "STREAM_DELETED");
    source.put().await.expect(409);
    assert_eq!(fork.text().await, "inherited");

    fork.delete().await.expect(204);
    eventually("the source is gone", async || source.head().await.status == 404).await;
    source.put().await.expect(201);
}
