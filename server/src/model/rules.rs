//! The operator's rules, which give streams their mode, window, retention and default TTL by path.

use std::{fmt, time::Duration};

use super::{Glob, Mode, Packing, StreamPath};

#[derive(Debug, Clone)]
pub enum Matcher {
    Name(StreamPath),
    Glob(Glob),
    Regex(regex::Regex),
}

impl Matcher {
    pub fn matches(&self, path: &StreamPath) -> bool {
        match self {
            Self::Name(name) => name == path,
            Self::Glob(glob) => glob.matches(path.as_str()),
            Self::Regex(regex) => regex.is_match(path.as_str()),
        }
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "name = {:?}", name.as_str()),
            Self::Glob(glob) => write!(f, "glob = {:?}", glob.to_string()),
            Self::Regex(regex) => write!(f, "regex = {:?}", regex.as_str()),
        }
    }
}

/// How long ephemeral messages stay readable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub max_age: Duration,
    pub max_bytes: i64,
}

impl Window {
    /// Holds whatever the window says. A little over the promised 2 s, as it counts from before the commit.
    pub const MIN_AGE: Duration = Duration::from_millis(2250);
}

impl Default for Window {
    fn default() -> Self {
        Self { max_age: Duration::from_secs(60), max_bytes: 1 << 20 }
    }
}

/// How much durable data is kept. Unset means all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retention {
    pub max_age: Option<Duration>,
    pub max_bytes: Option<i64>,
}

/// What applies to one path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    pub mode: Mode,
    pub window: Window,
    pub retention: Retention,
    /// For streams that are created without a lifetime.
    pub ttl_seconds: Option<i64>,
    /// In seconds, for streams that are created without one.
    pub idle_close: Option<i64>,
    pub producer_max_age: Option<Duration>,
    /// How long an `Idempotency-Key` is kept.
    pub key_max_age: Duration,
    /// Readable without a credential.
    pub public_read: bool,
    /// The age at which data moves to the bucket, if there is one.
    pub archive_after: Option<Duration>,
}

impl Default for Policy {
    fn default() -> Self {
        let day = Duration::from_secs(24 * 3600);
        Self {
            mode: Mode::default(),
            window: Window::default(),
            retention: Retention::default(),
            ttl_seconds: None,
            idle_close: None,
            producer_max_age: None,
            key_max_age: day,
            public_read: false,
            archive_after: Some(day),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub matcher: Matcher,
    pub policy: Policy,
}

#[derive(Debug, Clone, Default)]
pub struct Rules {
    pub rules: Vec<Rule>,
    /// For paths that no rule matches.
    pub fallback: Policy,
    pub packing: Packing,
}

impl Rules {
    /// The first rule that matches, and its index.
    pub fn find(&self, path: &StreamPath) -> Option<(usize, &Rule)> {
        self.rules.iter().enumerate().find(|(_, rule)| rule.matcher.matches(path))
    }

    pub fn policy(&self, path: &StreamPath) -> &Policy {
        self.find(path).map_or(&self.fallback, |(_, rule)| &rule.policy)
    }

    /// Differs between rules that can give a stream different background work. Never negative.
    pub fn fingerprint(&self, has_bucket: bool) -> i64 {
        let work = |policy: &Policy| {
            (policy.retention, policy.producer_max_age, policy.archive_after.filter(|_| has_bucket))
        };
        let counted = self.rules.iter().rposition(|rule| work(&rule.policy) != work(&self.fallback));
        let rules = self.rules[..counted.map_or(0, |last| last + 1)].iter();
        let rules = Vec::from_iter(rules.map(|rule| (rule.matcher.to_string(), work(&rule.policy))));
        crc32fast::hash(format!("{:?}", (self.packing, work(&self.fallback), rules)).as_bytes()).into()
    }
}
