//! Slow clients are cut off, alone. Each test shortens one time-out and puts the others out of reach.

use std::time::Duration;

use tailwater_conformance::{Node, Stream, TEXT, within};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Http, Watched, over_each_http, unfinished};

/// The preface and empty settings.
const HTTP2_START: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// The start of a HEADERS frame of 16,000 bytes on stream 1.
const HTTP2_LONG_HEADERS: &[u8] = b"\0\x3e\x80\x01\x05\0\0\0\x01";

over_each_http!(
    slow_headers_time_out,
    slow_bodies_time_out,
    idle_connections_are_closed,
    readers_that_never_read_are_cut_off,
);

async fn with_short(timeout: &str) -> Watched {
    let limits = ["header_timeout", "body_timeout", "send_timeout", "idle_timeout"]
        .map(|name| format!("{name} = '{}'", if name == timeout { "1s" } else { "1h" }));
    Watched::start(Node::builder().config(&format!("sse_max_age = '0s'\n[limits]\n{}", limits.join("\n"))))
        .await
}

/// More than the sockets on both sides can hold.
async fn fill(stream: &Stream) {
    for _ in 0..3 {
        stream.append(vec![b'x'; 8 << 20]).await;
    }
}

async fn slow_headers_time_out(http: Http) {
    let server = with_short("header_timeout").await;
    let stream = http.client(&server).create("log", TEXT).await;
    let mut bystander = stream.sse("-1").await;

    let start = match http {
        Http::One => b"GET /healthz HTTP/1.1\r\nx-slow: ".to_vec(),
        Http::Two => [HTTP2_START, HTTP2_LONG_HEADERS].concat(),
    };
    let mut silent = TcpStream::connect(server.address()).await.unwrap();
    let mut dribbling = TcpStream::connect(server.address()).await.unwrap();
    dribbling.write_all(&start).await.unwrap();
    within("a client that keeps sending headers is cut off", async {
        while dribbling.write_all(b"a").await.is_ok() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
    within("a silent client is cut off", silent.read_to_end(&mut Vec::new())).await.ok();

    stream.append("x").await;
    assert_eq!(bystander.next_data().await.0.data, "x");
}

async fn slow_bodies_time_out(http: Http) {
    let server = with_short("body_timeout").await;
    let stream = http.client(&server).create("log", TEXT).await;
    let mut bystander = stream.sse("-1").await;

    let (body, _rest) = unfinished("never finished");
    stream.post(body).await.expect_error(408, "REQUEST_TIMEOUT");
    server.until("bytes_in_flight", 0).await;
    stream.append("x").await;
    assert_eq!(bystander.next_data().await.0.data, "x");
}

async fn idle_connections_are_closed(http: Http) {
    let server = with_short("idle_timeout").await;
    let stream = server.over_http2().create("log", TEXT).await;
    let mut waiting = stream.via(&http.client(&server)).sse("-1").await;

    let mut idle = TcpStream::connect(server.address()).await.unwrap();
    let request = if http == Http::One { b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n" } else { HTTP2_START };
    idle.write_all(request).await.unwrap();
    let mut answer = Vec::new();
    within("an idle connection is closed", idle.read_to_end(&mut answer)).await.ok();
    assert!(!answer.is_empty());

    stream.via(&server).append("x").await;
    assert_eq!(waiting.next_data().await.0.data, "x");
}

async fn readers_that_never_read_are_cut_off(http: Http) {
    let server = with_short("send_timeout").await;
    let client = server.over_http2();
    let (quiet, large) = (client.create("quiet", TEXT).await, client.create("large", TEXT).await);
    let mut bystander = quiet.sse("-1").await;
    fill(&large).await;

    for query in ["offset=-1", "offset=-1&live=sse"] {
        let reader = large.via(&http.client(&server));
        let stalled = reader.get(query).open().await.unwrap();
        assert_eq!(stalled.status(), 200);
        server.until("connections", 1).await;
        assert!(stalled.bytes().await.is_err(), "a response that was cut short seemed whole");
    }
    quiet.append("x").await;
    assert_eq!(bystander.next_data().await.0.data, "x");
}

/// A proxy carries many clients' requests on one connection.
#[tokio::test]
async fn a_stalled_http2_response_does_not_take_its_connection_with_it() {
    let server = with_short("send_timeout").await;
    let proxy = server.over_http2();
    let (quiet, large) = (proxy.create("quiet", TEXT).await, proxy.create("large", TEXT).await);
    let mut bystander = quiet.sse("-1").await;
    fill(&large).await;

    let stalled = large.get("offset=-1&live=sse").open().await.unwrap();
    server.until("live_readers", 1).await;
    quiet.append("x").await;
    assert_eq!(bystander.next_data().await.0.data, "x");
    assert!(stalled.bytes().await.is_err(), "a response that was cut short seemed whole");
}
