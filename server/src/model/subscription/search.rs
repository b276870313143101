//! Finds the stored patterns that match some paths, without looking at those that do not.
//!
//! The index of patterns is walked a segment at a time. For `u/7/chat` the first step asks about `u`, `*` and `**`.
//! If patterns go on after `u`, the next asks about `u/7`, `u/*` and `u/**`, and so on.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::model::StreamPath;

pub struct Search<'a> {
    paths: &'a [StreamPath],
    segments: Vec<Vec<&'a str>>,
    /// The starts of patterns to ask about. With each, the paths that it fits, and how many of their segments it takes.
    starts: HashMap<String, BTreeSet<(usize, usize)>>,
}

impl<'a> Search<'a> {
    pub fn new(paths: &'a [StreamPath]) -> Self {
        let segments = paths.iter().map(|path| path.as_str().split('/').collect()).collect();
        let mut search = Self { paths, segments, starts: HashMap::default() };
        search.extend("", &(0..paths.len()).map(|path| (path, 0)).collect());
        search
    }

    /// What to ask about next. Empty once the search is over.
    pub fn starts(&self) -> Vec<&str> {
        self.starts.keys().map(String::as_str).collect()
    }

    /// The paths that one of [`Self::starts`] matches, taken as a whole pattern.
    pub fn matched_by(&self, pattern: &str) -> impl Iterator<Item = &'a StreamPath> {
        let places = self.starts.get(pattern).into_iter().flatten();
        places
            .filter(|(path, taken)| *taken == self.segments[*path].len())
            .map(|(path, _)| &self.paths[*path])
    }

    /// Goes on from those starts that longer patterns begin with.
    pub fn descend(&mut self, continued: &[String]) {
        let before = std::mem::take(&mut self.starts);
        for (start, places) in continued.iter().filter_map(|start| before.get_key_value(start)) {
            self.extend(&format!("{start}/"), places);
        }
    }

    fn extend(&mut self, start: &str, places: &BTreeSet<(usize, usize)>) {
        let mut last_path = None;
        for &(path, taken) in places {
            let segments = &self.segments[path];
            let mut add = |part: &str, taken: std::ops::RangeInclusive<usize>| {
                self.starts
                    .entry(format!("{start}{part}"))
                    .or_default()
                    .extend(taken.map(|taken| (path, taken)));
            };
            if let Some(segment) = segments.get(taken) {
                add(segment, taken + 1..=taken + 1);
                add("*", taken + 1..=taken + 1);
            }
            // From a path's first place, `**` reaches all its others.
            if last_path.replace(path) != Some(path) {
                add("**", taken..=segments.len());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::model::{
        Glob,
        testing::{path, seeded},
    };

    /// The matches, and how many starts were asked about.
    fn search<'a>(
        patterns: &BTreeSet<String>,
        paths: &'a [StreamPath],
    ) -> (BTreeSet<(String, &'a StreamPath)>, usize) {
        let (mut search, mut found, mut asked) = (Search::new(paths), BTreeSet::new(), 0);
        while let starts @ [_, ..] = &search.starts()[..] {
            asked += starts.len();
            for pattern in starts.iter().filter(|start| patterns.contains(**start)) {
                found.extend(search.matched_by(pattern).map(|path| (pattern.to_string(), path)));
            }
            let goes_on =
                |start: &&&str| patterns.range(format!("{start}/")..format!("{start}0")).next().is_some();
            search.descend(&Vec::from_iter(starts.iter().filter(goes_on).map(|start| start.to_string())));
        }
        (found, asked)
    }

    #[test]
    fn patterns_that_fail_add_no_work() {
        let paths = [path("u/7/t1")];
        let patterns = |count| (0..count).flat_map(|n| [format!("u/*/t{n}"), format!("**/x{n}")]).collect();
        assert_eq!(search(&patterns(2), &paths), search(&patterns(2000), &paths));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_finds_exactly_the_patterns_that_match(
            patterns in vec(vec(select(&["a", "b", "*", "**"][..]), 1..5), 0..8),
            paths in vec(vec(select(&["a", "b", "*", "**"][..]), 1..5), 1..4),
        ) {
            let patterns = BTreeSet::from_iter(patterns.iter().map(|parts| parts.join("/")));
            let paths = Vec::from_iter(paths.iter().map(|parts| path(&parts.join("/"))));
            let pairs = patterns.iter().flat_map(|pattern| paths.iter().map(|path| (pattern.clone(), path)));
            let matches = pairs.filter(|(pattern, path)| Glob::new(pattern).unwrap().matches(path.as_str()));
            prop_assert_eq!(search(&patterns, &paths).0, BTreeSet::from_iter(matches));
        }
    }
}
