//! Finds the credential in a request.

use http::{Method, header, request::Parts};

use super::{app::App, error::ApiError, query::Query};
use crate::{
    access::{Caller, Denial},
    model::{Head, Permission, StreamPath},
};

/// The text after `Bearer`.
pub fn bearer(request: &Parts) -> Result<Option<&str>, Denial> {
    let Some(value) = request.headers.get(header::AUTHORIZATION) else { return Ok(None) };
    let parts = value.to_str().ok().and_then(|value| value.split_once(' '));
    let credential =
        parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, rest)| rest.trim());
    credential.map(Some).ok_or(Denial::BadCredential("Authorization must be Bearer, then a key or a token"))
}

impl App {
    pub(super) async fn caller(&self, request: &Parts) -> Result<Caller, ApiError> {
        let credential = if self.access.is_open() { None } else { bearer(request)? };
        if credential.is_some() || self.access.is_open() {
            return Ok(self.access.identify(credential).await?);
        }
        // For EventSource, which cannot set headers. URLs get copied and logged, so it cannot write.
        let in_query = Query::of(&request.uri).text("access_token")?.map(str::to_owned);
        if in_query.is_some() && !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(
                Denial::BadCredential("access_token is for reads only; send Authorization: Bearer").into()
            );
        }
        Ok(self.access.identify(in_query.as_deref()).await?)
    }

    /// The stream that this one is a fork of, if the caller may read that.
    pub(super) fn source_of<'a>(&self, caller: &Caller, head: &'a Head) -> Option<&'a StreamPath> {
        Some(&head.spec.origin.as_ref()?.source).filter(|source| self.check_read(caller, source).is_ok())
    }

    /// Whether a rule lets anyone read the stream.
    pub(super) fn is_public(&self, path: &StreamPath) -> bool {
        self.streams.rules().policy(path).public_read
    }

    pub(super) fn check_read(&self, caller: &Caller, path: &StreamPath) -> Result<(), Denial> {
        caller
            .check(Permission::Read, path)
            .or_else(|denial| self.is_public(path).then_some(()).ok_or(denial))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_the_bearer_scheme_gives_a_credential(
            scheme in "(?i-u:bearer)|Basic|Bearers|",
            spaces in " {1,3}",
            credential in "[!-~]{1,20}",
        ) {
            let request = http::Request::builder().header("authorization", format!("{scheme}{spaces}{credential}"));
            let request = request.body(()).unwrap().into_parts().0;
            prop_assert_eq!(bearer(&request).ok(), (scheme.len() == 6).then_some(Some(&*credential)));
        }
    }
}
