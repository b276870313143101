//! What streams take up, and the quotas that bound it.

use std::ops::{Add, Index, IndexMut, Range, Sub};

use super::{Batch, Glob, Refusal, StreamPath};

/// Streams and their durable bytes: those that are stored, that a quota allows, or that it has left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
pub struct Usage {
    pub streams: i64,
    pub bytes: i64,
}

impl Usage {
    fn each(self, other: Self, combine: fn(i64, i64) -> i64) -> Self {
        Self { streams: combine(self.streams, other.streams), bytes: combine(self.bytes, other.bytes) }
    }

    pub fn least(self, other: Self) -> Self {
        self.each(other, i64::min)
    }

    /// Each figure that fits in `room`, and zero for one that does not.
    pub fn fitting(self, room: Self) -> Self {
        self.each(room, |wanted, room| if wanted <= room { wanted } else { 0 })
    }

    /// Whether either figure is more than one of so many parts of its limit.
    pub fn is_over_part_of(self, max: Self, parts: i64) -> bool {
        self.streams > max.streams / parts || self.bytes > max.bytes / parts
    }
}

impl Index<Resource> for Usage {
    type Output = i64;

    fn index(&self, resource: Resource) -> &i64 {
        if resource == Resource::Streams { &self.streams } else { &self.bytes }
    }
}

impl IndexMut<Resource> for Usage {
    fn index_mut(&mut self, resource: Resource) -> &mut i64 {
        if resource == Resource::Streams { &mut self.streams } else { &mut self.bytes }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.each(other, i64::saturating_add)
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.each(other, i64::saturating_sub)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Streams,
    Bytes,
}

#[derive(Debug, Clone)]
pub struct Quota {
    /// Has no `**`. Each path that it matches is a tenant, together with all below it.
    pub each: Glob,
    pub max: Usage,
}

impl Quota {
    /// The tenants that a path belongs to, each with the first quota that matches it.
    pub fn for_path<'a>(quotas: &'a [Self], path: &'a StreamPath) -> Vec<(&'a str, &'a Self)> {
        let (path, mut found) = (path.as_str(), Vec::<(&str, _)>::new());
        for quota in quotas {
            let mut ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
            let tenant = quota.each.depth().and_then(|depth| ends.nth(depth - 1)).map(|end| &path[..end]);
            let is_new = |tenant: &&str| found.iter().all(|(other, _)| other != tenant);
            found.extend(tenant.filter(is_new).filter(|it| quota.each.matches(it)).map(|it| (it, quota)));
        }
        found
    }

    /// A tenant's own path, and those below it. `0` is the character after `/`.
    pub fn ranges_of(tenant: &str) -> [Range<String>; 2] {
        [tenant.into()..format!("{tenant}\u{1}"), format!("{tenant}/")..format!("{tenant}0")]
    }
}

impl Batch<'_> {
    /// Adds room that a write to the path has reserved. Without any call, the path has no quota.
    pub fn load_quota(&mut self, path: StreamPath, room: Usage) {
        self.quota_left.entry(path).and_modify(|left| *left = *left + room).or_insert(room);
    }
}

/// Takes `wanted` from what is left.
pub(super) fn take(left: Option<&mut Usage>, wanted: Usage) -> Result<(), Refusal> {
    let Some(left) = left else { return Ok(()) };
    if wanted.streams > left.streams {
        return Err(Refusal::OverQuota(Resource::Streams, wanted.streams));
    } else if wanted.bytes > left.bytes {
        return Err(Refusal::OverQuota(Resource::Bytes, wanted.bytes));
    }
    *left = *left - wanted;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::path;

    #[test]
    fn each_tenant_of_a_path_gets_the_first_quota_that_matches_it() {
        let quota =
            |(each, streams)| Quota { each: Glob::new(each).unwrap(), max: Usage { streams, bytes: 0 } };
        let quotas = [("o/big", 1), ("o/*", 2), ("o/*/u/*", 3)].map(quota);
        let of = |text| {
            Vec::from_iter(
                Quota::for_path(&quotas, &path(text))
                    .iter()
                    .map(|(it, quota)| format!("{it} {}", quota.max.streams)),
            )
        };
        assert_eq!(of("o/big/u/7/chat"), ["o/big 1", "o/big/u/7 3"]);
        assert_eq!(of("o/bigger"), ["o/bigger 2"]);
        assert!(of("o").is_empty() && of("other/a").is_empty());
    }
}
