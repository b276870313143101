//! What every stream handler starts from: the request, and an empty response.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    response::Response,
};
use http::{StatusCode, request::Parts};

use crate::{
    access::Caller,
    http::{app::App, error::ApiError, fields::Fields},
    model::StreamPath,
    streams::Permit,
};

/// A request about one stream, from a caller who has been identified.
pub struct Call<'a> {
    pub app: &'a Arc<App>,
    pub request: &'a Parts,
    pub caller: Caller,
    pub path: StreamPath,
}

impl Call<'_> {
    pub fn fields(&self) -> Fields<'_> {
        Fields { map: &self.request.headers, max_bytes: self.app.config.limits.max_header_bytes }
    }

    /// Counts it toward the caller's bytes a second: before it is read if its size is announced.
    pub async fn read_body(&self, body: &mut Body) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
        let (allowance, announced) = (&self.caller.allowance, body.size_hint().exact());
        // One that is too large is refused for that, and costs nothing.
        let max_bytes = self.app.config.limits.max_append_bytes as u64;
        allowance.receive(announced.filter(|len| *len <= max_bytes).unwrap_or(0) as usize)?;
        let (data, permit) = self.app.bodies.read(&self.request.headers, body).await?;
        allowance.receive(if announced.is_some() { 0 } else { data.len() })?;
        Ok((data, permit))
    }
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    // Enough for the headers of any response, so that the map does not have to grow.
    response.headers_mut().reserve(12);
    response
}
