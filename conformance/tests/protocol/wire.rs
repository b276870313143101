//! Requests sent exactly as written, where an HTTP client would tidy or refuse them.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tailwater_conformance::{Endpoint, Reply, within};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Sends a request without normalising its target.
pub async fn send(server: &Endpoint, request: http::request::Builder, body: &[u8]) -> Reply {
    let request = request.header("host", server.address().to_string());
    let request = request.body(Full::new(Bytes::copy_from_slice(body))).unwrap();
    let socket = TokioIo::new(TcpStream::connect(server.address()).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    within("a reply arrives", async {
        let (head, body) = sender.send_request(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    })
    .await
}

/// Sends bytes, and returns the connection with nothing read from it.
pub async fn write(server: &Endpoint, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).await.unwrap();
    socket.write_all(bytes.as_bytes()).await.unwrap();
    socket
}

/// All that the server says until it closes the connection.
pub async fn read_to_end(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    // A server that closes with input unread resets the connection, after its answer.
    let _ = within("the server hangs up", socket.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into_owned()
}
