use std::{fmt, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use http::Method;
use serde::Deserialize;
use url::Url;

use crate::{
    Result,
    transport::{Request, Transport},
};

/// What the streams under a prefix take up. See [`Client::usage`](crate::Client::usage).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// How many there are.
    pub streams: u64,
    /// Their durable data. What forks share counts once, for the stream that it was appended to.
    pub bytes: u64,
}

/// What is left under a prefix, before, during or after its erasure. See [`Client::erasure`](crate::Client::erasure).
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Erasure {
    /// Whether an erasure of this prefix is under way.
    pub running: bool,
    /// The streams that exist.
    pub streams: u64,
    /// The data that they, or forks of them, can read.
    pub bytes: u64,
    /// Deleted or trimmed streams whose data is still being freed.
    pub freeing: u64,
    /// Objects in the archive that still hold freed data, beside that of other streams.
    pub objects: u64,
    /// How many forks of its streams lie outside the prefix. Each keeps what it inherited, and its source's path.
    pub fork_count: u64,
    /// Those among the first 1,000 of them that the caller may read or delete.
    pub forks: Vec<String>,
}

/// A request to erase all under a prefix. It resolves once the server has recorded it.
///
/// It is retried, and each attempt takes in the streams that exist by then.
#[must_use = "nothing is sent until it is awaited"]
pub struct Erase {
    transport: Arc<Transport>,
    request: Request,
}

pub(crate) fn about(method: Method, url: &Url, prefix: &str) -> Request {
    Request { query: vec![("prefix", prefix.into())], ..Request::new(method, url) }
}

impl Erase {
    pub(crate) fn new(transport: Arc<Transport>, request: Request) -> Self {
        Self { transport, request }
    }

    /// Also deletes the forks of its streams that lie outside the prefix, whole. This needs `delete` on all streams.
    pub fn with_forks(mut self) -> Self {
        self.request.query.splice(1.., [("forks", "delete".into())]);
        self
    }
}

impl IntoFuture for Erase {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'static, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        async move { self.transport.send_idempotent(&self.request).await.map(drop) }.boxed()
    }
}

impl fmt::Debug for Erase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Erase").field("query", &self.request.query).finish_non_exhaustive()
    }
}
