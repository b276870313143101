//! What workers call: claim, ack, callback and release.

use axum::{Json, response::IntoResponse, response::Response};
use serde::Deserialize;

use super::call::{Call, no_content};
use crate::{
    access::Denial,
    http::{auth::bearer, error::ApiError},
    model::{
        Refusal, Start, StreamPath,
        subscription::{Ack, Delivery, Name, Proof, Rejection},
    },
    streams::Failure,
};

const MAX_WORKER_BYTES: usize = 256;
const MAX_ACKS: usize = 1000;

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Progress {
    wake_id: String,
    generation: i64,
    acks: Option<Vec<SentAck>>,
    done: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a stream and an offset")]
struct SentAck {
    stream: String,
    offset: String,
}

pub async fn claim(mut call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    #[derive(Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Request {
        worker: String,
    }
    let (app, caller) = (call.app, call.admin().await?);
    let Request { worker } = call.json().await?;
    if !(1..=MAX_WORKER_BYTES).contains(&worker.len()) {
        return Err(Rejection::Invalid(format!("worker must be 1 to {MAX_WORKER_BYTES} bytes long")).into());
    }
    let subscription = app.subscription_of(&caller, &name).await?;
    Ok(Json(app.streams.subscriptions.claim(subscription.id, &worker).await?).into_response())
}

pub async fn ack(mut call: Call<'_>, name: Name, kind: &'static str) -> Result<Response, ApiError> {
    let (proof, sent, done) = progress(&mut call).await?;
    if sent.len() > MAX_ACKS {
        return Err(Rejection::Invalid(format!("acks can have at most {MAX_ACKS} entries")).into());
    }
    let max_path_bytes = call.app.config.limits.max_path_bytes;
    let parse = |sent: &SentAck| {
        let offset = match Start::parse(&sent.offset)? {
            Start::At(offset) => Some(offset),
            Start::Beginning => None,
            _ => return Err(Refusal::InvalidOffset("an ack names the offset that was reached, not now")),
        };
        Ok(Ack { stream: StreamPath::new(&sent.stream, max_path_bytes)?, offset })
    };
    let acks = sent.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    let next_wake = call.app.streams.subscriptions.ack((&name, kind), &proof, &acks, done).await;
    let next_wake = next_wake.map_err(|failure| hide_absence(&call, failure))?;
    Ok(Json(serde_json::json!({ "ok": true, "next_wake": next_wake })).into_response())
}

pub async fn release(mut call: Call<'_>, name: Name) -> Result<Response, ApiError> {
    let (proof, ..) = progress(&mut call).await?;
    let released = call.app.streams.subscriptions.ack((&name, Delivery::PULL_WAKE), &proof, &[], true).await;
    released.map_err(|failure| hide_absence(&call, failure))?;
    no_content()
}

/// Anyone can call these routes, and must not learn from them which names exist.
fn hide_absence(call: &Call<'_>, failure: Failure) -> Failure {
    let is_absent = failure == Rejection::NotFound.into();
    if is_absent && !call.app.access.is_open() { Rejection::BadToken.into() } else { failure }
}

/// The wake's token is the only credential here, also on a server that asks for none elsewhere.
async fn progress(call: &mut Call<'_>) -> Result<(Proof, Vec<SentAck>, bool), ApiError> {
    let missing = Denial::BadCredential("this needs the wake's token: send it as Authorization: Bearer");
    let token = bearer(call.request)?.ok_or(missing)?.to_owned();
    call.app.access.count_request_of_wake(&token)?;
    let Progress { wake_id, generation, acks, done } = call.json().await?;
    Ok((Proof { token, wake_id, generation }, acks.unwrap_or_default(), done.unwrap_or(false)))
}
