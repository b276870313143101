//! GET: the catch-up and long-poll responses.

use axum::response::Response;
use http::{HeaderValue, StatusCode, Version, header};
use tokio::time::{Instant, sleep_until};

use super::{
    caching,
    call::{Call, empty},
    content,
    read_options::{Backwards, ReadOptions},
    sse,
};
use crate::{
    access::Denial,
    http::{compression::Encoding, error::ApiError, headers},
    model::{Format, Start, rfc3339},
    streams::{Delivery, Page, PageLimits, Reader},
};

/// Smaller pages gain too little.
const LEAST_COMPRESSED: i64 = 1 << 10;

pub async fn read(call: &Call<'_>) -> Result<Response, ApiError> {
    let reading = ReadOptions::of(call)?;
    let mut reader = call.app.streams.readers.open(&call.path, reading.start).await?;
    let limits = reading.limits(call.app, reader.head().format())?;
    if let Some(filter) = &reading.filter {
        reader.keep_only(filter.clone());
    }
    if reading.is_sse {
        return sse::respond(call, reader, reading, limits).await;
    }
    let mut delivery = match reading.backwards {
        Some(Backwards::Messages(count)) => reader.page_before(count, limits).await?,
        Some(Backwards::FromByte(position)) => reader.bytes_before(position, limits).await?,
        None => reader.page(limits).await?,
    };
    if reading.is_live && is_idle(&delivery) {
        delivery = long_poll(call, &reading, &mut reader, limits, delivery).await?;
    }
    respond(call, &reading, &reader, &delivery).await
}

fn is_idle(delivery: &Delivery) -> bool {
    delivery.page.is_empty() && delivery.page.up_to_date && !delivery.page.is_last()
}

async fn long_poll(
    call: &Call<'_>,
    reading: &ReadOptions,
    reader: &mut Reader,
    limits: PageLimits,
    mut delivery: Delivery,
) -> Result<Delivery, ApiError> {
    let (app, _places) = (call.app, call.app.admit_live_reader(&call.caller)?);
    let timeout = Instant::now() + app.config.long_poll_timeout;
    let expiry = reading.expires_at.filter(|expiry| *expiry < timeout);
    while is_idle(&delivery) {
        reader.skip(&delivery);
        tokio::select! {
            biased;
            () = sleep_until(expiry.unwrap_or(timeout)) => {
                return if expiry.is_some() { Err(Denial::EXPIRED.into()) } else { Ok(delivery) };
            }
            () = reader.wait() => delivery = reader.page(limits).await?,
            () = app.closing.cancelled() => break,
        }
    }
    Ok(delivery)
}

async fn respond(
    call: &Call<'_>,
    reading: &ReadOptions,
    reader: &Reader,
    delivery: &Delivery,
) -> Result<Response, ApiError> {
    let page = &delivery.page;
    let (format, has_body) = (page.head.format(), !(reading.is_live && page.is_empty() && page.up_to_date));
    // A compressed page has no Content-Length, so over HTTP/1.0 one that is cut would look whole.
    let may_compress = !reading.is_live
        && format != Format::Binary
        && page.len >= LEAST_COMPRESSED
        && call.request.version >= Version::HTTP_11;
    let encoding = Encoding::accepted(&call.request.headers).filter(|_| may_compress);
    let etag = (has_body && reading.start != Start::Now).then(|| caching::etag(delivery));
    let is_unchanged = etag.as_ref().is_some_and(|etag| caching::is_unchanged(&call.request.headers, etag));
    let mut response = empty(match (has_body, is_unchanged) {
        (false, _) => StatusCode::NO_CONTENT,
        (true, true) => StatusCode::NOT_MODIFIED,
        (true, false) => StatusCode::OK,
    });
    if response.status() == StatusCode::OK {
        match encoding.and_then(|encoding| Some((encoding, call.app.compression.start(encoding)?))) {
            Some((encoding, compressor)) => {
                *response.body_mut() = content::compressed_body(reader, page, compressor).await?;
                response.headers_mut().insert(header::CONTENT_ENCODING, encoding.header());
            }
            None => {
                *response.body_mut() = content::body(reader, page, &call.app.pages).await?;
                response.headers_mut().insert(header::CONTENT_LENGTH, content::len(page).into());
            }
        }
        let reply = response.headers_mut();
        reply.insert(header::CONTENT_TYPE, headers::value(page.head.spec.content_type.as_str()));
        // A stream of HTML or SVG that is opened in a browser must not run script on this origin.
        reply.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    }
    let reply = response.headers_mut();
    reply.insert(headers::NEXT_OFFSET, headers::offset(delivery.next));
    reply.insert(header::CACHE_CONTROL, caching::cache_control(call, reading, delivery, reader.opened_at()));
    // A strong tag promises the same bytes. A busy node may not compress, so the tag does not say whether it did.
    let strength = if encoding.is_some() { "W/" } else { "" };
    reply.extend(etag.map(|etag| (header::ETAG, headers::value(format!("{strength}{etag}")))));
    reply.extend(may_compress.then_some((header::VARY, HeaderValue::from_static("accept-encoding"))));
    reply.insert(headers::FIRST_OFFSET, headers::offset(page.head.offset(page.from)));
    if format == Format::Json && reading.filter.is_none() {
        reply.insert(headers::FIRST_MESSAGE, page.from.messages.into());
    }
    reply.insert(headers::ID, page.head.id().into());
    if let Some(most) = reading.times.filter(|_| !page.is_empty()) {
        reply.insert(headers::COMMIT_TIMES, commit_times(call, page, most).await?);
    }
    // Clients test these for presence, so none is ever sent as false.
    let flags = [(page.up_to_date, headers::UP_TO_DATE), (delivery.gap, headers::GAP)];
    reply.extend(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| (name, headers::TRUE)));
    if page.is_last() {
        reply.extend(headers::closed(page.head.close_reason.as_deref()));
    }
    if reading.is_live && !page.is_last() {
        reply.insert(headers::CURSOR, reading.current_cursor().into());
    }
    Ok(response)
}

/// Such as `57=2030-01-31T12:00:00.25Z, 9=ephemeral`.
async fn commit_times(call: &Call<'_>, page: &Page, most: usize) -> Result<HeaderValue, ApiError> {
    let commits = call.app.streams.data.commits(page, most).await?;
    let entries = commits.iter().map(|commit| {
        format!("{}={}", commit.len, commit.time.map_or_else(|| "ephemeral".into(), rfc3339::format))
    });
    Ok(headers::value(Vec::from_iter(entries).join(", ")))
}
