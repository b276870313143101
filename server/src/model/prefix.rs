//! All paths that start with some text, as usage and erasure name them.

use std::ops::Range;

use super::{Glob, MAX_PATH_BYTES, glob::Part};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Prefix(String);

impl Prefix {
    /// Refuses text that no path can start with, since an answer of "nothing there" would mislead.
    pub fn new(text: &str) -> Result<Self, &'static str> {
        if text.len() > MAX_PATH_BYTES {
            Err("is longer than any path can be")
        } else if text.contains('\0') {
            Err("holds a NUL character")
        } else if text.starts_with('/') || text.contains("//") {
            Err("has a leading or doubled /, which no path has; it is like users/42/")
        } else {
            Ok(Self(text.into()))
        }
    }

    pub fn stored(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// In the order of bytes.
    pub fn range(&self) -> Range<String> {
        let last = char::MAX.to_string().repeat((MAX_PATH_BYTES - self.0.len()) / 4 + 1);
        self.0.clone()..format!("{}{last}", self.0)
    }

    /// Matches all of its paths. `users/4` also starts `users/42`, so an unfinished segment counts as any.
    pub fn glob(&self) -> Glob {
        let whole = self.0.rsplit_once('/').into_iter().flat_map(|(whole, _)| whole.split('/'));
        Glob::of(whole.map(|segment| Part::Literal(segment.into())).chain([Part::One, Part::Any]).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn a_grant_covers_a_prefix_only_if_it_covers_all_that_starts_with_it() {
        let covers = |grant, prefix| Glob::new(grant).unwrap().covers(&Prefix::new(prefix).unwrap().glob());
        assert!(
            covers("u/4/**", "u/4/")
                && covers("u/4/**", "u/4/chat")
                && covers("u/*/**", "u/4")
                && covers("**", "")
        );
        assert!(
            !covers("u/4/**", "u/4")
                && !covers("u/4/*", "u/4/")
                && !covers("u/4/**", "u/*/")
                && !covers("u/**", "u")
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn its_range_and_its_glob_hold_the_paths_that_start_with_it(
            prefix in "([a*\u{10FFFF}]/?){0,3}",
            path in "([a*\u{10FFFF}]/?){0,4}[a0\u{10FFFF}]",
        ) {
            let (starts, prefix) = (path.starts_with(&prefix), Prefix::new(&prefix).unwrap());
            prop_assert_eq!(prefix.range().contains(&path), starts);
            prop_assert!(prefix.glob().matches(&path) || !starts);
        }
    }
}
