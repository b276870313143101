//! Request bodies: read within limits of size, time and memory.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::FutureExt;
use http::{HeaderMap, header};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::error::{ApiError, ErrorCode};
use crate::{
    config::Limits,
    model::{Format, Payload, Refusal},
    streams::{Budget, Failure, Permit, SMALL_BODY},
};

/// A body that holds memory which large ones need may pause for only this part of its time-out.
const PAUSES_PER_TIMEOUT: u32 = 6;
const DISCARD_TIME: Duration = Duration::from_secs(5);

pub struct Bodies {
    small: Budget,
    large: Budget,
    max_bytes: usize,
    max_json_depth: usize,
    timeout: Duration,
}

impl Bodies {
    pub fn new(limits: &Limits) -> Self {
        let small = limits.bytes_in_flight / 4;
        Self {
            // Neither is less than the largest body that it must take, which could otherwise never succeed.
            small: Budget::new(small.max(SMALL_BODY.min(limits.max_append_bytes))),
            large: Budget::new((limits.bytes_in_flight - small).max(limits.max_append_bytes)),
            max_bytes: limits.max_append_bytes,
            max_json_depth: limits.max_json_depth,
            timeout: limits.body_timeout,
        }
    }

    pub fn used(&self) -> usize {
        self.small.used() + self.large.used()
    }

    /// Memory is taken as bytes arrive, so that a client cannot hold it by only announcing them.
    pub async fn read(
        &self,
        headers: &HeaderMap,
        body: &mut Body,
    ) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
        let too_large = || {
            let message = format_args!("the body is larger than the limit of {} bytes", self.max_bytes);
            ApiError::new(ErrorCode::PAYLOAD_TOO_LARGE, message)
        };
        let announced = usize::try_from(body.size_hint().lower()).ok().filter(|len| *len <= self.max_bytes);
        let announced = announced.ok_or_else(too_large)?;
        if headers
            .get(header::CONTENT_ENCODING)
            .is_some_and(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"identity"))
        {
            return Err(ApiError::new(
                ErrorCode::UNSUPPORTED_ENCODING,
                "Content-Encoding is not supported; send the bytes as they are",
            ));
        }

        let (mut data, mut permit, mut deadline) = (Vec::new(), None::<Permit>, None);
        let (mut is_large, full) = (false, || ApiError::overloaded("too many bytes are in flight"));
        while !body.is_end_stream() {
            // Most bodies arrive with their headers, and need no timer.
            let frame = match body.frame().now_or_never() {
                Some(frame) => frame,
                None => {
                    // Bodies that stall leave half of the small ones' memory to those that arrive whole.
                    if !is_large && permit.is_some() && self.small.used() > self.small.free() {
                        (permit, is_large) = (Some(self.large.try_take(data.len()).ok_or_else(full)?), true);
                    }
                    let mut deadline = *deadline.get_or_insert_with(|| Instant::now() + self.timeout);
                    if is_large {
                        deadline = deadline.min(Instant::now() + self.timeout / PAUSES_PER_TIMEOUT);
                    }
                    let late =
                        |_| ApiError::new(ErrorCode::REQUEST_TIMEOUT, "the body did not arrive in time");
                    Box::pin(timeout_at(deadline, body.frame())).await.map_err(late)?
                }
            };
            let Some(frame) = frame else { break };
            let cut =
                |_| ApiError::new(ErrorCode::INVALID_BODY, "the body was cut short or its framing is wrong");
            let Ok(bytes) = frame.map_err(cut)?.into_data() else { continue };

            let len = data.len() + bytes.len();
            if len > self.max_bytes {
                return Err(too_large());
            }
            let has_room = match &mut permit {
                Some(permit) if is_large || len <= SMALL_BODY => permit.try_grow(bytes.len()),
                _ => {
                    is_large = len > SMALL_BODY;
                    permit = if is_large { &self.large } else { &self.small }.try_take(len);
                    permit.is_some()
                }
            };
            if !has_room {
                return Err(full());
            }
            if len > data.capacity() {
                // Grows by steps toward the announced size, and ends on it exactly.
                let capacity =
                    if announced >= len { announced.min(4 * len) } else { self.max_bytes.min(2 * len) };
                data.reserve_exact(capacity - data.len());
            }
            data.extend_from_slice(&bytes);
        }
        Ok((data, permit))
    }

    /// The inner refusal is for the decision to give, after those that outrank it.
    pub async fn parse(
        &self,
        data: Vec<u8>,
        permit: &mut Option<Permit>,
        format: Format,
    ) -> Result<Result<Payload, Refusal>, Failure> {
        let max_depth = self.max_json_depth;
        if format != Format::Json {
            return Ok(Payload::parse(data, format, max_depth));
        }
        process(data, permit, move |data| Payload::parse(data, format, max_depth)).await
    }

    /// Reads and drops the rest of a refused body for a moment. Closing at once would reset the connection,
    /// and a client that is still sending would never see why it was refused.
    pub fn discard(&self, mut body: Body) {
        if !body.is_end_stream() && body.size_hint().lower() <= 4 * self.max_bytes.max(16 << 20) as u64 {
            tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}

/// Does work that takes as long as the body is large: in place if it is small, and otherwise on another thread.
pub async fn process<T: Send + 'static>(
    data: Vec<u8>,
    permit: &mut Option<Permit>,
    work: impl FnOnce(Vec<u8>) -> T + Send + 'static,
) -> Result<T, Failure> {
    if data.len() <= SMALL_BODY {
        return Ok(work(data));
    }
    // The work goes on even if the client leaves, so the memory stays taken with it.
    let held = permit.take();
    let working = tokio::task::spawn_blocking(move || (work(data), held));
    let (result, held) = working.await.map_err(|_| Failure::Unavailable)?;
    *permit = held;
    Ok(result)
}
