//! Notices clients that are too slow: to send their headers, to ask for anything, or to read.
//!
//! Requests only flip flags here, and a watchdog looks at them a few times per time-out, which costs less
//! than setting timers for each request.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::config::Limits;

const LOOKS_PER_TIMEOUT: u32 = 4;
/// For a connection that is only to be told that there are too many.
const OVERFLOW_TIMEOUT: Duration = Duration::from_secs(1);

/// Up to this size, copying pieces together for `send` costs less than `writev` does.
const JOINED_BYTES: usize = 1024;

#[derive(Default)]
pub struct Activity {
    open_requests: AtomicUsize,
    /// Whether a request has begun since bytes last came in between requests.
    is_between_requests: AtomicBool,
    /// Since the watchdog last looked.
    has_begun: AtomicBool,
    has_written: AtomicBool,
    is_write_blocked: AtomicBool,
    /// HTTP/2 stalls each response on its own, without blocking the socket.
    multiplexed: Mutex<Vec<Weak<Mutex<Multiplexed>>>>,
}

struct Multiplexed {
    /// `None` once the client has left it unread for too long.
    body: Option<Body>,
    /// How long the last piece has been waiting to be sent, if one is.
    unread_for: Option<Duration>,
}

impl Activity {
    pub fn begin(self: &Arc<Self>, version: http::Version) -> Exchange {
        self.open_requests.fetch_add(1, Relaxed);
        self.has_begun.store(true, Relaxed);
        self.is_between_requests.store(true, Relaxed);
        Exchange { activity: self.clone(), is_multiplexed: version == http::Version::HTTP_2 }
    }

    pub fn watch(self: &Arc<Self>, socket: TcpStream) -> Watched {
        Watched { socket, activity: self.clone() }
    }

    /// Frees the HTTP/2 responses that have gone unread for `limit`, and returns how many are open still.
    fn free_unread(&self, interval: Duration, limit: Duration) -> usize {
        let mut responses = self.multiplexed.lock();
        responses.retain(|response| response.strong_count() > 0);
        let is_given_up = |response: &Arc<Mutex<Multiplexed>>| {
            let mut response = response.lock();
            response.unread_for = response.unread_for.map(|time| time + interval);
            response.body = response.body.take().filter(|_| response.unread_for <= Some(limit));
            response.body.is_none()
        };
        responses.iter().filter_map(Weak::upgrade).filter(is_given_up).count()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    /// Close in good order.
    Close,
    Cut,
}

pub struct Watchdog {
    header_timeout: Duration,
    idle_timeout: Duration,
    send_timeout: Duration,
    idle_for: Duration,
    in_header_for: Duration,
    blocked_for: Duration,
    /// Such a connection is closed even if it is busy, or HTTP/2 would be refused on it for good.
    is_over_limit: bool,
    has_closed: bool,
}

impl Watchdog {
    pub fn new(limits: &Limits, is_over_limit: bool) -> Self {
        let cap = if is_over_limit { OVERFLOW_TIMEOUT } else { Duration::MAX };
        Self {
            header_timeout: limits.header_timeout.min(cap),
            idle_timeout: limits.idle_timeout.min(cap),
            send_timeout: limits.send_timeout.min(cap),
            idle_for: Duration::ZERO,
            in_header_for: Duration::ZERO,
            blocked_for: Duration::ZERO,
            is_over_limit,
            has_closed: false,
        }
    }

    pub fn interval(&self) -> Duration {
        self.header_timeout.min(self.idle_timeout).min(self.send_timeout) / LOOKS_PER_TIMEOUT
    }

    pub fn look(&mut self, activity: &Activity) -> Verdict {
        let interval = self.interval();
        let count =
            |time: &mut Duration, holds: bool| *time = if holds { *time + interval } else { Duration::ZERO };
        let (has_begun, has_written) =
            (activity.has_begun.swap(false, Relaxed), activity.has_written.swap(false, Relaxed));
        let (open, is_blocked) =
            (activity.open_requests.load(Relaxed), activity.is_write_blocked.load(Relaxed));
        let is_idle = open == 0 && !has_begun && !is_blocked;
        count(&mut self.idle_for, self.is_over_limit || (is_idle && !has_written));
        count(&mut self.in_header_for, is_idle && !activity.is_between_requests.load(Relaxed));
        count(&mut self.blocked_for, is_blocked && !has_written);

        // A proxy may carry other clients' requests on the same connection, which must not be cut with these.
        let unread = activity.free_unread(interval, self.send_timeout);
        if self.blocked_for > self.send_timeout || (unread > 0 && unread == open) {
            Verdict::Cut
        } else if self.idle_for < self.idle_timeout && self.in_header_for < self.header_timeout {
            Verdict::Fine
        } else if std::mem::replace(&mut self.has_closed, true) {
            Verdict::Cut
        } else {
            Verdict::Close
        }
    }
}

/// One request, until its response has been handed over.
pub struct Exchange {
    activity: Arc<Activity>,
    is_multiplexed: bool,
}

impl Exchange {
    pub fn sending(self, body: Body) -> Sending {
        let body = if self.is_multiplexed && !body.is_end_stream() {
            let shared =
                Arc::new(Mutex::new(Multiplexed { body: Some(body), unread_for: Some(Duration::ZERO) }));
            self.activity.multiplexed.lock().push(Arc::downgrade(&shared));
            Outgoing::Shared(shared)
        } else {
            Outgoing::Own(body)
        };
        Sending { body, _exchange: self }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.activity.open_requests.fetch_sub(1, Relaxed);
    }
}

enum Outgoing {
    Own(Body),
    Shared(Arc<Mutex<Multiplexed>>),
}

pub struct Sending {
    body: Outgoing,
    _exchange: Exchange,
}

impl Sending {
    fn ask<T: Default>(&self, question: impl FnOnce(&Body) -> T) -> T {
        match &self.body {
            Outgoing::Own(body) => question(body),
            Outgoing::Shared(shared) => shared.lock().body.as_ref().map(question).unwrap_or_default(),
        }
    }
}

impl HttpBody for Sending {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let mut shared = match &mut self.body {
            Outgoing::Own(body) => return Pin::new(body).poll_frame(cx),
            Outgoing::Shared(shared) => shared.lock(),
        };
        let Some(body) = &mut shared.body else {
            return Poll::Ready(Some(Err(axum::Error::new(io::Error::from(io::ErrorKind::TimedOut)))));
        };
        let polled = Pin::new(body).poll_frame(cx);
        shared.unread_for = polled.is_ready().then_some(Duration::ZERO);
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.ask(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.ask(Body::size_hint)
    }
}

pub struct Watched {
    socket: TcpStream,
    activity: Arc<Activity>,
}

impl Watched {
    fn note_write(&self, polled: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.activity.is_write_blocked.store(polled.is_pending(), Relaxed);
        if polled.is_ready() {
            self.activity.has_written.store(true, Relaxed);
        }
        polled
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.socket).poll_read(cx, buf);
        if polled.is_ready() && self.activity.open_requests.load(Relaxed) == 0 {
            self.activity.is_between_requests.store(false, Relaxed);
        }
        polled
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.socket).poll_write(cx, buf);
        self.note_write(polled)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [only] = bufs {
            return self.poll_write(cx, only);
        }
        let len = bufs.iter().map(|buf| buf.len()).sum();
        if let Some(joined) = [0; JOINED_BYTES].get_mut(..len) {
            bufs.iter().fold(0, |at, buf| {
                joined[at..at + buf.len()].copy_from_slice(buf);
                at + buf.len()
            });
            return self.poll_write(cx, joined);
        }
        let polled = Pin::new(&mut self.socket).poll_write_vectored(cx, bufs);
        self.note_write(polled)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
