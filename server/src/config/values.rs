//! The kinds of value that settings have. Each is parsed the same way from a flag, a variable or the file.

use std::{
    fmt,
    marker::PhantomData,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};
use url::{Host, Url};

/// Keeps every deadline within what clocks can hold.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

pub trait Setting: Sized {
    /// The error names the value, unless it is secret.
    fn parse(text: &str) -> Result<Self, String>;
}

impl Setting for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

impl Setting for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }
}

impl Setting for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(format!("{text:?} is neither true nor false")),
        }
    }
}

impl Setting for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let address = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        address.ok_or_else(|| format!("{text:?} is not an address and port, such as 127.0.0.1:4437"))
    }
}

impl Setting for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            Ok(_) => Err(format!("{text:?} is longer than 100 years")),
            Err(_) => {
                Err(format!("{text:?} is not a duration with a unit, such as \"500ms\", \"20s\" or \"30d\""))
            }
        }
    }
}

/// A duration that is more than zero.
pub struct Positive(pub Duration);

impl Setting for Positive {
    fn parse(text: &str) -> Result<Self, String> {
        let duration = Duration::parse(text)?;
        if duration.is_zero() { Err(format!("{text:?} must be more than zero")) } else { Ok(Self(duration)) }
    }
}

/// A duration, or `never`.
#[derive(Debug, Clone, Copy)]
pub struct OrNever(pub Option<Duration>);

impl Setting for OrNever {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self(None));
        }
        Duration::parse(text)
            .map(|duration| Self(Some(duration)))
            .map_err(|cause| format!("{cause}, or \"never\""))
    }
}

/// A bucket, and a prefix in it.
#[derive(Debug, Clone)]
pub struct ArchiveUrl(pub Url);

impl Setting for ArchiveUrl {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains(['@', '?']) {
            return Err(
                "the URL takes no credentials or parameters; they go in variables such as AWS_ACCESS_KEY_ID"
                    .into(),
            );
        }
        let is_known = |url: &Url| match url.scheme() {
            "s3" | "gs" | "az" => url.has_host() && url.port().is_none() && url.fragment().is_none(),
            "file" => text.contains(":///") && url.fragment().is_none(),
            _ => false,
        };
        Url::parse(text).ok().filter(is_known).map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not a URL such as s3://bucket/prefix, gs://bucket, az://container or file:///path; \
                 the address of another S3 server goes in AWS_ENDPOINT_URL"
            )
        })
    }
}

/// Where an identity provider publishes its keys.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JwksUrl(pub Url);

impl JwksUrl {
    pub fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            None => false,
        }
    }
}

impl Setting for JwksUrl {
    fn parse(text: &str) -> Result<Self, String> {
        let wrong = |_| "it is not a URL such as https://id.example.com/.well-known/jwks.json";
        let url = Self(Url::parse(text).map_err(wrong)?);
        match url.0.scheme() {
            "https" => Ok(url),
            "http" if url.is_loopback() => Ok(url),
            _ => Err("it must start with https://, or whoever is on the way could supply the keys".into()),
        }
    }
}

/// A value that is never shown.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl Setting for Secret {
    fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() { Err("the value is empty".into()) } else { Ok(Self(text.to_owned())) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl Setting for LogFormat {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("{text:?} is neither text nor json")),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct LogLevel(pub tracing::Level);

impl Setting for LogLevel {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("{text:?} is not one of error, warn, info and debug"))
    }
}

/// Where clients reach the server.
#[derive(Debug, Clone)]
pub struct PublicUrl(Url);

impl PublicUrl {
    /// Without a trailing slash.
    pub fn base(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    /// The prefix that a gateway strips, or nothing.
    pub fn path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }

    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }
}

impl Setting for PublicUrl {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return Err("the URL must not hold a user or password".into());
        }
        let is_plain =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none();
        let url = Url::parse(text).ok().filter(is_plain);
        url.map(Self).ok_or_else(|| format!("{text:?} is not a URL such as https://streams.example.com"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AllowedOrigin {
    Any,
    Exact(String),
}

impl Setting for AllowedOrigin {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "*" {
            return Ok(Self::Any);
        }
        let is_origin = |url: &Url| {
            url.has_host() && matches!(url.path(), "" | "/") && !text.contains(['*', '@', '?', '#'])
        };
        let url = Url::parse(text).ok().filter(is_origin);
        let origin = url.map(|url| Self::Exact(url.as_str().trim_end_matches('/').to_owned()));
        origin.ok_or_else(|| format!("{text:?} is neither * nor an origin such as https://app.example.com"))
    }
}

/// A number where text was due is parsed as text, so that it gets the same helpful error.
fn from_toml<T: Setting>(value: toml::Value) -> Result<T, String> {
    match value {
        toml::Value::String(text) => T::parse(&text),
        toml::Value::Integer(number) => T::parse(&number.to_string()),
        other => Err(format!("expected text in quotes, found a value of type {}", other.type_str())),
    }
}

pub(super) fn text<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<T, D::Error> {
    from_toml(toml::Value::deserialize(deserializer)?).map_err(D::Error::custom)
}

pub(super) fn maybe<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<Option<T>, D::Error> {
    text(deserializer).map(Some)
}

/// One value or an array of them.
pub(super) fn list<'de, D: Deserializer<'de>, T: Setting>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let values = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => values,
        value => vec![value],
    };
    values.into_iter().map(from_toml).collect::<Result<_, _>>().map_err(D::Error::custom)
}

/// An array of tables. Gives a better message than serde's when the second pair of brackets is missing.
pub(super) fn tables<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    expected: &'static str,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(&'static str, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut tables: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| tables.next_element().transpose()).collect()
        }
    }
    deserializer.deserialize_seq(List(expected, PhantomData))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    text(deserializer)
}

pub(super) fn positive_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    text(deserializer).map(|Positive(duration)| duration)
}

/// A number of bytes.
pub struct Size(pub u64);

impl Setting for Size {
    fn parse(text: &str) -> Result<Self, String> {
        let size = text.trim().parse().map(|bytesize::ByteSize(bytes)| Self(bytes));
        size.map_err(|_| format!("{text:?} is not a size, such as \"256KiB\" or \"16MiB\""))
    }
}

fn within<E: Error>(value: i128, min: usize, max: usize) -> Result<usize, E> {
    let accepted = usize::try_from(value).ok().filter(|value| (min..=max).contains(value));
    accepted.ok_or_else(|| match value < min as i128 {
        true => E::custom(format_args!("{value} is less than the least allowed, {min}")),
        false => E::custom(format_args!("{value} is more than the most allowed, {max}")),
    })
}

pub(super) fn size<'de, D: Deserializer<'de>, const MIN: usize, const MAX: usize>(
    deserializer: D,
) -> Result<usize, D::Error> {
    within(text::<D, Size>(deserializer)?.0.into(), MIN, MAX)
}

pub(super) fn count<'de, D: Deserializer<'de>, const MIN: usize, const MAX: usize>(
    deserializer: D,
) -> Result<usize, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Integer(number) => within(number.into(), MIN, MAX),
        other => Err(D::Error::custom(format_args!("{other} is not a whole number without quotes"))),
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
        fn sizes_and_durations_mean_what_they_say(number in 0..100_000u64, space in " ?") {
            for (unit, bytes) in [("", 1), ("KB", 1000), ("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)] {
                prop_assert_eq!(Size::parse(&format!("{number}{space}{unit}")).map(|size| size.0), Ok(number * bytes));
            }
            for (unit, millis) in [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)] {
                prop_assert_eq!(Duration::parse(&format!("{number}{space}{unit}")), Ok(Duration::from_millis(number * millis)));
            }
        }

        #[test]
        fn an_origin_is_kept_as_a_browser_sends_it(host in "[a-wA-W]{1,5}", port in "(:443|:8443)?", rest in "/?|/a|[?#]a") {
            let sent = format!("https://{}{}", host.to_lowercase(), port.replace(":443", ""));
            let parsed = AllowedOrigin::parse(&format!("https://{host}{port}{rest}"));
            prop_assert_eq!(parsed.ok(), (rest.len() < 2).then_some(AllowedOrigin::Exact(sent)));
        }
    }
}
