//! Server-Sent Events: one reader's response, from its first event to a clean end.

mod encode;

use std::{sync::Arc, time::Duration};

use axum::{body::Body, response::Response};
use bytes::Bytes;
use encode::{Control, Encoder};
use http::{HeaderValue, StatusCode, header};
use tokio::time::{Instant, Timeout, sleep, timeout_at};
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::{
    call::{Call, empty},
    content::{self, Content},
    read_options::ReadOptions,
};
use crate::{
    access::Denial,
    http::{app::App, error::ApiError, headers},
    model::Format,
    quiet::Quiet,
    streams::{Delivery, Failure, PageLimits, Permit, Reader},
};

/// How much stream data goes in one event, unless a single message is larger.
const EVENT_BYTES: usize = 256 << 10;
/// The same, while the memory for responses is nearly used up. Also how much is encoded at a time.
const SMALL_BYTES: usize = 32 << 10;
const RETRY: Duration = Duration::from_millis(200);

pub async fn respond(
    call: &Call<'_>,
    mut reader: Reader,
    reading: ReadOptions,
    limits: PageLimits,
) -> Result<Response, ApiError> {
    let (app, places) = (call.app, call.app.admit_live_reader(&call.caller)?);
    let format = reader.head().format();
    let base64 = reading.base64 || format == Format::Binary;
    let previous = if format == Format::Text && !base64 { reader.previous_byte().await? } else { None };
    reader.follow();
    let max_age = app.config.sse_max_age;
    let mut session = Box::new(Session {
        encoder: Encoder::new(base64, previous),
        last_control: None,
        unfinished: None,
        ends_with_control: false,
        is_over: false,
        ends_at: (!max_age.is_zero()).then(|| Instant::now() + max_age),
        sent_at: Instant::now(),
        alarm: alarm(app, Instant::now()),
        app: app.clone(),
        _places: places,
        reader,
        reading,
        limits,
    });

    session.set_alarm();
    let delivery = session.reader.page(session.page_limits()).await?;
    // Only a 204 stops an EventSource from reconnecting for ever.
    if session.reading.is_reconnect && delivery.page.is_empty() && delivery.page.is_last() {
        let mut response = empty(StatusCode::NO_CONTENT);
        headers::describe(&delivery.page.head, response.headers_mut());
        response.headers_mut().remove(header::CONTENT_TYPE);
        return Ok(response);
    }
    let first = session.begin_event(delivery).await?;
    let events = futures_util::stream::try_unfold((Some(first), session), async |(first, mut session)| {
        let bytes = if first.is_some() { first } else { session.next().await? };
        Ok::<_, Failure>(bytes.map(|bytes| (bytes, (None, session))))
    });

    let mut response = empty(StatusCode::OK);
    *response.body_mut() = Body::from_stream(events);
    let reply = response.headers_mut();
    reply.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    reply
        .insert(header::CACHE_CONTROL, HeaderValue::from_static("private, no-cache, no-store, no-transform"));
    reply.insert("x-accel-buffering", HeaderValue::from_static("no"));
    reply.extend(base64.then_some((headers::SSE_DATA_ENCODING, HeaderValue::from_static("base64"))));
    Ok(response)
}

fn alarm(app: &App, at: Instant) -> Quiet<Timeout<WaitForCancellationFutureOwned>> {
    Quiet::new(timeout_at(at, app.closing.clone().cancelled_owned()))
}

struct Session {
    app: Arc<App>,
    reader: Reader,
    reading: ReadOptions,
    limits: PageLimits,
    encoder: Encoder,
    last_control: Option<Control>,
    /// An event too large to be sent in one piece.
    unfinished: Option<Box<(Content, Delivery)>>,
    ends_with_control: bool,
    is_over: bool,
    /// When the response is ended so that the client reconnects, perhaps to a cache or another node.
    ends_at: Option<Instant>,
    sent_at: Instant,
    /// Rings at the next deadline, or with `Ok` when the node closes.
    alarm: Quiet<Timeout<WaitForCancellationFutureOwned>>,
    _places: (Option<Permit>, Permit),
}

impl Session {
    fn event_bytes(&self) -> usize {
        if self.reader.budget().free() > 8 * EVENT_BYTES { EVENT_BYTES } else { SMALL_BYTES }
    }

    fn page_limits(&self) -> PageLimits {
        PageLimits { bytes: self.limits.bytes.min(self.event_bytes() as i64), ..self.limits }
    }

    /// An error aborts the response, which happens only in the middle of an event or for want of the archive.
    async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        if let Some(event) = self.unfinished.take() {
            return Box::pin(self.continue_event(event, Vec::new())).await.map(Some);
        }
        while !self.is_over {
            tokio::select! {
                biased;
                closing = &mut self.alarm => match if closing.is_ok() { self.end() } else { self.on_alarm() } {
                    Some(bytes) => return Ok(Some(bytes)),
                    None => continue,
                },
                () = self.reader.wait() => {}
            }
            match self.next_event().await {
                Ok(None) => {}
                Ok(event) => return Ok(event),
                Err(failure @ Failure::Archive(_)) => return Err(failure),
                Err(failure @ (Failure::Refused(_) | Failure::Internal(_))) => {
                    return Ok(Some(self.fail(&failure.into())));
                }
                // The reader has not moved, so it can wait for as long as the trouble lasts.
                Err(_) => Box::pin(sleep(RETRY)).await,
            }
        }
        Ok(None)
    }

    /// Returns what there is to send, if anything.
    fn on_alarm(&mut self) -> Option<Bytes> {
        let now = Instant::now();
        if self.reading.expires_at.is_some_and(|expiry| expiry <= now) {
            return Some(self.fail(&Denial::EXPIRED.into()));
        } else if self.ends_at.is_some_and(|end| end <= now) {
            return self.end();
        }
        let was_quiet = self.sent_at + self.app.config.sse_keep_alive <= now;
        if was_quiet {
            (self.sent_at, self.ends_with_control) = (now, false);
        }
        self.set_alarm();
        was_quiet.then_some(Bytes::from_static(encode::KEEP_ALIVE))
    }

    fn set_alarm(&mut self) {
        let keep_alive_at = self.sent_at + self.app.config.sse_keep_alive;
        let deadlines = [self.reading.expires_at, self.ends_at].into_iter().flatten();
        self.alarm = alarm(&self.app, deadlines.fold(keep_alive_at, Instant::min));
    }

    async fn next_event(&mut self) -> Result<Option<Bytes>, Failure> {
        let delivery = self.reader.page(self.page_limits()).await?;
        let page = &delivery.page;
        let newly_up_to_date =
            page.up_to_date && self.last_control.as_ref().is_none_or(|control| !control.up_to_date);
        if page.is_empty() && page.up_to_date && !page.is_last() && !delivery.gap && !newly_up_to_date {
            self.reader.skip(&delivery);
            // Messages that did not match are worth no event, but the last control event should be past them.
            if let Some(control) = self.last_control.as_mut().filter(|control| control.next != delivery.next)
            {
                (control.next, self.ends_with_control) = (delivery.next, false);
            }
            return Ok(None);
        }
        self.begin_event(delivery).await.map(Some)
    }

    /// A data event and its control event, together unless they are very large. Changes nothing if it fails.
    async fn begin_event(&mut self, delivery: Delivery) -> Result<Bytes, Failure> {
        let page = &delivery.page;
        if let Some(frame) = self.shared_frame(&delivery) {
            return Ok(frame);
        }
        let mut out = Vec::new();
        if page.is_empty() && !(page.is_last() && self.encoder.has_unfinished_character()) {
            self.finish_event(&delivery).write(&mut out);
            return Ok(out.into());
        }
        let before = self.encoder.clone();
        let begun = Box::pin(async {
            let content = Content::open(&self.reader, &delivery.page).await?;
            self.encoder.begin(&mut out);
            self.continue_event(Box::new((content, delivery)), out).await
        });
        begun.await.inspect_err(|_| self.encoder = before)
    }

    async fn continue_event(
        &mut self,
        mut event: Box<(Content, Delivery)>,
        mut out: Vec<u8>,
    ) -> Result<Bytes, Failure> {
        let (enough, (content, delivery)) = (2 * self.event_bytes(), &mut *event);
        out.reserve(enough.min(delivery.page.len as usize + 512));
        while out.len() < enough {
            let Some(piece) = content.next(SMALL_BYTES).await? else {
                self.encoder.end(&mut out, delivery.next, delivery.page.is_last());
                self.finish_event(delivery).write(&mut out);
                return Ok(self.charged(out));
            };
            self.encoder.push(&mut out, &piece);
        }
        self.unfinished = Some(event);
        Ok(self.charged(out))
    }

    /// Counts toward the memory for responses if there is any left; if not, the piece was kept small.
    fn charged(&self, mut out: Vec<u8>) -> Bytes {
        out.shrink_to_fit();
        match self.reader.budget().try_take(out.len()) {
            Some(permit) => permit.attach(out),
            None => out.into(),
        }
    }

    /// The frame that all readers of a live page share, if it is right for this one.
    fn shared_frame(&mut self, delivery: &Delivery) -> Option<Bytes> {
        let (page, base64) = (&delivery.page, self.encoder.is_base64());
        let data = page
            .loaded()
            .filter(|_| delivery.next == page.head.offset(page.next) && delivery.gap == page.gap)?;
        let control = self.control(delivery);
        let frame = page.frame(base64, control.cursor, |data| {
            let (mut encoder, mut out) = (Encoder::new(base64, None), Vec::with_capacity(data.len() + 320));
            encoder.begin(&mut out);
            content::pieces(data, page.head.format()).iter().for_each(|piece| encoder.push(&mut out, piece));
            encoder.end(&mut out, control.next, false);
            let data_len = out.len();
            control.write(&mut out);
            (out, data_len)
        })?;
        // With another cursor the frame must be copied, which a large one is not worth.
        let is_usable = frame.cursor == control.cursor || frame.bytes.len() <= 2 * SMALL_BYTES;
        if !(is_usable && self.encoder.skip_if_plain(data)) {
            return None;
        }
        self.finish_event(delivery);
        if frame.cursor == control.cursor {
            return Some(frame.bytes.clone());
        }
        let mut out = Vec::with_capacity(frame.bytes.len() + 16);
        out.extend_from_slice(&frame.bytes[..frame.data_len]);
        control.write(&mut out);
        Some(self.charged(out))
    }

    fn control(&self, delivery: &Delivery) -> Control {
        let (page, cursor) = (&delivery.page, self.reading.current_cursor());
        Control {
            next: delivery.next,
            cursor,
            up_to_date: page.up_to_date,
            closed: page.is_last(),
            close_reason: page.head.close_reason.clone().filter(|_| page.is_last()),
            gap: delivery.gap,
        }
    }

    /// Moves on past the page, and returns the control event that tells the client so.
    fn finish_event(&mut self, delivery: &Delivery) -> Control {
        let control = self.control(delivery);
        self.reader.advance(delivery);
        self.sent_at = Instant::now();
        (self.last_control, self.ends_with_control, self.is_over) =
            (Some(control.clone()), true, control.closed);
        control
    }

    /// The stock JavaScript reader survives only an end that directly follows a control event.
    fn end(&mut self) -> Option<Bytes> {
        self.is_over = true;
        let (control, mut out) = (self.last_control.take().filter(|_| !self.ends_with_control)?, Vec::new());
        Control { cursor: self.reading.current_cursor(), gap: false, ..control }.write(&mut out);
        Some(out.into())
    }

    fn fail(&mut self, error: &ApiError) -> Bytes {
        self.is_over = true;
        encode::error_event(&error.detail()).into()
    }
}
