//! Forgets producers that have been idle for longer than their stream's rule allows.

use bytes::Bytes;
use foldhash::HashSet;
use futures_util::future::join_all;

use super::{
    steps::{ROWS_PER_STEP, Upkeep},
    turn::Turn,
};
use crate::{
    model::{IdleProducers, Op, micros},
    streams::failure::Failure,
};

pub(super) async fn forget(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let (store, now) = (&*upkeep.store, turn.now);
    let layouts = store.layouts(&turn.ids).await?;
    let with_rows = HashSet::from_iter(layouts.iter().filter(|it| it.has_producer_rows).map(|it| it.stream));
    let mut heads = Vec::new();
    for head in store.heads_by_id(&turn.ids).await?.heads {
        let policy = upkeep.policy(&head);
        turn.again(head.id(), head.producers_due(policy, with_rows.contains(&head.id()), now));
        let life = policy.producer_max_age.filter(|_| head.may_forget_producers());
        heads.extend(life.map(|life| (head, now - micros(life))));
    }

    let (mut rest, mut after) = (&heads[..], Bytes::new());
    while !rest.is_empty() {
        let cutoffs: Vec<_> = rest.iter().map(|(head, cutoff)| (head.id(), *cutoff)).collect();
        let idle = store.idle_producers(&cutoffs, &after, ROWS_PER_STEP).await?;
        // A full list may have stopped in the middle of a stream.
        let last = idle.get(ROWS_PER_STEP - 1);
        let cut = last.and_then(|(stream, _)| rest.iter().position(|(head, _)| head.id() == *stream));
        let mut writes = Vec::new();
        for (head, cutoff) in &rest[..cut.map_or(rest.len(), |cut| cut + 1)] {
            let ids: Vec<_> =
                idle.iter().filter(|(stream, _)| *stream == head.id()).map(|(_, id)| id.clone()).collect();
            if !ids.is_empty() || head.lists_idle_producer(*cutoff) {
                writes.push(
                    upkeep.writes.submit(&head.spec.path, Op::Forget(IdleProducers { cutoff: *cutoff, ids })),
                );
            }
        }
        // A refusal means that the stream has gone.
        if let Some(failure) = join_all(writes)
            .await
            .into_iter()
            .filter_map(Result::err)
            .find(|f| !matches!(f, Failure::Refused(_)))
        {
            return Err(failure);
        }
        rest = &rest[cut.unwrap_or(rest.len())..];
        after = last.map(|(_, id)| id.clone()).unwrap_or_default();
    }
    Ok(())
}
