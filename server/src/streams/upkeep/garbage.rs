//! Frees the rows of deleted streams and of trimmed data, except those that a fork can still read.

use super::{Progress, ROWS_PER_STEP, STREAMS_PER_STEP, seconds};
use crate::{
    model::{Micros, SECOND},
    store::{Garbage, Store},
    streams::{Failure, Streams},
};

/// Lets a read that has just been planned finish.
const GRACE: Micros = 2 * SECOND;

pub(super) async fn collect(streams: &Streams) -> Result<Progress, Failure> {
    let mut due = streams.store.claim_garbage(GRACE, STREAMS_PER_STEP).await?;
    streams.metrics.garbage_lag.set(seconds(due.iter().map(|(_, late)| *late).max()));
    let progress = Progress::after(due.len(), STREAMS_PER_STEP);
    // A stream's furthest entry covers its others.
    due.sort_unstable_by_key(|(garbage, _)| (garbage.stream, std::cmp::Reverse(garbage.position)));
    due.dedup_by_key(|(garbage, _)| garbage.stream);
    for (garbage, _) in due {
        free(&*streams.store, garbage).await?;
    }
    Ok(progress)
}

async fn free(store: &dyn Store, garbage: Garbage) -> Result<(), Failure> {
    let Garbage { stream, position } = garbage;
    let mut needed = None;
    if position == Garbage::WHOLE_STREAM {
        while store.free_producers(&[(stream, Micros::MAX)], ROWS_PER_STEP).await? >= ROWS_PER_STEP {}
        while store.free_ephemeral(&[stream], ROWS_PER_STEP).await? >= ROWS_PER_STEP {}
    } else {
        // A fork made from now on starts no earlier than `position`.
        needed = store.inherited_range(stream).await?.filter(|needed| needed.start < position);
    }
    let kept = needed.clone().unwrap_or(position..position);
    for range in [0..kept.start, kept.end..position].into_iter().filter(|range| !range.is_empty()) {
        while store.free_chunks(stream, range.clone(), ROWS_PER_STEP).await? >= ROWS_PER_STEP {}
    }
    // While forks hold rows back, this entry stays to come due again, and only earlier ones go.
    let finished = if needed.is_some() { position - 1 } else { position };
    Ok(store.finish_garbage(Garbage { stream, position: finished }).await?)
}
