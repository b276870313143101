//! PUT, and the headers with which a request describes a new stream.

use axum::{body::Body, response::Response};
use http::{StatusCode, header};

use super::call::{Call, empty};
use crate::{
    http::{
        app::STREAM_ROOT,
        error::{ApiError, ErrorCode},
        fields::{MAX_NUMBER, invalid},
        headers::{self, FORK_OFFSET, FORK_SUB_OFFSET, FORKED_FROM},
    },
    model::{ContentType, Create, Fork, Format, Start, StreamPath},
};

pub async fn create(call: &Call<'_>, body: &mut Body) -> Result<Response, ApiError> {
    let (app, fields) = (call.app, call.fields());
    let (settings, format) = settings(call).await?;
    let (closed, close_reason) = (fields.closed(), fields.close_reason()?);
    let (data, mut permit) = call.read_body(body).await?;
    let body = app.bodies.parse(data, &mut permit, format).await?;
    let create = Create { closed, close_reason, body, ..settings };

    let (head, is_new) = app.streams.writes.create(&call.path, create, permit).await?;
    let mut response = empty(if is_new { StatusCode::CREATED } else { StatusCode::OK });
    headers::describe(&head, response.headers_mut());
    if is_new {
        let location = format!("{}{STREAM_ROOT}{}", app.base_url(call.request), call.path.to_url());
        response.headers_mut().insert(header::LOCATION, headers::value(location));
    }
    Ok(response)
}

/// The stream that the headers ask for, empty and open, and the format of its data.
pub async fn settings(call: &Call<'_>) -> Result<(Create, Format), ApiError> {
    let (app, fields) = (call.app, call.fields());
    let mut create = Create::plain(fields.content_type()?);
    (create.mode, create.lifetime, create.idle_close) =
        (fields.mode()?, fields.lifetime()?, fields.idle_close()?);
    let mut format = create.content_type.as_ref().map_or(Format::Binary, ContentType::format);
    if let Some((source, from, sub_offset)) = fork_source(call)? {
        let found = app.streams.data.fork_point(&source, from, sub_offset).await?;
        format = found.as_ref().map_or(format, |(_, content_type)| content_type.format());
        let (point, max_depth) = (found.map(|(point, _)| point), app.config.limits.max_fork_depth);
        create.fork = Some(Fork { source, from, sub_offset, max_depth, point });
    }
    Ok((create, format))
}

/// The source, offset and sub-offset of a fork that the caller may make.
fn fork_source(call: &Call<'_>) -> Result<Option<(StreamPath, Start, i64)>, ApiError> {
    let (config, fields) = (&call.app.config, call.fields());
    let (from, sub_offset) = (fields.start(&FORK_OFFSET)?, fields.number(&FORK_SUB_OFFSET, MAX_NUMBER)?);
    let Some(source) = fields.text(&FORKED_FROM)? else {
        let stray = from.map(|_| FORK_OFFSET).or(sub_offset.map(|_| FORK_SUB_OFFSET));
        return stray.map_or(Ok(None), |stray| Err(invalid(&stray, "needs Stream-Forked-From")));
    };
    if from.is_none() && sub_offset > Some(0) {
        return Err(invalid(&FORK_SUB_OFFSET, "needs Stream-Fork-Offset"));
    }
    // A client behind a gateway knows the path with the gateway's prefix.
    let public =
        config.public_url.as_ref().and_then(|url| source.strip_prefix(url.path())?.strip_prefix(STREAM_ROOT));
    let source = public.or_else(|| source.strip_prefix(STREAM_ROOT));
    let source = source
        .ok_or_else(|| invalid(&FORKED_FROM, "must be the source's whole path, such as /v1/stream/a/b"))?;
    let source = StreamPath::from_url(source, config.limits.max_path_bytes).map_err(|refusal| ApiError {
        code: ErrorCode::INVALID_PATH,
        ..invalid(&FORKED_FROM, format_args!("is wrong: {refusal}"))
    })?;
    call.app.check_read(&call.caller, &source)?;
    Ok(Some((source, from.unwrap_or(Start::Now), sub_offset.unwrap_or(0))))
}
