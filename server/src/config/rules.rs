//! The `[streams]` table, and its translation into the model's rules.

use std::time::Duration;

use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::values::{OrNever, Positive, Setting, Size, maybe, tables, text};
use crate::model::{
    Glob, MAX_PATH_BYTES, Matcher, Mode, Packing, Policy, Retention, Rule, Rules, StreamPath, Window,
};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, written [streams]")]
pub(super) struct StreamsTable {
    #[serde(deserialize_with = "text")]
    default_mode: Mode,
    #[serde(deserialize_with = "rule_list")]
    rules: Vec<Spanned<RuleTable>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a rule, written under [[streams.rules]]")]
struct RuleTable {
    #[serde(deserialize_with = "maybe")]
    name: Option<StreamPath>,
    #[serde(deserialize_with = "maybe")]
    glob: Option<Glob>,
    #[serde(deserialize_with = "maybe")]
    regex: Option<regex::Regex>,
    #[serde(deserialize_with = "maybe")]
    mode: Option<Mode>,
    window: Bounds,
    retention: Bounds,
    #[serde(deserialize_with = "maybe")]
    ttl: Option<Seconds>,
    #[serde(deserialize_with = "maybe_positive")]
    producer_max_age: Option<Duration>,
    #[serde(deserialize_with = "maybe")]
    idle_close: Option<Seconds>,
    #[serde(deserialize_with = "maybe_positive")]
    idempotency_key_max_age: Option<Duration>,
    public_read: bool,
    #[serde(deserialize_with = "maybe")]
    archive_after: Option<OrNever>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    expecting = "a table such as { max_age = \"30d\", max_bytes = \"1GiB\" }"
)]
struct Bounds {
    #[serde(deserialize_with = "maybe_positive")]
    max_age: Option<Duration>,
    #[serde(deserialize_with = "maybe")]
    max_bytes: Option<MaxBytes>,
}

impl StreamsTable {
    /// An error comes with its place in the file.
    pub fn into_rules(
        self,
        pack_after: Option<OrNever>,
        archive_after: Option<OrNever>,
    ) -> Result<Rules, (usize, String)> {
        let archive_after = archive_after.map_or(Policy::default().archive_after, |after| after.0);
        let fallback = Policy { mode: self.default_mode, archive_after, ..Policy::default() };
        let packing = match pack_after {
            Some(OrNever(Some(after))) => Packing { is_on: true, after },
            Some(OrNever(None)) => Packing { is_on: false, ..Packing::default() },
            None => Packing::default(),
        };
        let rule = |table: Spanned<RuleTable>| {
            let at = table.span().start;
            table.into_inner().into_rule(fallback).map_err(|cause| (at, cause))
        };
        Ok(Rules { rules: self.rules.into_iter().map(rule).collect::<Result<_, _>>()?, fallback, packing })
    }
}

impl RuleTable {
    fn into_rule(self, fallback: Policy) -> Result<Rule, String> {
        let matchers =
            [self.name.map(Matcher::Name), self.glob.map(Matcher::Glob), self.regex.map(Matcher::Regex)];
        let mut matchers = matchers.into_iter().flatten();
        let matcher = matchers.next().ok_or("this rule has no matcher: give it a name, a glob or a regex")?;
        if let Some(second) = matchers.next() {
            return Err(format!("this rule has two matchers, {matcher} and {second}: keep one"));
        }
        let window = Window {
            max_age: self.window.max_age.unwrap_or(fallback.window.max_age),
            max_bytes: self.window.max_bytes.map_or(fallback.window.max_bytes, |max| max.0),
        };
        let policy = Policy {
            mode: self.mode.unwrap_or(fallback.mode),
            window,
            retention: Retention {
                max_age: self.retention.max_age,
                max_bytes: self.retention.max_bytes.map(|max| max.0),
            },
            ttl_seconds: self.ttl.map(|ttl| ttl.0),
            idle_close: self.idle_close.map(|seconds| seconds.0),
            producer_max_age: self.producer_max_age,
            key_max_age: self.idempotency_key_max_age.unwrap_or(fallback.key_max_age),
            public_read: self.public_read,
            archive_after: self.archive_after.map_or(fallback.archive_after, |after| after.0),
        };
        Ok(Rule { matcher, policy })
    }
}

fn rule_list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Spanned<RuleTable>>, D::Error> {
    tables(deserializer, "rules to be a list, with each rule under [[streams.rules]]")
}

fn maybe_positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    Ok(maybe(deserializer)?.map(|Positive(duration)| duration))
}

#[derive(Debug)]
struct Seconds(i64);

impl Setting for Seconds {
    fn parse(text: &str) -> Result<Self, String> {
        let Positive(duration) = Positive::parse(text)?;
        match duration.subsec_nanos() {
            0 => Ok(Self(duration.as_secs() as i64)),
            _ => Err(format!("{text:?} is not a whole number of seconds")),
        }
    }
}

#[derive(Debug)]
pub(super) struct MaxBytes(pub i64);

impl Setting for MaxBytes {
    fn parse(text: &str) -> Result<Self, String> {
        match Size::parse(text)?.0 {
            // Elsewhere zero often means no limit, and here it would remove or refuse data.
            0 => Err(format!("{text:?} must be more than zero")),
            bytes => Ok(Self(bytes.try_into().unwrap_or(i64::MAX))),
        }
    }
}

impl Setting for Mode {
    fn parse(text: &str) -> Result<Self, String> {
        Self::named(text).ok_or_else(|| format!("{text:?} is neither durable nor ephemeral"))
    }
}

impl Setting for StreamPath {
    fn parse(text: &str) -> Result<Self, String> {
        Self::new(text, MAX_PATH_BYTES).map_err(|cause| format!("{text:?} is not a stream's path: {cause}"))
    }
}

impl Setting for Glob {
    fn parse(text: &str) -> Result<Self, String> {
        Self::new(text).map_err(|cause| format!("{text:?} is not a valid glob: {cause}"))
    }
}

impl Setting for regex::Regex {
    fn parse(text: &str) -> Result<Self, String> {
        Self::new(text).map_err(|error| {
            // The lines before the last draw the pattern again.
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!(
                "\"{}\" is not a valid regex: {cause}",
                text.escape_debug().to_string().replace("\\\\", "\\")
            )
        })
    }
}
