//! Patterns over stream paths, as the protocol defines them for subscriptions.

use std::fmt;

/// `*` stands for one segment and `**` for any number, none included. Every other character is itself.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Glob {
    parts: Box<[Part]>,
    prefix: Box<str>,
}

/// What stands between two slashes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Part {
    /// May hold a `*`, if it came from a claim or a prefix.
    Literal(Box<str>),
    One,
    Any,
}

impl Part {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "" => Err("it has an empty segment: leave out a leading, trailing or doubled /"),
            "*" => Ok(Self::One),
            "**" => Ok(Self::Any),
            // Taking `orders*` literally would silently match nothing.
            _ if text.contains('*') => {
                Err("* and ** stand for whole segments, so they must be alone between slashes")
            }
            _ => Ok(Self::Literal(text.into())),
        }
    }

    fn literal(&self) -> Option<&str> {
        if let Self::Literal(text) = self { Some(text) } else { None }
    }
}

impl Glob {
    pub fn new(pattern: &str) -> Result<Self, &'static str> {
        pattern.split('/').map(Part::parse).collect::<Result<_, _>>().map(Self::of)
    }

    pub(super) fn of(parts: Box<[Part]>) -> Self {
        Self { prefix: Vec::from_iter(parts.iter().map_while(Part::literal)).join("/").into(), parts }
    }

    /// What every matching path starts with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn is_literal(&self) -> bool {
        self.parts.iter().all(|part| part.literal().is_some())
    }

    pub fn matches_everything(&self) -> bool {
        self.parts.iter().all(|part| *part == Part::Any)
    }

    /// The same pattern without any `**` that follows another.
    pub fn shortest(&self) -> Self {
        let mut parts = self.parts.to_vec();
        parts.dedup_by(|a, b| *a == Part::Any && *b == Part::Any);
        Self::of(parts.into())
    }

    /// How many segments a matching path has, unless that varies.
    pub fn depth(&self) -> Option<usize> {
        (!self.parts.contains(&Part::Any)).then_some(self.parts.len())
    }

    pub fn matches(&self, path: &str) -> bool {
        path.starts_with(self.prefix())
            && self.takes(path.split('/'), |part, segment| part.literal().is_none_or(|text| text == segment))
    }

    /// Whether this matches every path that `other` does. May say no for odd spellings such as `*/**`.
    pub fn covers(&self, other: &Self) -> bool {
        self.takes(other.parts.iter(), |part, other| {
            part == other || (*part == Part::One && *other != Part::Any)
        })
    }

    /// `fits` is asked about all parts but `**`.
    fn takes<T: Copy>(
        &self,
        mut segments: impl Iterator<Item = T> + Clone,
        fits: impl Fn(&Part, T) -> bool,
    ) -> bool {
        let mut parts = self.parts.iter();
        // Only the latest `**` ever needs to take more, which keeps the work quadratic at worst.
        let mut after_wildcard = None;
        loop {
            let wanted = parts.next();
            if wanted == Some(&Part::Any) {
                after_wildcard = Some((parts.clone(), segments.clone()));
                continue;
            }
            match (wanted, segments.next()) {
                (None, None) => return true,
                (Some(wanted), Some(segment)) if fits(wanted, segment) => continue,
                _ => {}
            }
            let Some((retry_parts, retry_segments)) = &mut after_wildcard else { return false };
            if retry_segments.next().is_none() {
                return false;
            }
            (parts, segments) = (retry_parts.clone(), retry_segments.clone());
        }
    }
}

impl TryFrom<String> for Glob {
    type Error = &'static str;

    fn try_from(pattern: String) -> Result<Self, Self::Error> {
        Self::new(&pattern)
    }
}

impl From<Glob> for String {
    fn from(glob: Glob) -> Self {
        glob.to_string()
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts = self.parts.iter().map(|part| match part {
            Part::Literal(text) => text,
            Part::One => "*",
            Part::Any => "**",
        });
        f.write_str(&Vec::from_iter(texts).join("/"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::testing::seeded;

    fn by_definition(pattern: &[&str], path: &[&str]) -> bool {
        match pattern {
            [] => path.is_empty(),
            ["**", rest @ ..] => (0..=path.len()).any(|taken| by_definition(rest, &path[taken..])),
            [first, rest @ ..] => {
                path.first().is_some_and(|segment| *first == "*" || first == segment)
                    && by_definition(rest, &path[1..])
            }
        }
    }

    #[test]
    fn malformed_patterns_are_refused() {
        for pattern in ["", "/a", "a/", "a//b", "orders*", "a/***"] {
            assert!(Glob::new(pattern).is_err(), "{pattern}");
        }
    }

    #[test]
    fn a_pattern_covers_narrower_ones_only() {
        let covers = |wide, narrow| Glob::new(wide).unwrap().covers(&Glob::new(narrow).unwrap());
        assert!(covers("a/**", "a/*/b/**") && covers("a/*", "a/*") && covers("*/b", "a/b"));
        assert!(!covers("a/*", "a/**") && !covers("a/b", "a/*") && !covers("a/**", "**"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn covers_and_prefixes_agree_with_matching(
            wide in vec(select(&["a", "*", "**"][..]), 1..4),
            narrow in vec(select(&["a", "b", "*", "**"][..]), 1..4),
            path in vec(select(&["a", "b"][..]), 1..5),
        ) {
            let [wide, narrow] = [wide, narrow].map(|pattern| Glob::new(&pattern.join("/")).unwrap());
            let path = path.join("/");
            if narrow.matches(&path) {
                prop_assert!(wide.matches(&path) || !wide.covers(&narrow));
                prop_assert!(path.starts_with(narrow.prefix()));
            }
        }

        #[test]
        fn matching_follows_the_definition(
            pattern in vec(select(&["a", "ab", "*", "**"][..]), 1..6),
            path in vec(select(&["a", "ab", "b"][..]), 1..6),
        ) {
            let glob = Glob::new(&pattern.join("/")).unwrap();
            prop_assert_eq!(glob.matches(&path.join("/")), by_definition(&pattern, &path));
            prop_assert_eq!(glob.shortest().matches(&path.join("/")), by_definition(&pattern, &path));
            prop_assert!(!glob.shortest().to_string().contains("**/**"));
        }
    }
}
