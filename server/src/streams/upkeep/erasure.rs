//! Erases all under a prefix. It deletes the streams, and then sees their data out of the database and the bucket.

use futures_util::future::join_all;

use super::{
    steps::{ROWS_PER_STEP, STREAMS_PER_STEP, Upkeep},
    turn::Turn,
};
use crate::{
    model::{Op, SECOND, StreamId, StreamPath},
    store::Erasure,
    streams::failure::Failure,
};

/// Each takes one step in a turn, so a large one does not hold up the others.
pub(super) const ERASURES_PER_TURN: usize = 32;

enum Progress {
    HasMore,
    /// For other kinds of upkeep.
    IsWaiting,
    Done,
}

pub(super) async fn erase(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    for erasure in upkeep.node.store.erasures(&turn.ids).await? {
        match step(upkeep, &erasure).await {
            Ok(Progress::HasMore) => turn.unfinished(erasure.id),
            Ok(Progress::IsWaiting) => turn.again(erasure.id, Some(turn.now + SECOND / 2)),
            Ok(Progress::Done) => {}
            Err(failure) => turn.failed(erasure.id, &failure),
        }
    }
    Ok(())
}

/// Data goes from streams to garbage to objects. It is looked for in that order, so none is missed on its way.
async fn step(upkeep: &Upkeep, erasure: &Erasure) -> Result<Progress, Failure> {
    let (store, prefix, range) = (&*upkeep.node.store, &erasure.prefix, erasure.prefix.range());
    if erasure.with_forks {
        // Before their sources, which then need not be kept for them.
        let forks = store.forks_outside(prefix, Some(erasure), STREAMS_PER_STEP).await?.first;
        if !forks.is_empty() {
            return delete(upkeep, &forks).await.map(|()| Progress::HasMore);
        }
    }
    let streams = store.streams_to_erase(erasure, STREAMS_PER_STEP).await?;
    if !streams.is_empty() || erasure.resume_at != range.start {
        delete(upkeep, &streams).await?;
        // At the end it starts again, for sources whose forks have gone since. So the last pass finds nothing.
        let resume_at = streams.get(STREAMS_PER_STEP - 1).map_or(&*range.start, |(_, path)| path.as_str());
        store.advance_erasure(erasure, Some(resume_at)).await?;
        return Ok(Progress::HasMore);
    }
    if store.erase_failures(erasure, ROWS_PER_STEP).await?
        + store.free_links(&range.start..&range.end, ROWS_PER_STEP).await?
        > 0
    {
        return Ok(Progress::HasMore);
    }

    let leftovers = store.leftovers(prefix, Some(erasure)).await?;
    match (leftovers.freeing, leftovers.objects) {
        (0, 0) => {
            store.advance_erasure(erasure, None).await?;
            return Ok(Progress::Done);
        }
        // Not sooner, or an object would be rewritten again for each stream that leaves it.
        (0, _) => store.rewrite_objects(prefix).await?,
        _ => {}
    }
    Ok(Progress::IsWaiting)
}

async fn delete(upkeep: &Upkeep, streams: &[(StreamId, StreamPath)]) -> Result<(), Failure> {
    let deletes = streams.iter().map(|(stream, path)| upkeep.writes.submit(path, Op::Erase(*stream)));
    join_all(deletes).await.into_iter().try_for_each(|deleted| deleted.map(drop))
}
