//! HTTP for every part of the library: the caller's headers, time limits, and one more try after a 401.

use std::{error::Error as _, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header::CONTENT_LENGTH};
use url::Url;

use crate::{
    Error, ErrorKind, HeaderRequest, Outcome, Result, RetryPolicy,
    error::{BoxError, Detail},
    refusal,
    retry::Retries,
    secrets::Secrets,
    wire::Facts,
};

const MAX_ERROR_BODY: usize = 64 * 1024;
const MAX_JSON_BODY: usize = 64 << 20;

pub type HeaderList = Vec<(String, String)>;
pub type HeaderSource =
    Box<dyn Fn(HeaderRequest) -> BoxFuture<'static, Result<HeaderList, BoxError>> + Send + Sync>;

pub struct Transport {
    pub http: reqwest::Client,
    pub headers: HeaderMap,
    pub header_source: Option<HeaderSource>,
    pub timeout: Duration,
    pub idle_timeout: Duration,
    pub retry: RetryPolicy,
}

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub query: Vec<(&'static str, String)>,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The server may wait for data before it answers, so `idle_timeout` applies.
    pub live: bool,
}

impl Request {
    pub fn new(method: Method, url: &Url) -> Self {
        let (url, headers) = (url.clone(), HeaderMap::new());
        Self { method, url, query: Vec::new(), headers, body: Bytes::new(), live: false }
    }
}

impl Transport {
    /// Makes one attempt. Any status but 2xx is an error, whose outcome is that of this attempt.
    pub async fn send(&self, request: &Request) -> Result<Response> {
        let answer = match self.exchange(request, false).await {
            Err(error) if error.kind() == ErrorKind::Unauthorized && self.header_source.is_some() => {
                self.exchange(request, true).await
            }
            answer => answer,
        };
        answer.map_err(|error| error.at(&request.url))
    }

    /// Sends a request that does no harm when repeated, until it is answered or the policy gives up.
    pub async fn send_idempotent(&self, request: &Request) -> Result<Response> {
        self.send_retrying(request, true, &mut false).await
    }

    /// Like [`send_idempotent`](Self::send_idempotent), for an answer in JSON. One that is cut off is retried.
    pub async fn json<T: serde::de::DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut retries = Retries::new(self.retry);
        let body = loop {
            match async { self.send(request).await?.body(MAX_JSON_BODY).await }.await {
                Err(error) if error.is_temporary() => retries.wait(error).await?,
                answer => break answer?,
            }
        };
        serde_json::from_slice(&body)
            .map_err(|error| Error::protocol(format!("not the expected JSON: {error}")))
    }

    /// Retries temporary failures: after an unanswered attempt only if the request is `repeatable`.
    /// Sets `in_doubt` once an attempt may have taken effect unseen.
    pub async fn send_retrying(
        &self,
        request: &Request,
        repeatable: bool,
        in_doubt: &mut bool,
    ) -> Result<Response> {
        let mut retries = Retries::new(self.retry);
        loop {
            let mut error = match self.send(request).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            *in_doubt |= error.outcome() == Outcome::Unknown;
            if *in_doubt {
                error = error.with_outcome(Outcome::Unknown);
            }
            if !error.is_temporary() || (*in_doubt && !repeatable) {
                return Err(error);
            }
            retries.wait(error).await?;
        }
    }

    async fn exchange(&self, request: &Request, refused: bool) -> Result<Response> {
        let own_headers = self.caller_headers(refused).await?;
        let mut url = request.url.clone();
        if !request.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&request.query);
        }
        let mut builder = self.http.request(request.method.clone(), url);
        builder = builder.headers(own_headers.clone()).headers(request.headers.clone());
        if matches!(request.method, Method::POST | Method::PUT) {
            // Some proxies answer 411 unless an empty body's length is stated too.
            builder = builder.header(CONTENT_LENGTH, request.body.len()).body(request.body.clone());
        }
        let limit = if request.live { self.idle_timeout } else { self.timeout };
        let inner = within(limit, builder.send()).await?;
        let mut secrets = Secrets { headers: own_headers, url: Some(request.url.clone()) };
        for (name, value) in request.headers.iter().filter(|(_, value)| value.is_sensitive()) {
            secrets.headers.append(name, value.clone());
        }
        let mut response = Response { inner, secrets, chunk_timeout: limit };
        if response.status().is_success() {
            return Ok(response);
        }
        // The status stands even if its explanation is cut off.
        let body = response.body(MAX_ERROR_BODY).await.unwrap_or_default();
        Err(refusal::from_response(response.status().as_u16(), response.facts(), &body, &response.secrets))
    }

    async fn caller_headers(&self, refused: bool) -> Result<HeaderMap> {
        let mut headers = self.headers.clone();
        let Some(source) = &self.header_source else { return Ok(headers) };
        let computed = tokio::time::timeout(self.timeout, source(HeaderRequest { refused }))
            .await
            .map_err(|_| Error::new(ErrorKind::Headers, format!("no result within {:?}", self.timeout)))?
            .map_err(|source| {
                Detail { source: Some(source), ..Detail::new(ErrorKind::Headers, "") }.into_error()
            })?;
        headers.extend(header_map(&computed)?);
        Ok(headers)
    }
}

/// Checks the caller's headers. An error quotes neither a value nor a bad name, which may hold one.
pub fn header_map(list: &HeaderList) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in list {
        let name = HeaderName::try_from(name)
            .map_err(|_| Error::invalid_input("a header's name has a character that HTTP does not allow"))?;
        let mut value = HeaderValue::try_from(value).map_err(|_| {
            Error::invalid_input(format!("the value of header {name} has a control character"))
        })?;
        value.set_sensitive(true);
        headers.try_insert(name, value).map_err(|_| Error::invalid_input("there are too many headers"))?;
    }
    Ok(headers)
}

/// A response whose body is still to be read. Dropping it releases the connection.
pub struct Response {
    inner: reqwest::Response,
    pub secrets: Secrets,
    chunk_timeout: Duration,
}

impl Response {
    pub fn status(&self) -> StatusCode {
        self.inner.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.inner.headers()
    }

    pub fn facts(&self) -> Facts {
        Facts::of(self.headers())
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        within(self.chunk_timeout, self.inner.chunk()).await
    }

    pub async fn body(&mut self, limit: usize) -> Result<Bytes> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(Error::new(ErrorKind::TooLarge, format!("a response is over {limit} bytes")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
    match tokio::time::timeout(limit, step).await {
        Ok(result) => result.map_err(network_error),
        Err(_) => {
            Err(Error::new(ErrorKind::Timeout, format!("no answer for {limit:?}"))
                .with_outcome(Outcome::Unknown))
        }
    }
}

fn network_error(error: reqwest::Error) -> Error {
    // The URL may hold a credential.
    let error = error.without_url();
    let causes: Vec<_> = std::iter::successors(error.source(), |&cause| cause.source()).collect();
    let reason = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
    if error.is_builder() {
        return Error::invalid_input(reason);
    }
    let outcome = if error.is_connect() { Outcome::NotStored } else { Outcome::Unknown };
    Error::new(ErrorKind::Connection, reason).with_outcome(outcome)
}
