//! Credentials, metrics and awkward clients that several modules need.

use std::io;
use std::ops::Deref;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use jsonwebtoken::{EncodingKey, Header};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, PgConnection};
use tailwater_conformance::{Database, Endpoint, Node, NodeBuilder, Port, Reply, Request, eventually};
use tokio::sync::oneshot;

pub const KEY: &str = "service-key-5f1c9a7e";
pub const SECRET: &str = "a-secret-of-thirty-two-bytes-7d3b";

/// A node that asks for [`KEY`], or a token signed with [`SECRET`].
pub fn guarded() -> NodeBuilder {
    Node::builder().flag("--api-key", KEY).flag("--jwt-secret", SECRET)
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Good for an hour. `allow` has spaces between the permissions.
pub fn claims(stream: &str, allow: &str) -> Value {
    let allow: Vec<_> = allow.split_whitespace().collect();
    json!({ "exp": now() + 3600, "grants": [{ "stream": stream, "allow": allow }] })
}

/// As a back end would, without any of Tailwater's code.
pub fn sign(claims: &Value, secret: &str) -> String {
    let key = EncodingKey::from_secret(secret.as_bytes()).unwrap();
    jsonwebtoken::encode(&Header::default(), claims, &key).unwrap()
}

pub fn token(stream: &str, allow: &str) -> String {
    sign(&claims(stream, allow), SECRET)
}

pub trait Bearer {
    fn bearer(self, credential: &str) -> Self;
}

impl Bearer for Request {
    fn bearer(self, credential: &str) -> Self {
        self.header("authorization", format!("Bearer {credential}"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Http {
    One,
    Two,
}

impl Http {
    /// A client that shares no connection with any other.
    pub fn client(self, server: &Endpoint) -> Endpoint {
        match self {
            Self::One => Endpoint::new(server.url()),
            Self::Two => server.over_http2(),
        }
    }
}

/// Makes the tests `NAME::http1` and `NAME::http2` of each `async fn NAME(Http)`.
macro_rules! over_each_http {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            #[tokio::test]
            async fn http1() {
                super::$test($crate::support::Http::One).await;
            }

            #[tokio::test]
            async fn http2() {
                super::$test($crate::support::Http::Two).await;
            }
        })+
    };
}
pub(crate) use over_each_http;

/// A node with its metrics on another address, where looking at them disturbs nothing.
pub struct Watched {
    pub node: Node,
    pub metrics: Endpoint,
    _port: Port,
}

impl Watched {
    pub async fn start(node: NodeBuilder) -> Self {
        let port = Port::claim();
        let node = node.flag("--metrics-listen", port.address().to_string()).start().await;
        Self { node, metrics: Endpoint::new(&format!("http://{}", port.address())), _port: port }
    }

    /// `series` is a name without `tailwater_`, and any labels.
    pub async fn metric(&self, series: &str) -> f64 {
        let reply = self.metrics.get("/metrics").await.expect(200);
        let prefix = format!("tailwater_{series} ");
        let value = reply.text().lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {series} in:\n{}", reply.text())).parse().unwrap()
    }

    pub async fn until(&self, series: &str, value: usize) {
        eventually(&format!("{series} is {value}"), async || self.metric(series).await == value as f64).await;
    }
}

impl Deref for Watched {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

/// A body that stops after `first`. What is sent on the channel ends it.
pub fn unfinished(first: impl Into<Bytes>) -> (reqwest::Body, oneshot::Sender<&'static str>) {
    let (sender, rest) = oneshot::channel::<&'static str>();
    let rest = stream::once(async { rest.await.map(Bytes::from).map_err(io::Error::other) });
    (reqwest::Body::wrap_stream(stream::iter([Ok(first.into())]).chain(rest)), sender)
}

/// Keeps writes to a stream waiting, until the connection is dropped.
pub async fn lock_head(database: &Database, path: &str) -> PgConnection {
    let mut connection = database.connect().await;
    let lock = format!("BEGIN; SELECT FROM tailwater.streams WHERE path = '{path}' FOR UPDATE");
    sqlx::raw_sql(AssertSqlSafe(lock)).execute(&mut connection).await.unwrap();
    connection
}

#[track_caller]
pub fn expect_overloaded(reply: Reply, cause: &str) {
    let reply = reply.expect_error(503, "OVERLOADED").expect_header("retry-after", "1");
    assert!(reply.error().1.contains(cause), "{reply:?}");
}
