//! Past each bound the answer is a refusal with `Retry-After`, others are served, and the room comes back.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tailwater_conformance::{Database, Node, TEXT, eventually, within};
use tokio::net::TcpStream;

use crate::support::{
    Bearer, Http, KEY, Watched, expect_overloaded, guarded, lock_head, over_each_http, token, unfinished,
};

over_each_http!(
    bytes_in_flight_are_bounded,
    queued_appends_are_bounded,
    live_readers_are_bounded,
    connections_are_bounded,
    each_credential_has_a_rate_of_its_own,
);

async fn bytes_in_flight_are_bounded(http: Http) {
    let limits = "[limits]\nmax_append_bytes = '300KiB'\nbytes_in_flight = '400KiB'";
    let server = Watched::start(Node::builder().config(limits)).await;
    let stream = http.client(&server).create("log", TEXT).await;
    let large = "x".repeat(200 << 10);

    let (body, rest) = unfinished(large.clone());
    let slow = tokio::spawn(stream.post(body).into_future());
    server.until("bytes_in_flight", large.len()).await;
    expect_overloaded(stream.post(large.clone()).await, "bytes");
    stream.append("small ").await;

    rest.send("!").unwrap();
    slow.await.unwrap().expect(204);
    server.until("bytes_in_flight", 0).await;
    stream.append(large.clone()).await;
    assert!(stream.text().await == format!("small {large}!{large}"));
}

#[tokio::test]
async fn small_bodies_that_stall_leave_room_for_others() {
    let limits = "[limits]\nmax_append_bytes = '300KiB'\nbytes_in_flight = '400KiB'\nbody_timeout = '1h'";
    let server = Watched::start(Node::builder().config(limits)).await;
    let stream = Http::One.client(&server).create("log", TEXT).await;
    let mut stalled = Vec::new();
    // Together they are as large as all the memory for small bodies.
    for count in 1..=10 {
        let (body, rest) = unfinished("x".repeat(10 << 10));
        stalled.push((tokio::spawn(stream.post(body).into_future()), rest));
        server.until("bytes_in_flight", count * (10 << 10)).await;
    }
    stream.append("whole").await;
}

async fn queued_appends_are_bounded(http: Http) {
    const BOUND: usize = 4;
    let database = Database::fresh().await;
    let config = format!("database_wait = '1h'\n[database]\nwriters = 1\n[limits]\nqueued_appends = {BOUND}");
    let server = Watched::start(Node::builder().database(&database).config(&config)).await;
    let client = http.client(&server);
    let (stuck, other) = (client.create("stuck", TEXT).await, client.create("other", TEXT).await);

    let lock = lock_head(&database, "stuck").await;
    let mut appends: FuturesUnordered<_> =
        (0..40).map(|_| tokio::spawn(stuck.post("x").into_future())).collect();
    while appends.len() > BOUND {
        expect_overloaded(within("an append is refused", appends.next()).await.unwrap().unwrap(), "writes");
    }
    other.append("not held up").await;
    assert!(server.metric("queue_depth").await > 0.0);

    drop(lock);
    let replies: Vec<_> = appends.map(|reply| reply.unwrap().status).collect().await;
    let stored = replies.iter().filter(|status| **status == 204).count();
    assert!(stored > 0 && replies.iter().all(|status| matches!(status, 204 | 503)), "{replies:?}");
    assert_eq!(stuck.text().await.len(), stored);
    server.until("queue_depth", 0).await;
}

async fn live_readers_are_bounded(http: Http) {
    let config = "long_poll_timeout = '1h'\nsse_max_age = '0s'\n[limits]\nlive_readers = 2";
    let server = Watched::start(Node::builder().config(config)).await;
    let stream = http.client(&server).create("log", TEXT).await;
    let mut sse = stream.sse("-1").await;
    let poll = tokio::spawn(stream.long_poll("-1").into_future());
    server.until("live_readers", 2).await;

    expect_overloaded(stream.get("offset=-1&live=sse").await, "live readers");
    expect_overloaded(stream.long_poll("-1").await, "live readers");
    stream.append("x").await;
    assert_eq!(stream.text().await, "x");
    assert_eq!(sse.next_data().await.0.data, "x");
    assert_eq!(poll.await.unwrap().expect(200).text(), "x");

    // Readers that hang up give their places back without waiting for data or a time-out.
    let abandoned = tokio::spawn(stream.long_poll("now").into_future());
    server.until("live_readers", 2).await;
    abandoned.abort();
    drop(sse);
    server.until("live_readers", 0).await;
}

async fn connections_are_bounded(http: Http) {
    let config = "sse_max_age = '0s'\n[limits]\nconnections = 2\nheader_timeout = '1h'";
    let server = Watched::start(Node::builder().config(config)).await;
    let stream = server.over_http2().create("log", TEXT).await;
    let mut sse = stream.sse("-1").await;
    let second = TcpStream::connect(server.address()).await.unwrap();
    server.until("connections", 2).await;

    let late = stream.via(&http.client(&server));
    expect_overloaded(late.post("refused").await, "connections");
    // Or an orchestrator would restart the node for being popular.
    http.client(&server).get("/healthz").await.expect(200);
    stream.append("admitted").await;
    assert_eq!(sse.next_data().await.0.data, "admitted");

    // A client that never pauses is not left for good on the connection that was one too many.
    drop(second);
    let is_served = async || late.head().try_send().await.is_ok_and(|reply| reply.status == 200);
    eventually("the late client is served", is_served).await;
}

/// One HTTP/2 connection can ask for hundreds.
#[tokio::test]
async fn large_pages_on_their_way_are_bounded() {
    let server = Node::builder().config("[limits]\nconnections = 2\nsend_timeout = '1h'").start().await;
    let stream = server.over_http2().create("log", TEXT).await;
    stream.append("x".repeat(15 << 20)).await;
    let unread =
        [stream.get("offset=-1").open().await.unwrap(), stream.get("offset=-1").open().await.unwrap()];
    expect_overloaded(stream.get("offset=-1").await, "pages");
    assert_eq!(stream.get("offset=-1&max-bytes=3").await.expect(200).text(), "xxx");

    drop(unread);
    eventually("a page has room again", async || stream.get("offset=-1").await.status == 200).await;
}

async fn each_credential_has_a_rate_of_its_own(http: Http) {
    let server = guarded().config("[limits]\nrequests_per_second = 2").start().await;
    let client = http.client(&server);
    let (stream, eager) = (client.stream("log", TEXT), token("log", "append"));
    stream.put().bearer(KEY).await.expect(201);

    let mut stored = 0;
    let refusal = loop {
        let reply = stream.post("x").bearer(&eager).await;
        if reply.status != 204 {
            break reply;
        }
        stored += 1;
        assert!(stored < 100, "no append was refused");
    };
    refusal.expect_error(429, "RATE_LIMITED").expect_header("retry-after", "1");
    assert!(stored >= 2);
    assert_eq!(stream.get("").bearer(&token("log", "read")).await.expect(200).text().len(), stored);
    for _ in 0..10 {
        client.get("/readyz").await.expect(200);
    }
    eventually("it may go on", async || stream.post("x").bearer(&eager).await.status == 204).await;
}
