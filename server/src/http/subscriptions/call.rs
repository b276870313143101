//! What the subscription handlers share: the request, its JSON body, and the checks of the caller's grants.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use http::{StatusCode, request::Parts};
use serde::de::DeserializeOwned;

use crate::{
    access::{Caller, Denial},
    http::{
        app::App,
        error::{ApiError, ErrorCode},
    },
    model::{
        Permission, StreamPath,
        subscription::{Name, Rejection, Subscription, Terms},
    },
};

pub const ROOT: &str = "/v1/stream/__ds/";
const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Call<'a> {
    pub app: &'a App,
    pub request: &'a Parts,
    pub body: &'a mut Body,
}

impl<'a> Call<'a> {
    pub async fn bytes(&mut self) -> Result<Vec<u8>, ApiError> {
        let (bytes, _room) = self.app.bodies.read(&self.request.headers, self.body).await?;
        if bytes.len() > MAX_BODY_BYTES {
            let message = format_args!("the body is larger than the limit of {MAX_BODY_BYTES} bytes");
            return Err(ApiError::new(ErrorCode::PAYLOAD_TOO_LARGE, message));
        }
        Ok(bytes)
    }

    /// An empty body counts as `{}`.
    pub async fn json<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let bytes = self.bytes().await?;
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map_err(|error| Rejection::Invalid(format!("the body is wrong: {error}")).into())
    }

    /// A caller with `admin` on something. What it must cover is checked once that is known.
    pub fn admin(&self) -> impl Future<Output = Result<Caller, ApiError>> + use<'a> {
        let (app, request) = (self.app, self.request);
        async move {
            let caller = app.caller(request).await?;
            caller.check_anywhere(Permission::Admin)?;
            Ok(caller)
        }
    }
}

impl App {
    /// The subscription, if the caller may manage it. To a stranger it seems not to exist.
    pub(super) async fn subscription_of(
        &self,
        caller: &Caller,
        name: &Name,
    ) -> Result<Subscription, ApiError> {
        let subscription = self.streams.subscriptions.get(name).await?;
        match self.reach(caller, &subscription).await? {
            Reach::All => Ok(subscription),
            Reach::Part => Err(Denial::NoGrant(Permission::Admin).into()),
            Reach::Nothing => Err(Rejection::NotFound.into()),
        }
    }

    pub(super) async fn reach(
        &self,
        caller: &Caller,
        subscription: &Subscription,
    ) -> Result<Reach, ApiError> {
        if caller.check_everywhere(Permission::Admin).is_ok() {
            return Ok(Reach::All);
        }
        let terms = &subscription.spec.terms;
        // Its creator had these, so whoever lacks one is a stranger.
        if check_reach(caller, terms, &[]).is_err() {
            return Ok(Reach::Nothing);
        }
        let mut explicit = self.streams.subscriptions.explicit_streams(subscription.id).await?;
        if explicit.is_empty() {
            explicit.extend(subscription.spec.first_stream.as_deref().map(StreamPath::stored));
        }
        let covered = explicit.iter().filter(|path| caller.check(Permission::Admin, path).is_ok()).count();
        Ok(match covered {
            0 if terms.names_no_path() => Reach::Nothing,
            _ if covered == explicit.len() => Reach::All,
            _ => Reach::Part,
        })
    }
}

/// How much of what a subscription watches and wakes into a caller has `admin` on.
#[derive(PartialEq, Eq)]
pub enum Reach {
    All,
    /// Someone has linked other streams to it.
    Part,
    Nothing,
}

pub fn check_reach(caller: &Caller, terms: &Terms, streams: &[StreamPath]) -> Result<(), ApiError> {
    if let Some(pattern) = &terms.pattern {
        caller.check_all(Permission::Admin, pattern)?;
    }
    let wake_stream = terms.wake_stream().map(StreamPath::stored);
    Ok(streams.iter().chain(&wake_stream).try_for_each(|path| caller.check(Permission::Admin, path))?)
}

pub fn no_content() -> Result<Response, ApiError> {
    Ok(StatusCode::NO_CONTENT.into_response())
}
