//! Frees the rows and segments of deleted streams and of trimmed data, except those that a fork can still read.

use std::ops::Range;

use foldhash::HashMap;

use super::{
    objects,
    steps::{HasMore, ROWS_PER_STEP, STREAMS_PER_STEP, Upkeep},
};
use crate::{
    model::{Micros, Position, SECOND},
    store::{Due, Garbage, Shard},
    streams::failure::Failure,
};

/// Lets a read that has just been planned finish.
pub(super) const GRACE: Micros = 2 * SECOND;
/// For all the entries of a turn together.
const ROWS_PER_ROUND: usize = 8192;
/// After so many, the entries that have come due meanwhile get their turn.
const ROUNDS_PER_TURN: usize = 25;

/// A claimed entry, and what is left to do for it.
struct Freeing {
    claim: Garbage,
    /// The last comes first.
    ranges: Vec<Range<Position>>,
    is_needed_by_forks: bool,
}

pub(super) fn how_soon(due: &Due) -> Option<Micros> {
    due.garbage.map(|wait| wait + GRACE).into_iter().chain(due.orphans).min()
}

pub(super) async fn collect(upkeep: &Upkeep) -> Result<HasMore, Failure> {
    let store = &*upkeep.store;
    let mut orphaned = None;
    if upkeep.due().orphans.is_some_and(|wait| wait <= 0) {
        orphaned = store.find_orphans(ROWS_PER_STEP).await?;
    }
    if let Some(streams @ 1..) = orphaned {
        tracing::info!(streams, "found deleted data that was never freed, and will free it");
    }

    let due = store.claim_garbage(GRACE, STREAMS_PER_STEP).await?;
    let deleted = due.iter().filter(|(claim, _)| claim.position == Garbage::WHOLE_STREAM);
    let deleted: Vec<_> = deleted.map(|(claim, _)| claim.stream).collect();
    while !deleted.is_empty() && store.free_ephemeral(&deleted, ROWS_PER_STEP).await? >= ROWS_PER_STEP {}

    let (was_full, mut left) = (due.len() == STREAMS_PER_STEP, Vec::new());
    for (claim, has_forks) in due {
        let needed = if has_forks { needed_by_forks(store, &claim).await } else { Ok(Vec::new()) };
        // A fork's worker may be down. The entry comes back when its lease ends, and holds up no other.
        let Ok(needed) = needed.inspect_err(|_| upkeep.node.metrics.upkeep_failures.increment(1)) else {
            continue;
        };
        left.push(Freeing {
            ranges: ranges_between(&needed, &claim),
            is_needed_by_forks: !needed.is_empty(),
            claim,
        });
    }
    for round in 0.. {
        let mut finished = Vec::new();
        for done in Vec::from_iter(left.extract_if(.., |entry| entry.ranges.is_empty())) {
            match done.is_needed_by_forks {
                true => store.put_off_garbage(&done.claim).await?,
                false => finished.push(done.claim),
            }
        }
        if !finished.is_empty() {
            store.finish_garbage(&finished).await?;
        }
        if left.is_empty() || round == ROUNDS_PER_TURN {
            break;
        }
        free(upkeep, &mut left).await?;
    }
    // Each entry says where to go on.
    if !left.is_empty() {
        store.give_up_garbage(&Vec::from_iter(left.iter().map(|entry| entry.claim.clone())), GRACE).await?;
    }
    Ok(orphaned.is_some() || was_full || !left.is_empty())
}

/// One round for all entries. Drops those whose claim was lost.
async fn free(upkeep: &Upkeep, entries: &mut Vec<Freeing>) -> Result<(), Failure> {
    let next = entries.iter().filter_map(|entry| Some((entry.claim.clone(), entry.ranges.last()?.clone())));
    let (each, look_every) = (ROWS_PER_ROUND / entries.len(), objects::look_every(&upkeep.node.config));
    let renewed = upkeep.store.free(&Vec::from_iter(next), each, look_every).await?;
    let mut renewed: HashMap<_, _> =
        renewed.into_iter().map(|claim| ((claim.stream, claim.position), claim)).collect();
    entries.retain_mut(|entry| {
        let Some(claim) = renewed.remove(&(entry.claim.stream, entry.claim.position)) else { return false };
        let rest = entry.ranges.pop().map(|range| claim.freed_to..range.end);
        entry.ranges.extend(rest.filter(|rest| !rest.is_empty()));
        entry.claim = claim;
        true
    });
    Ok(())
}

/// What is left of the entry around the ranges that are `needed`, in reverse order.
fn ranges_between(needed: &[Range<Position>], claim: &Garbage) -> Vec<Range<Position>> {
    let (mut from, mut ranges) = (claim.freed_to, Vec::new());
    for kept in needed.iter().chain([&(claim.position..claim.position)]) {
        ranges.extend((from < kept.start).then_some(from..kept.start));
        from = from.max(kept.end);
    }
    ranges.reverse();
    ranges
}

/// In order of their starts. A fork made from now on starts no earlier than the claim's position.
async fn needed_by_forks(store: &dyn Shard, claim: &Garbage) -> Result<Vec<Range<Position>>, Failure> {
    let mut needed = store.inherited_ranges(claim.stream, ROWS_PER_STEP).await?;
    // Whatever lies past a full list may be needed too.
    if let Some(last) = needed.get_mut(ROWS_PER_STEP - 1) {
        last.end = claim.position;
    }
    needed.retain(|range| range.start < claim.position);
    Ok(needed)
}
