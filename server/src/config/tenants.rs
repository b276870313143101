//! The tables `[[access.grants]]` and `[[quotas]]`.

use serde::Deserialize;

use super::{
    rules::MaxBytes,
    values::{Setting, count, list, maybe, tables, text},
};
use crate::model::{Glob, Permission, Quota, Template, Usage};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, with grants under [[access.grants]]")]
pub struct AccessTable {
    #[serde(deserialize_with = "grant_list")]
    pub grants: Vec<GrantTable>,
}

/// A grant for every token that has none of its own.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a grant, written under [[access.grants]]")]
pub struct GrantTable {
    #[serde(deserialize_with = "text")]
    pub stream: Template,
    #[serde(deserialize_with = "list")]
    pub allow: Vec<Permission>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a quota, written under [[quotas]]")]
pub(super) struct QuotaTable {
    #[serde(deserialize_with = "text")]
    each: Glob,
    #[serde(default, deserialize_with = "count::<_, 1, { usize::MAX }>")]
    max_streams: usize,
    #[serde(default, deserialize_with = "maybe")]
    max_bytes: Option<MaxBytes>,
}

impl QuotaTable {
    pub fn into_quota(self) -> Result<Quota, &'static str> {
        let streams = Some(self.max_streams as i64).filter(|max| *max > 0);
        match (streams, self.max_bytes.map(|max| max.0)) {
            _ if self.each.depth().is_none() => Err(
                "a quota's each cannot have **: each match already takes in all below it, as in \"users/*\"",
            ),
            (None, None) => Err("this quota has no limit: give it max_streams, max_bytes or both"),
            (streams, bytes) => Ok(Quota {
                each: self.each,
                max: Usage { streams: streams.unwrap_or(i64::MAX), bytes: bytes.unwrap_or(i64::MAX) },
            }),
        }
    }
}

fn grant_list<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<GrantTable>, D::Error> {
    tables(deserializer, "grants to be a list, with each grant under [[access.grants]]")
}

pub(super) fn quota_list<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<toml::Spanned<QuotaTable>>, D::Error> {
    tables(deserializer, "quotas to be a list, with each quota under [[quotas]]")
}

impl Setting for Template {
    fn parse(text: &str) -> Result<Self, String> {
        Self::new(text).map_err(|cause| format!("{text:?} is not a valid pattern: {cause}"))
    }
}

impl Setting for Permission {
    fn parse(text: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(text, true)
            .map_err(|_| format!("{text:?} is not one of read, append, close, create, delete and admin"))
    }
}
