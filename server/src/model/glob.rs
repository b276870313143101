//! Patterns over stream paths, as the protocol defines them for subscriptions.

use std::fmt;

/// `*` stands for one segment and `**` for any number, none included. Every other character is itself.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Glob(Box<str>);

impl Glob {
    pub fn new(pattern: &str) -> Result<Self, &'static str> {
        for segment in pattern.split('/') {
            if segment.is_empty() {
                return Err("it has an empty segment: leave out a leading, trailing or doubled /");
            }
            // Taking `orders*` literally would silently match nothing.
            if segment.contains('*') && segment != "*" && segment != "**" {
                return Err("* and ** stand for whole segments, so they must be alone between slashes");
            }
        }
        Ok(Self(pattern.into()))
    }

    /// What every matching path starts with.
    pub fn prefix(&self) -> &str {
        self.0.split('*').next().unwrap_or_default().trim_end_matches('/')
    }

    pub fn is_literal(&self) -> bool {
        !self.0.contains('*')
    }

    pub fn matches_everything(&self) -> bool {
        self.0.split('/').all(|segment| segment == "**")
    }

    /// Each [`Glob::prefix`] that a pattern which matches this path could have.
    pub fn prefixes_of(path: &str) -> impl Iterator<Item = &str> {
        path.match_indices('/').map(|(end, _)| &path[..end]).chain(["", path])
    }

    pub fn matches(&self, path: &str) -> bool {
        self.matches_where(path, |_| true)
    }

    /// Whether this matches every path that `other` does. May say no for odd spellings such as `*/**`.
    pub fn covers(&self, other: &Self) -> bool {
        self.matches_where(&other.0, |segment| segment != "**")
    }

    fn matches_where(&self, path: &str, is_one_segment: impl Fn(&str) -> bool) -> bool {
        if !path.starts_with(self.prefix()) {
            return false;
        }
        let (mut pattern, mut path) = (self.0.split('/'), path.split('/'));
        // Only the latest `**` ever needs to take more, which keeps the work quadratic at worst.
        let mut after_wildcard = None;
        loop {
            let wanted = pattern.next();
            if wanted == Some("**") {
                after_wildcard = Some((pattern.clone(), path.clone()));
                continue;
            }
            match (wanted, path.next()) {
                (None, None) => return true,
                (Some(wanted), Some(segment))
                    if wanted == segment || (wanted == "*" && is_one_segment(segment)) => {}
                _ => {
                    let Some((retry_pattern, retry_path)) = &mut after_wildcard else { return false };
                    if retry_path.next().is_none() {
                        return false;
                    }
                    (pattern, path) = (retry_pattern.clone(), retry_path.clone());
                }
            }
        }
    }
}

impl TryFrom<String> for Glob {
    type Error = &'static str;

    fn try_from(pattern: String) -> Result<Self, Self::Error> {
        Self::new(&pattern)
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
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
                prop_assert!(Glob::prefixes_of(&path).any(|prefix| prefix == narrow.prefix()));
            }
        }

        #[test]
        fn matching_follows_the_definition(
            pattern in vec(select(&["a", "ab", "*", "**"][..]), 1..6),
            path in vec(select(&["a", "ab", "b"][..]), 1..6),
        ) {
            let glob = Glob::new(&pattern.join("/")).unwrap();
            prop_assert_eq!(glob.matches(&path.join("/")), by_definition(&pattern, &path));
        }
    }
}
