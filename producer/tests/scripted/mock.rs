//! An HTTP server that hands each request to the test, which answers it, drops it or leaves it waiting.

use std::{collections::HashMap, time::Duration};

use tailwater_producer::{Client, ClientBuilder, Message, RetryPolicy, StreamHandle};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinHandle,
};

pub const PROBE_SEQ: u64 = (1 << 53) - 1;
pub const JSON: (&str, &str) = ("content-type", "application/json");

/// Only a failing test waits this long.
pub async fn soon<T>(future: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("timed out")
}

pub fn spawn<T: Send + 'static>(
    future: impl IntoFuture<Output = T, IntoFuture: Send + 'static>,
) -> JoinHandle<T> {
    tokio::spawn(soon(future.into_future()))
}

pub fn number(value: u32) -> Message {
    Message::json(&value).unwrap()
}

pub fn quick_retries() -> RetryPolicy {
    RetryPolicy::default().initial_delay(Duration::from_millis(1)).max_delay(Duration::from_millis(10))
}

/// A port that is held, so that nothing else takes it, and that refuses connections.
pub fn refusing_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

pub struct Mock {
    listener: TcpListener,
    pub url: String,
}

impl Mock {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { url: format!("http://{}", listener.local_addr().unwrap()), listener }
    }

    pub fn client(&self) -> ClientBuilder {
        Client::builder(&self.url).retry(quick_retries())
    }

    pub fn stream(&self) -> StreamHandle {
        self.client().build().unwrap().stream("s").unwrap()
    }

    pub async fn next(&self) -> Call {
        soon(async {
            loop {
                if let Some(call) = Call::read(self.listener.accept().await.unwrap().0).await {
                    return call;
                }
            }
        })
        .await
    }

    /// The next `N` requests of a producer, in the order of their seqs.
    pub async fn batches<const N: usize>(&self) -> [Call; N] {
        let mut calls = Vec::new();
        for _ in 0..N {
            calls.push(self.next().await);
        }
        calls.sort_by_key(Call::seq);
        calls.try_into().ok().unwrap()
    }

    /// Answers a producer's probe as a server that has not seen its id.
    pub async fn probe(&self) {
        let probe = self.next().await;
        assert_eq!(probe.seq(), PROBE_SEQ);
        probe.gap(0).await;
    }
}

/// One request. Dropping it cuts the connection.
pub struct Call {
    pub method: String,
    pub target: String,
    pub headers: HashMap<String, String>,
    pub body: String,
    socket: BufReader<TcpStream>,
}

impl Call {
    async fn read(socket: TcpStream) -> Option<Self> {
        let mut socket = BufReader::new(socket);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            socket.read_line(&mut head).await.ok().filter(|read| *read > 0)?;
        }
        let mut words = head.split(' ').map(str::to_owned);
        let fields = head.lines().filter_map(|line| line.split_once(": "));
        let headers: HashMap<_, _> =
            fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        socket.read_exact(&mut body).await.ok()?;
        let body = String::from_utf8(body).unwrap();
        Some(Self { method: words.next()?, target: words.next()?, headers, body, socket })
    }

    pub fn query(&self) -> &str {
        self.target.split_once('?').map_or("", |(_, query)| query)
    }

    pub fn epoch(&self) -> u64 {
        self.headers["producer-epoch"].parse().unwrap()
    }

    pub fn seq(&self) -> u64 {
        self.headers["producer-seq"].parse().unwrap()
    }

    /// Sends a head without a length, so that the body ends when the call is dropped.
    pub async fn begin(&mut self, status: u16, headers: &[(&str, &str)]) {
        let fields: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write(format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{fields}\r\n")).await;
    }

    pub async fn write(&mut self, data: impl AsRef<[u8]>) {
        // The client may have hung up, which some tests intend.
        let _ = self.socket.write_all(data.as_ref()).await;
    }

    pub async fn reply(mut self, status: u16, headers: &[(&str, &str)], body: &str) {
        self.begin(status, headers).await;
        self.write(body).await;
    }

    pub async fn refuse(self, status: u16, code: &str) {
        self.reply(status, &[], &format!(r#"{{"error":{{"code":"{code}","message":"because"}}}}"#)).await;
    }

    /// Confirms a producer's batch: 200 for new and 204 for a duplicate. The offset is `o` and the seq.
    pub async fn confirm(self, status: u16) {
        let (epoch, seq) = (self.epoch().to_string(), self.seq().to_string());
        let closed = self.headers.get("stream-closed").cloned().unwrap_or_default();
        let offset = format!("o{seq}");
        let headers = [
            ("producer-epoch", &*epoch),
            ("producer-seq", &seq),
            ("stream-next-offset", &offset),
            ("stream-closed", &closed),
        ];
        self.reply(status, &headers, "").await;
    }

    pub async fn gap(self, expected: u64) {
        self.reply(409, &[("producer-expected-seq", &expected.to_string())], "").await;
    }

    pub async fn fence(self, epoch: u64) {
        self.reply(403, &[("producer-epoch", &epoch.to_string())], "").await;
    }

    /// Answers a read of a JSON stream. Each of `flags` is a header that is set to true.
    pub async fn page(self, offset: &str, flags: &[&str], body: &str) {
        let mut headers = vec![JSON, ("stream-next-offset", offset)];
        headers.extend(flags.iter().map(|flag| (*flag, "true")));
        self.reply(200, &headers, body).await;
    }

    pub async fn hung_up(mut self) {
        assert!(matches!(soon(self.socket.read(&mut [0])).await, Ok(0) | Err(_)));
    }
}
