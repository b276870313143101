//! Plain HTTP requests, with no retries and no knowledge of the protocol beyond its URLs.

use std::fmt::Display;
use std::net::SocketAddr;

use futures_util::future::BoxFuture;
use http::Method;
use reqwest::{Body, Client, RequestBuilder};

use crate::{PATIENCE, Reply, Sse};

pub const TEXT: &str = "text/plain";
pub const JSON: &str = "application/json";
pub const BINARY: &str = "application/octet-stream";

/// A node or a load balancer, and a pool of connections to it.
#[derive(Debug, Clone)]
pub struct Endpoint {
    client: Client,
    url: String,
}

impl Endpoint {
    /// `url` is like `http://127.0.0.1:4437`.
    pub fn new(url: &str) -> Self {
        Self::with(Client::builder(), url)
    }

    /// The same server over cleartext HTTP/2, on one new connection.
    pub fn over_http2(&self) -> Self {
        Self::with(Client::builder().http2_prior_knowledge(), &self.url)
    }

    fn with(client: reqwest::ClientBuilder, url: &str) -> Self {
        // No TLS is spoken, and loading the system's certificates is slow.
        let client = client.no_proxy().tls_certs_only([]).read_timeout(PATIENCE);
        // Otherwise it would send `Accept-Encoding` and decode the answer unasked.
        let client = client.no_gzip();
        // Below a node's idle timeout, so that no request is sent on a connection that is closing.
        let client = client.pool_idle_timeout(std::time::Duration::from_secs(60));
        Self { client: client.build().expect("cannot build an HTTP client"), url: url.to_owned() }
    }

    /// Without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn address(&self) -> SocketAddr {
        self.url.trim_start_matches("http://").parse().expect("the URL holds no socket address")
    }

    /// `target` is a path and query, starting with a slash.
    pub fn request(&self, method: Method, target: &str) -> Request {
        Request(self.client.request(method, format!("{}{target}", self.url)))
    }

    pub fn get(&self, target: &str) -> Request {
        self.request(Method::GET, target)
    }

    /// A handle on `/v1/stream/{path}`, which need not exist.
    pub fn stream(&self, path: &str, content_type: &str) -> Stream {
        Stream {
            endpoint: self.clone(),
            path: format!("/v1/stream/{path}"),
            content_type: content_type.into(),
        }
    }

    /// Creates a new, empty stream.
    pub async fn create(&self, path: &str, content_type: &str) -> Stream {
        let stream = self.stream(path, content_type);
        stream.put().await.expect(201);
        stream
    }
}

/// One stream, reached through one endpoint.
#[derive(Debug, Clone)]
pub struct Stream {
    endpoint: Endpoint,
    path: String,
    content_type: String,
}

impl Stream {
    /// The same stream through another node.
    pub fn via(&self, endpoint: &Endpoint) -> Self {
        Self { endpoint: endpoint.clone(), ..self.clone() }
    }

    /// From `/v1/stream/` on, as `Stream-Forked-From` wants it.
    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn url(&self) -> String {
        format!("{}{}", self.endpoint.url, self.path)
    }

    pub fn request(&self, method: Method) -> Request {
        self.endpoint.request(method, &self.path)
    }

    pub fn put(&self) -> Request {
        self.request(Method::PUT).header("content-type", &self.content_type)
    }

    pub fn post(&self, body: impl Into<Body>) -> Request {
        self.request(Method::POST).header("content-type", &self.content_type).body(body)
    }

    pub fn get(&self, query: &str) -> Request {
        self.endpoint.get(&format!("{}?{query}", self.path))
    }

    pub fn head(&self) -> Request {
        self.request(Method::HEAD)
    }

    pub fn delete(&self) -> Request {
        self.request(Method::DELETE)
    }

    /// An append that must succeed. Returns the new tail.
    pub async fn append(&self, body: impl Into<Body>) -> String {
        self.post(body).await.expect(204).offset()
    }

    /// A close that must succeed. Returns the final offset.
    pub async fn close(&self) -> String {
        self.post("").header("stream-closed", true).await.expect(204).offset()
    }

    pub async fn tail(&self) -> String {
        self.head().await.expect(200).offset()
    }

    pub fn long_poll(&self, offset: &str) -> Request {
        self.get(&format!("offset={offset}&live=long-poll"))
    }

    pub async fn sse(&self, offset: &str) -> Sse {
        self.get(&format!("offset={offset}&live=sse")).sse().await
    }

    /// Catch-up reads from the start until one is up to date.
    pub async fn pages(&self) -> Vec<Reply> {
        let mut pages = Vec::new();
        let mut offset = "-1".to_owned();
        loop {
            let page = self.get(&format!("offset={offset}")).await.expect(200);
            let (next, done) = (page.offset(), page.header("stream-up-to-date").is_some());
            pages.push(page);
            if done {
                return pages;
            }
            assert_ne!(next, offset, "a page is neither up to date nor a step forward");
            offset = next;
        }
    }

    /// All of a stream that is not JSON.
    pub async fn bytes(&self) -> Vec<u8> {
        self.pages().await.iter().map(|page| &page.body[..]).collect::<Vec<_>>().concat()
    }

    pub async fn text(&self) -> String {
        String::from_utf8(self.bytes().await).expect("the stream is not UTF-8")
    }

    /// All of a JSON stream.
    pub async fn messages(&self) -> Vec<serde_json::Value> {
        self.pages().await.iter().flat_map(Reply::messages).collect()
    }
}

/// Awaiting it gives the whole [`Reply`], and panics if there is none.
#[derive(Debug)]
#[must_use = "a request is sent when it is awaited"]
pub struct Request(RequestBuilder);

impl Request {
    pub fn header(self, name: &str, value: impl Display) -> Self {
        self.raw_header(name, value.to_string().as_bytes())
    }

    /// For a value that is not UTF-8.
    pub fn raw_header(self, name: &str, value: &[u8]) -> Self {
        Self(self.0.header(name, value))
    }

    pub fn headers(self, headers: &[(&str, &str)]) -> Self {
        headers.iter().fold(self, |request, (name, value)| request.header(name, value))
    }

    pub fn producer(self, id: &str, epoch: u64, seq: u64) -> Self {
        self.header("producer-id", id).header("producer-epoch", epoch).header("producer-seq", seq)
    }

    pub fn version(self, version: http::Version) -> Self {
        Self(self.0.version(version))
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self(self.0.body(body))
    }

    /// For when the connection is expected to fail.
    pub async fn try_send(self) -> reqwest::Result<Reply> {
        let response = self.open().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Reply { status, headers, body: response.bytes().await? })
    }

    /// Waits for the headers alone.
    pub async fn open(self) -> reqwest::Result<reqwest::Response> {
        self.0.send().await
    }

    /// Opens a response that must be an event stream.
    pub async fn sse(self) -> Sse {
        Sse::new(self.open().await.expect("the SSE request failed")).await
    }
}

impl IntoFuture for Request {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.try_send().await.expect("the request failed") })
    }
}
