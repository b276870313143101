//! The parts of the order of paths in which a set of patterns can match, so that a listing skips the rest.

use regex_syntax::hir::{Look, literal::Extractor};

use super::{Glob, Matcher};

/// A run of paths that are neighbours in the order of their bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Span {
    Only(String),
    Under(String),
}

impl Span {
    fn first(&self) -> &str {
        let (Self::Only(first) | Self::Under(first)) = self;
        first
    }

    fn holds(&self, path: &str) -> bool {
        match self {
            Self::Only(only) => path == only,
            Self::Under(prefix) => path.starts_with(prefix),
        }
    }
}

/// Holds every path that its patterns match, and may hold others.
#[derive(Debug, Clone, Default)]
pub struct Scope(Vec<Span>);

impl Scope {
    pub fn everything() -> Self {
        Self(vec![Span::Under(String::new())])
    }

    pub fn add_glob(&mut self, glob: &Glob) {
        let prefix = glob.prefix();
        if prefix.is_empty() {
            return self.0.push(Span::Under(String::new()));
        }
        // Two spans, since `users/1/**` has nothing to do with `users/10`.
        self.0.push(Span::Only(prefix.into()));
        if !glob.is_literal() {
            self.0.push(Span::Under(format!("{prefix}/")));
        }
    }

    pub fn add(&mut self, matcher: &Matcher) {
        match matcher {
            Matcher::Name(path) => self.0.push(Span::Only(path.as_str().into())),
            Matcher::Glob(glob) => self.add_glob(glob),
            Matcher::Regex(regex) => {
                let prefixes = regex_prefixes(regex.as_str()).unwrap_or_else(|| vec![String::new()]);
                self.0.extend(prefixes.into_iter().map(Span::Under));
            }
        }
    }

    /// The part of the scope whose paths start with `prefix`.
    pub fn under(self, prefix: &str) -> Self {
        let narrow = |span: Span| match span {
            _ if span.first().starts_with(prefix) => Some(span),
            Span::Under(_) if span.holds(prefix) => Some(Span::Under(prefix.into())),
            _ => None,
        };
        Self(self.0.into_iter().filter_map(narrow).collect())
    }

    /// The first place in the scope that is `from` or later.
    pub fn seek<'a>(&'a self, from: &'a str) -> Option<&'a str> {
        let entry = |span: &'a Span| match span.holds(from) {
            true => Some(from),
            false => Some(span.first()).filter(|first| *first > from),
        };
        self.0.iter().filter_map(entry).min()
    }

    pub fn holds(&self, path: &str) -> bool {
        self.0.iter().any(|span| span.holds(path))
    }
}

/// Texts one of which every matching path starts with, if the expression has any.
fn regex_prefixes(pattern: &str) -> Option<Vec<String>> {
    let tree = regex_syntax::parse(pattern).ok()?;
    if !tree.properties().look_set_prefix().contains(Look::Start) {
        return None;
    }
    // A literal may have been cut within a character, and no path has a NUL.
    let text = |bytes: &[u8]| Some(bytes.utf8_chunks().next()?.valid().split('\0').next()?.to_owned());
    let prefixes = Extractor::new().limit_total(16).extract(&tree);
    prefixes.literals()?.iter().map(|literal| text(literal.as_bytes())).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::testing::seeded;

    fn of_regex(pattern: &str) -> Scope {
        let mut scope = Scope::default();
        scope.add(&Matcher::Regex(regex::Regex::new(pattern).unwrap()));
        scope
    }

    #[test]
    fn a_glob_skips_the_neighbours_of_its_prefix() {
        let mut scope = Scope::default();
        scope.add_glob(&Glob::new("users/1/**").unwrap());
        assert_eq!(scope.seek(""), Some("users/1"));
        assert_eq!(scope.seek("users/1-a"), Some("users/1/"));
        assert_eq!(scope.seek("users/1/a"), Some("users/1/a"));
        assert_eq!(scope.seek("users/10"), None);
    }

    #[test]
    fn only_an_anchored_expression_narrows() {
        let anchored = of_regex("^(?:(news|blog)/.+)$");
        assert_eq!(anchored.seek(""), Some("blog/"));
        assert_eq!(anchored.seek("c"), Some("news/"));
        assert_eq!(anchored.seek("o"), None);
        for pattern in ["news/.+", "^news|blog", "^.*news", "^(news)?", "(?m)^news"] {
            assert!(of_regex(pattern).holds("a/\nnews/blog"), "{pattern}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_match_is_skipped(
            pattern in vec(select(&["a", "a-", "ab", "*", "**"][..]), 1..4),
            path in vec(select(&["a", "a-", "ab", "b"][..]), 1..4),
            prefix in "[ab/-]{0,3}",
            from in "[ab/-]{0,4}",
        ) {
            let (glob, path) = (Glob::new(&pattern.join("/")).unwrap(), path.join("/"));
            let mut scope = Scope::default();
            scope.add_glob(&glob);
            let scope = scope.under(&prefix);
            prop_assert!(path.starts_with(&prefix) || !scope.holds(&path));
            if glob.matches(&path) && path.starts_with(&prefix) && from <= path {
                prop_assert!(scope.holds(&path));
                prop_assert!(scope.seek(&from).is_some_and(|at| *from <= *at && *at <= *path));
            }
        }
    }
}
