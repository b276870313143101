use std::{fmt, sync::Arc, time::Duration};

use futures_util::FutureExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::redirect;
use url::Url;

use crate::{
    Erase, Erasure, Error, List, Result, RetryPolicy, StreamHandle, Usage, WebhookKeys, Worker,
    secrets::public_url,
    tenants::about,
    transport::{HeaderList, HeaderSource, Request, Transport, header_map},
};

const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b':')
    .remove(b'@');

const MAX_REDIRECTS: usize = 5;

/// A server's address, with the headers, time limits and retry policy that every request to it uses.
///
/// Clones are cheap and share one pool of connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) transport: Arc<Transport>,
    base: Url,
}

impl Client {
    /// A client with the default settings. See [`builder`](Self::builder).
    pub fn new(base_url: impl AsRef<str>) -> Result<Self> {
        Self::builder(base_url).build()
    }

    /// Starts a client for the server at `base_url`, whose streams are under `{base_url}/v1/stream/`.
    pub fn builder(base_url: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder {
            base: parse_url(base_url.as_ref()),
            headers: Vec::new(),
            header_source: None,
            timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(60),
            retry: RetryPolicy::default(),
        }
    }

    /// The stream at `path`, such as `orders/42`. The path is plain text, and is escaped here.
    ///
    /// This sends nothing. It fails if the path is empty, or has a `.` or `..` segment.
    pub fn stream(&self, path: impl AsRef<str>) -> Result<StreamHandle> {
        let path = path.as_ref();
        let path = path.strip_prefix('/').unwrap_or(path);
        if path.is_empty() || path.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(Error::invalid_input(format!(
                "the stream path {path:?} is empty, or has a \".\" or \"..\" segment"
            )));
        }
        let url = self.endpoint(&format!("stream/{}", utf8_percent_encode(path, ESCAPED_IN_PATHS)));
        Ok(StreamHandle::new(self.transport.clone(), url))
    }

    /// The stream at a full URL, for servers with another layout. This client's headers are sent there.
    pub fn stream_at(&self, url: impl AsRef<str>) -> Result<StreamHandle> {
        Ok(StreamHandle::new(self.transport.clone(), parse_url(url.as_ref())?))
    }

    /// Lists streams in the order of their paths. A Tailwater extension.
    pub fn list(&self) -> List {
        List::new(self.transport.clone(), self.endpoint("streams"))
    }

    /// Counts the streams whose paths start with `prefix`, and their bytes. A Tailwater extension.
    pub async fn usage(&self, prefix: impl AsRef<str>) -> Result<Usage> {
        self.transport.json(&about(http::Method::GET, &self.endpoint("usage"), prefix.as_ref())).await
    }

    /// Erases every stream whose path starts with `prefix`, for good. Await the result. A Tailwater extension.
    ///
    /// `users/4` also starts `users/42`, so end the prefix with a slash. [`erasure`](Self::erasure) shows the progress.
    pub fn erase(&self, prefix: impl AsRef<str>) -> Erase {
        Erase::new(
            self.transport.clone(),
            about(http::Method::DELETE, &self.endpoint("streams"), prefix.as_ref()),
        )
    }

    /// Shows what [`erase`](Self::erase) would remove, or has yet to. A Tailwater extension.
    pub async fn erasure(&self, prefix: impl AsRef<str>) -> Result<Erasure> {
        self.transport.json(&about(http::Method::GET, &self.endpoint("erasures"), prefix.as_ref())).await
    }

    /// A worker for the pull-wake subscription with this id. `name` shows others who holds the lease.
    ///
    /// This sends nothing. It fails if the id is empty, `.` or `..`.
    pub fn worker(&self, subscription: impl AsRef<str>, name: impl Into<String>) -> Result<Worker> {
        let id = subscription.as_ref();
        if matches!(id, "" | "." | "..") {
            return Err(Error::invalid_input(format!("{id:?} cannot be the id of a subscription")));
        }
        let escaped = utf8_percent_encode(id, ESCAPED_IN_PATHS).to_string().replace('/', "%2F");
        let url = self.endpoint(&format!("stream/__ds/subscriptions/{escaped}"));
        Ok(Worker::new(self.clone(), url, id.into(), name.into()))
    }

    /// Fetches the keys with which the server signs its webhooks.
    pub async fn webhook_keys(&self) -> Result<WebhookKeys> {
        let request = Request::new(http::Method::GET, &self.endpoint("stream/__ds/jwks.json"));
        WebhookKeys::of(&self.transport.json::<serde_json::Value>(&request).await?)
    }

    fn endpoint(&self, rest: &str) -> Url {
        let root = self.base.path().trim_end_matches('/');
        let root = root.strip_suffix("/v1/stream").unwrap_or(root);
        let mut url = self.base.clone();
        url.set_path(&format!("{root}/v1/{rest}"));
        url
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("base_url", &public_url(&self.base)).finish_non_exhaustive()
    }
}

/// Why headers are being asked for. See [`ClientBuilder::headers_with`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct HeaderRequest {
    /// The server has just answered 401 to the last ones, so a cached token must be replaced.
    pub refused: bool,
}

/// The settings of a [`Client`].
#[must_use]
pub struct ClientBuilder {
    base: Result<Url>,
    headers: HeaderList,
    header_source: Option<HeaderSource>,
    timeout: Duration,
    connect_timeout: Duration,
    idle_timeout: Duration,
    retry: RetryPolicy,
}

impl ClientBuilder {
    /// Sends a header with every request. Its value is treated as a secret.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends `Authorization: Bearer {token}` with every request.
    pub fn bearer_token(self, token: impl AsRef<str>) -> Self {
        self.header("authorization", format!("Bearer {}", token.as_ref()))
    }

    /// Computes headers for each attempt of each request. They replace static ones of the same name.
    ///
    /// After a 401 it is asked once more, with [`HeaderRequest::refused`] set. A failure counts as temporary.
    pub fn headers_with<F, Fut>(mut self, compute: F) -> Self
    where
        F: Fn(HeaderRequest) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<(String, String)>, Box<dyn std::error::Error + Send + Sync>>>,
        Fut: Send + 'static,
    {
        self.header_source = Some(Box::new(move |request| compute(request).boxed()));
        self
    }

    /// How long one attempt waits for its answer, and then for each piece of the body. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long making a connection may take. The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a live read may be silent before it reconnects. The default is 60 s.
    ///
    /// Keep it above the server's long-poll time-out and its SSE keep-alive interval.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// How temporary failures are retried.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.retry = policy;
        self
    }

    /// Checks the settings. This sends nothing.
    pub fn build(self) -> Result<Client> {
        let Self { base, headers, header_source, timeout, connect_timeout, idle_timeout, retry } = self;
        let (base, headers) = (base?, header_map(&headers)?);
        retry.check()?;
        if timeout.is_zero() || connect_timeout.is_zero() || idle_timeout.is_zero() {
            return Err(Error::invalid_input("time-outs must be above zero"));
        }
        let http = reqwest::Client::builder()
            .user_agent(concat!("tailwater-producer/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(connect_timeout)
            .redirect(redirect::Policy::custom(follow_if_harmless))
            .referer(false)
            .build()
            .map_err(|error| Error::invalid_input(format!("cannot set up HTTP: {error}")))?;
        let transport = Transport { http, headers, header_source, timeout, idle_timeout, retry };
        Ok(Client { transport: Arc::new(transport), base })
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("base_url", &self.base.as_ref().map(public_url))
            .finish_non_exhaustive()
    }
}

/// Other redirects turn a POST into a GET, whose 200 would pass for an acknowledgement, or take the
/// caller's headers to another host.
fn follow_if_harmless(attempt: redirect::Attempt<'_>) -> redirect::Action {
    let same_origin = attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    let keeps_method = matches!(attempt.status().as_u16(), 307 | 308);
    if same_origin && keeps_method && attempt.previous().len() <= MAX_REDIRECTS {
        attempt.follow()
    } else {
        attempt.stop()
    }
}

/// An error does not quote the URL, which may hold a credential.
fn parse_url(text: &str) -> Result<Url> {
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err(Error::invalid_input("the URL must start with http:// or https://"))
        }
        Err(error) => Err(Error::invalid_input(format!("the URL is not valid: {error}"))),
    }
}
