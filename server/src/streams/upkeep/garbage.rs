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
    let mut needed = Vec::new();
    if position == Garbage::WHOLE_STREAM {
        while store.free_producers(&[(stream, Micros::MAX)], ROWS_PER_STEP).await? >= ROWS_PER_STEP {}
        while store.free_ephemeral(&[stream], ROWS_PER_STEP).await? >= ROWS_PER_STEP {}
    } else {
        // A fork made from now on starts no earlier than `position`.
        needed = store.inherited_ranges(stream, ROWS_PER_STEP).await?;
        // Whatever lies past a full list may be needed too.
        if let Some(last) = needed.get_mut(ROWS_PER_STEP - 1) {
            last.end = position;
        }
        needed.retain(|range| range.start < position);
    }
    let mut from = 0;
    for kept in needed.iter().chain([&(position..position)]) {
        while from < kept.start
            && store.free_chunks(stream, from..kept.start, ROWS_PER_STEP).await? >= ROWS_PER_STEP
        {}
        from = from.max(kept.end);
    }
    // While forks hold rows back, this entry stays to come due again, and only earlier ones go.
    let finished = if needed.is_empty() { position } else { position - 1 };
    Ok(store.finish_garbage(Garbage { stream, position: finished }).await?)
}
