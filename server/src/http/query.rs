//! A request's query parameters. Those that nobody asks for are ignored.

use std::{borrow::Cow, fmt::Display};

use super::{
    error::{ApiError, ErrorCode},
    fields::{MAX_NUMBER, parse_number},
};

pub struct Query<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

pub fn invalid(cause: impl Display) -> ApiError {
    ApiError::new(ErrorCode::INVALID_QUERY, cause)
}

impl<'a> Query<'a> {
    pub fn of(uri: &'a http::Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).collect())
    }

    pub fn text(&self, name: &str) -> Result<Option<&str>, ApiError> {
        let mut values = self.0.iter().filter(|(key, _)| key == name).map(|(_, value)| &**value);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(invalid(format_args!("{name} is given more than once"))),
        }
    }

    /// Text that goes to the database, which takes no NUL. Empty if it is not given.
    pub fn bound(&self, name: &str) -> Result<&str, ApiError> {
        match self.text(name)?.unwrap_or_default() {
            text if text.contains('\0') => Err(invalid(format_args!("{name} holds a NUL character"))),
            text => Ok(text),
        }
    }

    /// How many entries a page of a listing is to have.
    pub fn page_size(&self) -> Result<usize, ApiError> {
        Ok(self.number("limit", 1)?.unwrap_or(100).min(1000) as usize)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub fn number(&self, name: &str, least: i64) -> Result<Option<i64>, ApiError> {
        let parse = |text| parse_number(text, MAX_NUMBER).filter(|number| *number >= least);
        let wrong = || invalid(format_args!("{name} must be a whole number, {least} or more"));
        self.text(name)?.map(|text| parse(text).ok_or_else(wrong)).transpose()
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
        fn a_parameter_is_found_exactly_when_it_is_given_once(pairs in prop::collection::vec(("[ab=&]", ".{0,6}"), 0..5)) {
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&pairs).finish();
            let uri = format!("/?{query}").parse().unwrap();
            let given: Vec<_> = pairs.iter().filter(|(name, _)| name == "a").map(|(_, value)| &**value).collect();
            let query = Query::of(&uri);
            prop_assert_eq!(query.text("a").ok(), (given.len() < 2).then(|| given.first().copied()));
        }
    }
}
