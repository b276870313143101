//! Applies the present rules to every stream: trims old data, and forgets idle producers.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{ROWS_PER_STEP, STREAMS_PER_STEP};
use crate::{
    model::{Head, Mark, Micros, Op, Position, Retention, Trim, micros},
    store::Snapshot,
    streams::{Failure, Streams, failure::patiently, read::Data},
};

const PAUSE: Duration = Duration::from_secs(1);
const CONCURRENT_TRIMS: usize = 2;
/// Enough to share commits, and few enough to leave the queue to clients.
const CONCURRENT_FORGETTINGS: usize = 32;

pub(super) fn start(streams: &Arc<Streams>) {
    let trims = streams.rules().policies().any(|policy| policy.retention != Retention::default());
    // Looking at producers reads them all, so it is done only a few times in their shortest life.
    let shortest_life = streams.rules().policies().filter_map(|policy| policy.producer_max_age).min();
    let producer_pause = shortest_life.map(|life| (life / 10).clamp(PAUSE, 3600 * PAUSE));
    if !trims && producer_pause.is_none() {
        return;
    }
    let owned = streams.clone();
    streams.spawn(async move {
        let mut producers_due = Instant::now();
        loop {
            let started = Instant::now();
            let with_producers = producer_pause.filter(|_| producers_due <= started);
            match sweep(&owned, with_producers.is_some()).await {
                Ok(()) => owned.metrics.retention_lag.set(started.elapsed()),
                Err(failure) => {
                    tracing::debug!(%failure, "retention failed and will be tried again");
                    owned.metrics.upkeep_failures.increment(1);
                }
            }
            producers_due = with_producers.map_or(producers_due, |pause| started + pause);
            sleep(if trims { PAUSE } else { producer_pause.unwrap_or(PAUSE) }).await;
        }
    });
}

async fn sweep(streams: &Streams, with_producers: bool) -> Result<(), Failure> {
    let mut from = String::new();
    loop {
        let started = Instant::now();
        let wait = streams.config.database_wait;
        let Snapshot { now, heads } = patiently(wait, || streams.store.scan(&from, STREAMS_PER_STEP)).await?;
        let scan_time = started.elapsed();

        let trims: Vec<_> =
            heads.iter().filter(|head| !head.has_ended(now)).map(|h| trim(streams, h, now)).collect();
        stream::iter(trims).buffer_unordered(CONCURRENT_TRIMS).collect::<()>().await;

        if with_producers {
            forget_producers(streams, &heads, now).await?;
        }

        let Some(last) = heads.last().filter(|_| heads.len() == STREAMS_PER_STEP) else { return Ok(()) };
        // The next path in order, as no path holds a NUL.
        from = format!("{}\u{1}", last.spec.path.as_str());
        // However many streams there are, looking at them takes a tenth of one connection.
        sleep(9 * scan_time.min(PAUSE)).await;
    }
}

async fn forget_producers(streams: &Streams, heads: &[Head], now: Micros) -> Result<(), Failure> {
    let (mut cutoffs, mut residents) = (Vec::new(), Vec::new());
    for head in heads.iter().filter(|head| head.may_forget_producers()) {
        let Some(max_age) = streams.rules().policy(&head.spec.path).producer_max_age else { continue };
        let cutoff = now - micros(max_age);
        cutoffs.push((head.id(), cutoff));
        if head.has_idle_resident(cutoff) && !head.has_ended(now) {
            residents
                .push(async move { streams.submit(&head.spec.path, Op::ForgetResident(cutoff), None).await });
        }
    }
    // One that fails is met again by the next sweep.
    stream::iter(residents).buffer_unordered(CONCURRENT_FORGETTINGS).count().await;
    while !cutoffs.is_empty() && streams.store.free_producers(&cutoffs, ROWS_PER_STEP).await? >= ROWS_PER_STEP
    {
    }
    Ok(())
}

async fn trim(streams: &Streams, head: &Head, now: Micros) {
    let retention = streams.rules().policy(&head.spec.path).retention;
    let trimmed = async {
        match find_trim(&streams.data, head, retention, now).await? {
            Some(trim) => streams.submit(&head.spec.path, Op::Trim(trim), None).await.map(drop),
            None => Ok(()),
        }
    };
    // A refusal, or vanished rows, means that another node was first or that the stream has gone.
    if let Err(failure) = trimmed.await
        && !matches!(failure, Failure::Refused(_) | Failure::Vanished)
    {
        tracing::debug!(%failure, "a trim failed and will be tried again");
        streams.metrics.upkeep_failures.increment(1);
    }
}

async fn find_trim(
    data: &Data,
    head: &Head,
    retention: Retention,
    now: Micros,
) -> Result<Option<Trim>, Failure> {
    let kept = head.kept();
    let max_bytes = retention.max_bytes.filter(|max_bytes| kept.end - kept.start > *max_bytes);
    let cutoff = retention.max_age.map(|age| now - micros(age)).filter(|cutoff| head.oldest_at < *cutoff);
    if kept.is_empty() || (max_bytes.is_none() && cutoff.is_none()) {
        return Ok(None);
    }

    let mut position = kept.start;
    if let Some(max_bytes) = max_bytes {
        let target = (kept.end - max_bytes).min(kept.end - 1);
        let append = data.append_around(head, target).await?;
        // Size never removes the newest append, which its readers may not have seen yet.
        let boundary =
            if append.start == target || append.end == kept.end { append.start } else { append.end };
        position = position.max(boundary);
    }
    if let Some(cutoff) = cutoff {
        position = first_committed_since(data, head, position, cutoff).await?;
    }

    let oldest_at = if position < kept.end { data.chunk_at(head, position).await?.committed_at } else { now };
    let start = match position == kept.start {
        true if oldest_at == head.oldest_at => return Ok(None),
        true => head.start,
        false => {
            let (tick, messages) =
                (data.tick_before(head, position).await?, data.messages_before(head, position).await?);
            Mark { position, tick, messages }
        }
    };
    Ok(Some(Trim { stream: head.id(), start: head.offset(start), messages: start.messages, oldest_at }))
}

/// An append boundary, since all the rows of an append have the same time.
async fn first_committed_since(
    data: &Data,
    head: &Head,
    mut low: Position,
    cutoff: Micros,
) -> Result<Position, Failure> {
    let mut high = head.tail.position;
    while low < high {
        let middle = low + (high - low) / 2;
        let row = data.chunk_at(head, middle).await?;
        if row.committed_at < cutoff {
            low = row.end().position.min(head.holder(middle).end);
        } else {
            high = row.start.position;
        }
    }
    Ok(low)
}
