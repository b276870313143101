//! Just enough HTTP/1.1. The load shares its cores with the servers, and a full client would cost as
//! much for each request as they do.

use std::net::SocketAddr;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use memchr::memchr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::{Position, Url};

/// A connection's buffer grows from the first size to the second while reads keep filling it.
const BUFFER: Range<usize> = 2 << 10..256 << 10;

/// Where a server keeps its streams.
#[derive(Debug, Clone)]
pub struct Target {
    address: SocketAddr,
    host: String,
    /// Without a trailing slash.
    root: String,
}

impl Target {
    pub fn at(address: SocketAddr) -> Self {
        Self { address, host: address.to_string(), root: "/v1/stream".to_owned() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let url = Url::parse(text)?;
        ensure!(url.scheme() == "http", "only http:// is spoken");
        let addresses = url.socket_addrs(|| None)?;
        // `localhost` also resolves to ::1, where few servers listen.
        let address = addresses.iter().min_by_key(|address| address.is_ipv6()).context("unknown host")?;
        let mut target = Self::at(*address);
        url[Position::BeforeHost..Position::AfterPort].clone_into(&mut target.host);
        if url.path() != "/" {
            url.path().trim_end_matches('/').clone_into(&mut target.root);
        }
        Ok(target)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{}/{path}", self.host, self.root)
    }

    /// What comes before and after the path at the start of a request.
    pub fn around_path(&self, method: &str) -> (String, String) {
        (format!("{method} {}/", self.root), format!(" HTTP/1.1\r\nhost: {}\r\n", self.host))
    }

    /// A whole PUT or POST.
    pub fn encode_write(&self, method: &str, path: &str, kind: &str, body: &[u8]) -> Vec<u8> {
        self.encode_with(method, path, &format!("content-type: {kind}\r\n"), body)
    }

    /// Each line of `headers` ends in CRLF.
    fn encode_with(&self, method: &str, path: &str, headers: &str, body: &[u8]) -> Vec<u8> {
        let (before, after) = self.around_path(method);
        let head = format!("{before}{path}{after}{headers}content-length: {}\r\n\r\n", body.len());
        [head.as_bytes(), body].concat()
    }

    pub async fn connect(&self) -> Result<Connection> {
        let socket = TcpStream::connect(self.address).await;
        let socket = socket.with_context(|| format!("cannot connect to {}", self.host))?;
        socket.set_nodelay(true)?;
        Ok(Connection {
            target: self.clone(),
            socket,
            buffer: vec![0; BUFFER.start],
            unread: 0..0,
            headers: Vec::new(),
            body: Body::Rest(0),
        })
    }
}

/// What is left of a response.
#[derive(Debug, Clone, Copy)]
enum Body {
    Rest(usize),
    /// Of the current chunk.
    Chunk(usize),
    UntilClose,
}

#[derive(Debug)]
pub struct Connection {
    target: Target,
    socket: TcpStream,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// Of the last response, a line each.
    headers: Vec<u8>,
    body: Body,
}

impl Connection {
    /// Sends an encoded request, and reads the whole response, which must have this status.
    pub async fn exchange(&mut self, request: &[u8], expected: u16) -> Result<()> {
        self.begin(request, expected).await?;
        while self.piece().await?.is_some() {}
        Ok(())
    }

    /// A PUT or POST. The response's body is left to be read.
    pub async fn write(&mut self, method: &str, path: &str, kind: &str, body: &[u8]) -> Result<u16> {
        self.send(&self.target.encode_write(method, path, kind, body)).await
    }

    pub async fn create(&mut self, path: &str, content_type: &str) -> Result<()> {
        let status = self.write("PUT", path, content_type, b"").await?;
        self.expect(status, 201).await.with_context(|| format!("PUT {path}"))?;
        self.rest().await.map(drop)
    }

    pub async fn create_with_ttl(&mut self, path: &str, content_type: &str, seconds: u32) -> Result<()> {
        let headers = format!("content-type: {content_type}\r\nstream-ttl: {seconds}\r\n");
        let request = self.target.encode_with("PUT", path, &headers, b"");
        self.exchange(&request, 201).await.with_context(|| format!("PUT {path}"))
    }

    pub async fn close_stream(&mut self, path: &str) -> Result<()> {
        let request = self.target.encode_with("POST", path, "stream-closed: true\r\n", b"");
        self.exchange(&request, 204).await.with_context(|| format!("closing {path}"))
    }

    /// Whether the last response said that its stream is closed.
    pub fn saw_closed(&self) -> bool {
        self.header("stream-closed").is_some()
    }

    pub async fn delete(&mut self, path: &str) -> Result<()> {
        let request = self.encode("DELETE", path, "");
        self.exchange(request.as_bytes(), 204).await.with_context(|| format!("DELETE {path}"))
    }

    pub async fn tail(&mut self, path: &str) -> Result<String> {
        let request = self.encode("HEAD", path, "");
        self.exchange(request.as_bytes(), 200).await.with_context(|| format!("HEAD {path}"))?;
        self.next_offset()
    }

    /// Starts a read. The response's body is left to be read.
    pub async fn get(&mut self, path: &str, query: &str) -> Result<()> {
        self.get_with(path, query, "").await
    }

    /// Each line of `headers` ends in CRLF.
    pub async fn get_with(&mut self, path: &str, query: &str, headers: &str) -> Result<()> {
        let request = self.encode("GET", &format!("{path}?{query}"), headers);
        self.begin(request.as_bytes(), 200).await.with_context(|| format!("GET {path}?{query}"))
    }

    /// Where the page after this one starts, unless this one reached the tail.
    pub fn next_page(&self) -> Result<Option<String>> {
        if self.header("stream-up-to-date").is_some() { Ok(None) } else { self.next_offset().map(Some) }
    }

    /// Gives `sink` a whole stream, and returns its length.
    pub async fn catch_up(&mut self, path: &str, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<usize> {
        let (mut next, mut length) = (Some("-1".to_owned()), 0);
        while let Some(offset) = next {
            self.get(path, &format!("offset={offset}")).await?;
            while let Some(piece) = self.piece().await? {
                length += piece.len();
                sink(piece).with_context(|| format!("in {path}"))?;
            }
            next = self.next_page()?;
            ensure!(next != Some(offset), "a page of {path} is neither up to date nor a step forward");
        }
        Ok(length)
    }

    pub fn next_offset(&self) -> Result<String> {
        self.header("stream-next-offset").map(str::to_owned).context("no Stream-Next-Offset")
    }

    /// Fails with the response's body unless its status is the expected one.
    pub async fn expect(&mut self, status: u16, expected: u16) -> Result<()> {
        if status != expected {
            let body = self.rest().await.unwrap_or_default();
            bail!("expected {expected}, got {status} {:.300}", String::from_utf8_lossy(&body));
        }
        Ok(())
    }

    pub async fn rest(&mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(piece) = self.piece().await? {
            body.extend_from_slice(piece);
        }
        Ok(body)
    }

    /// The next bytes of the response's body.
    pub async fn piece(&mut self) -> Result<Option<&[u8]>> {
        if let Body::Chunk(0) = self.body {
            self.start_chunk().await?;
        }
        if let Body::Rest(0) = self.body {
            return Ok(None);
        }
        if self.unread.is_empty() && !self.fill().await? {
            ensure!(matches!(self.body, Body::UntilClose), "the connection ended inside a response");
            return Ok(None);
        }
        let mut length = self.unread.len();
        if let Body::Rest(left) | Body::Chunk(left) = &mut self.body {
            length = length.min(*left);
            *left -= length;
        }
        self.unread.start += length;
        Ok(Some(&self.buffer[self.unread.start - length..self.unread.start]))
    }

    fn encode(&self, method: &str, path: &str, headers: &str) -> String {
        let (before, after) = self.target.around_path(method);
        format!("{before}{path}{after}{headers}\r\n")
    }

    async fn begin(&mut self, request: &[u8], expected: u16) -> Result<()> {
        let status = self.send(request).await?;
        self.expect(status, expected).await
    }

    /// Sends an encoded request, and returns the status. The response's body is left to be read.
    pub async fn send(&mut self, request: &[u8]) -> Result<u16> {
        self.socket.write_all(request).await?;
        let status = self.line().await?.get(9..12).and_then(|code| str::from_utf8(code).ok()?.parse().ok());
        let status = status.context("not an HTTP response")?;
        self.headers.clear();
        loop {
            let line = self.line_range().await?;
            if line.is_empty() {
                break;
            }
            self.headers.extend_from_slice(&self.buffer[line]);
            self.headers.push(b'\n');
        }
        self.body = if status == 204 || request.starts_with(b"HEAD") {
            Body::Rest(0)
        } else if let Some(length) = self.header("content-length") {
            Body::Rest(length.parse()?)
        } else if self.header("transfer-encoding").is_some() {
            Body::Chunk(0)
        } else {
            Body::UntilClose
        };
        Ok(status)
    }

    /// Of the last response.
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut rest = &self.headers[..];
        while let Some(end) = memchr(b'\n', rest) {
            if rest.get(name.len()) == Some(&b':') && rest[..name.len()].eq_ignore_ascii_case(name.as_bytes())
            {
                return str::from_utf8(rest[name.len() + 1..end].trim_ascii()).ok();
            }
            rest = &rest[end + 1..];
        }
        None
    }

    async fn start_chunk(&mut self) -> Result<()> {
        // The line break that ends the previous chunk comes first.
        let size = loop {
            let line = self.line().await?;
            if !line.is_empty() {
                break usize::from_str_radix(str::from_utf8(line)?, 16).context("not a chunk's size")?;
            }
        };
        self.body = if size > 0 { Body::Chunk(size) } else { Body::Rest(0) };
        while size == 0 && !self.line().await?.is_empty() {}
        Ok(())
    }

    async fn line(&mut self) -> Result<&[u8]> {
        let line = self.line_range().await?;
        Ok(&self.buffer[line])
    }

    /// Where the next line is in the buffer, without its CRLF.
    async fn line_range(&mut self) -> Result<Range<usize>> {
        loop {
            if let Some(length) = memchr(b'\n', &self.buffer[self.unread.clone()]) {
                let start = self.unread.start;
                self.unread.start += length + 1;
                return Ok(start..start + length.saturating_sub(1));
            }
            ensure!(self.fill().await?, "the server closed the connection");
        }
    }

    /// Reads more, and returns false at the end of the connection.
    async fn fill(&mut self) -> Result<bool> {
        if self.unread.end == self.buffer.len() && self.buffer.len() < BUFFER.end {
            self.buffer.resize(self.buffer.len() * 2, 0);
        }
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let read = self.socket.read(&mut self.buffer[self.unread.end..]).await?;
        self.unread.end += read;
        Ok(read > 0)
    }
}
