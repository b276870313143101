//! POST.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use axum::{
    body::{Body, HttpBody},
    response::Response,
};
use http::{StatusCode, header};

use super::{
    call::{Call, empty},
    create,
};
use crate::{
    http::{
        body,
        error::{ApiError, ErrorCode},
        fields::invalid,
        headers::{self, CREATE, IDEMPOTENCY_KEY, PRODUCER_ID, SEQ, TRIM_BEFORE},
    },
    model::{Append, Create, Digest, Key, Mode, Permission, Start},
    streams::Permit,
};

pub async fn append(call: &Call<'_>, body: &mut Body) -> Result<Response, ApiError> {
    let (append, permit) = read_append(call, body).await?;
    let (has_data, has_key) = (append.body.is_some(), append.key.is_some());
    let appended = call.app.streams.writes.append(&call.path, append, permit).await?;
    // To a producer, 200 means that new data was stored. A duplicate, or a close without data, gets 204.
    let is_new_batch = appended.producer.is_some() && has_data && !appended.duplicate;
    let mut response = empty(if is_new_batch { StatusCode::OK } else { StatusCode::NO_CONTENT });
    let reply = response.headers_mut();
    reply.insert(headers::NEXT_OFFSET, headers::offset(appended.tail));
    reply.insert(headers::DURABILITY, headers::mode(appended.mode));
    if appended.closed {
        reply.extend(headers::closed(appended.close_reason.as_deref()));
    }
    if let Some(state) = appended.producer {
        reply.extend(headers::producer(state));
    }
    if let Some(start) = appended.start {
        reply.insert(headers::START_OFFSET, headers::offset(start));
    }
    // Also when false, so that a client can tell this server from one that ignores keys.
    if has_key {
        reply.insert(headers::REPLAYED, headers::value(appended.replayed.to_string()));
    }
    Ok(response)
}

/// A separate function, so that its locals are freed before the commit is awaited.
async fn read_append(call: &Call<'_>, body: &mut Body) -> Result<(Arc<Append>, Option<Permit>), ApiError> {
    let (app, fields) = (call.app, call.fields());
    let may_append = call.caller.check(Permission::Append, &call.path);
    if let Err(denial) = &may_append
        && (body.size_hint().lower() > 0 || !may_close_or_trim(call))
    {
        return Err(denial.clone().into());
    }
    let mut append = Append {
        mode: fields.mode()?,
        close: fields.closed(),
        close_reason: fields.close_reason()?,
        stream_seq: fields.stream_seq()?,
        producer: fields.producer()?,
        precondition: fields.precondition()?,
        if_id: fields.if_id()?,
        ..Append::default()
    };
    let (key, trim) = (fields.stored(&IDEMPOTENCY_KEY)?, fields.start(&TRIM_BEFORE)?);
    if let Some(before) = trim {
        call.caller.check(Permission::Delete, &call.path)?;
        append.trim = Some(Box::new(Box::pin(app.streams.data.trim_point(&call.path, before)).await?));
    }
    if fields.creates()? {
        call.caller.check(Permission::Create, &call.path)?;
        // Stream-Durability is about this append, or a heartbeat that came first would make the whole stream ephemeral.
        append.create = Some(Box::new(Create { mode: None, ..Box::pin(create::settings(call)).await?.0 }));
    }

    let (mut data, mut permit) = call.read_body(body).await?;
    if let Some(key) = key {
        let asked = asked_for(&append, trim);
        let with_digest = move |data: Vec<u8>| (sha256(&[&sha256(&[asked.as_bytes()]), &data]), data);
        let request;
        (request, data) = Box::pin(body::process(data, &mut permit, with_digest)).await?;
        append.key = Some(Box::new(Key { name: sha256(&[key]), request }));
    }
    if !data.is_empty() {
        // A body that is sent in chunks does not announce its size.
        may_append?;
        let missing = || invalid(&header::CONTENT_TYPE, "is missing; it must be the stream's content type");
        let content_type = fields.content_type()?.ok_or_else(missing)?;
        let payload = app.bodies.parse(data, &mut permit, content_type.format()).await?;
        append.body = Some((content_type, payload));
    } else if !append.close && trim.is_none() {
        let message = "the body is empty; only a close or a trim may have no data";
        return Err(ApiError::new(ErrorCode::EMPTY_BODY, message));
    }
    Ok((Arc::new(append), permit))
}

/// A request that only closes can do with the `close` grant, and one that only trims needs none but `delete`.
fn may_close_or_trim(call: &Call<'_>) -> bool {
    let has = |name| call.request.headers.contains_key(name);
    match call.fields().closed() {
        _ if [PRODUCER_ID, SEQ, IDEMPOTENCY_KEY, CREATE].into_iter().any(has) => false,
        true => call.caller.check(Permission::Close, &call.path).is_ok(),
        false => has(TRIM_BEFORE),
    }
}

/// All beside the body that a repeat under the same key must keep. Its digest is stored, so this text cannot change.
fn asked_for(append: &Append, trim: Option<Start>) -> String {
    let trim = trim.map(|before| match before {
        Start::At(offset) => offset.to_string(),
        Start::Now => "now".into(),
        _ => "-1".into(),
    });
    let producer = append.producer.as_ref().map(|it| (&it.id[..], it.state.epoch, it.state.seq));
    serde_json::json!([
        append.mode.map(Mode::as_str),
        append.close,
        append.close_reason.as_deref(),
        trim,
        producer
    ])
    .to_string()
}

fn sha256(parts: &[&[u8]]) -> Digest {
    let (mut context, mut digest) = (Context::new(&SHA256), Digest::default());
    parts.iter().for_each(|part| context.update(part));
    digest.copy_from_slice(context.finish().as_ref());
    digest
}
