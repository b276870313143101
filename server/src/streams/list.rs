//! Pages through the streams that a caller may see, with bounded work for each page.

use std::{fmt, sync::Arc};

use super::{
    failure::{Failure, patiently},
    node::Node,
};
use crate::model::{Head, Scope, StreamId, StreamPath};

/// A page ends after this many heads or queries, however few streams it has found by then.
const MAX_HEADS: usize = 10_000;
const MAX_QUERIES: usize = 64;
const MAX_HEADS_PER_QUERY: usize = 2048;

/// Where a listing goes on. As text it is a path, with `//` and an id after it if it has one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bookmark {
    pub after: String,
    /// A later stream that the listing has passed too, but whose path the caller may not learn. Should it
    /// be removed, the listing goes over the ground since `after` again, and so misses nothing.
    pub hidden: Option<StreamId>,
}

impl Bookmark {
    pub fn parse(text: &str) -> Self {
        let parts = text.rsplit_once("//").and_then(|(after, id)| Some((after, id.parse().ok()?)));
        let (after, hidden) = parts.map_or((text, None), |(after, id)| (after, Some(id)));
        Self { after: after.into(), hidden }
    }

    fn at(head: &Head) -> Self {
        Self { after: head.spec.path.as_str().into(), hidden: None }
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.after)?;
        self.hidden.map_or(Ok(()), |id| write!(f, "//{id}"))
    }
}

pub struct Listing {
    pub heads: Vec<Head>,
    /// `None` at the end. A page that has one may be short, or even empty.
    pub next: Option<Bookmark>,
}

/// The least text that sorts after `path`. No path has a NUL.
fn successor(path: &str) -> String {
    format!("{path}\u{1}")
}

pub struct Listings {
    node: Arc<Node>,
}

impl Listings {
    pub(super) fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone() }
    }

    /// Up to `limit` streams within `scope` that have not ended, in the order of their paths.
    pub async fn page(
        &self,
        scope: &Scope,
        may_see: impl Fn(&StreamPath) -> bool,
        mut passed: Bookmark,
        limit: usize,
    ) -> Result<Listing, Failure> {
        let wait = self.node.config.database_wait;
        let mut from = successor(&passed.after);
        if let Some(id) = passed.hidden
            && let Some(path) = patiently(wait, || self.node.shards.of(id).path_of(id)).await?
        {
            from = from.max(successor(path.as_str()));
        }

        // One more than the page holds, to tell whether there is another.
        let (mut heads, mut wanted, mut scanned) = (Vec::new(), limit + 1, 0);
        for _ in 0..MAX_QUERIES {
            let Some(start) = scope.seek(&from) else { return Ok(Listing { heads, next: None }) };
            let found = patiently(wait, || self.node.shards.scan(start, wanted)).await?;
            let Some((last, _)) = found.last() else { return Ok(Listing { heads, next: None }) };
            let (is_end, ran_out_of_scope) = (found.len() < wanted, !scope.holds(last.spec.path.as_str()));
            from = successor(last.spec.path.as_str());
            scanned += found.len();

            for (head, has_ended) in found {
                let path = &head.spec.path;
                if !scope.holds(path.as_str()) || !may_see(path) {
                    passed.hidden = Some(head.id());
                } else if has_ended {
                    passed = Bookmark::at(&head);
                } else if heads.len() == limit {
                    let next = heads.last().map(Bookmark::at);
                    return Ok(Listing { heads, next });
                } else {
                    passed = Bookmark::at(&head);
                    heads.push(head);
                }
            }
            if is_end {
                return Ok(Listing { heads, next: None });
            } else if scanned >= MAX_HEADS {
                break;
            } else if !ran_out_of_scope {
                wanted = (wanted * 4).min(MAX_HEADS_PER_QUERY);
            }
        }
        Ok(Listing { heads, next: scope.seek(&from).map(|_| passed) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn a_bookmark_survives_as_text() {
        for (after, hidden) in [("", None), ("", Some(7)), ("a/7", None), ("a/", Some(7)), ("a//b", None)] {
            let bookmark = Bookmark { after: after.into(), hidden };
            assert_eq!(Bookmark::parse(&bookmark.to_string()), bookmark);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_bookmark_round_trips(after in "([a1é-]{1,3}(/[a1é-]{1,3}){0,2})?", hidden: Option<i64>) {
            let bookmark = Bookmark { after, hidden };
            prop_assert_eq!(Bookmark::parse(&bookmark.to_string()), bookmark);
        }
    }
}
