//! Packs rows into segments. Every stream that is written passes through here, and so does each stream of a sweep.

use std::{ops::Range, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    steps::{HasMore, STREAMS_PER_STEP, Upkeep},
    turn::{Taken, Turn},
};
use crate::{
    model::{
        ChunkIndex, Contents, Damaged, Head, Layout, Micros, Op, Position, Run, SECOND, Segment, StreamId,
        Task,
    },
    store::{Packed, Shard},
    streams::{
        failure::{Failure, off_thread},
        read::damaged,
    },
};

/// These bound one transaction, whose flush the next append must wait for.
const GROUP_BYTES: i64 = 2 << 20;
const GROUP_ROWS: i64 = 10_000;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// After this long, streams that have come due meanwhile get their turn.
const PACKING_TIME: Duration = Duration::from_secs(2);

/// What is to be packed of one stream.
struct Job<'a> {
    head: &'a Head,
    extended: Option<Segment>,
    range: Range<Position>,
    /// No fewer than the rows in that range.
    messages: i64,
}

impl Job<'_> {
    /// As a share of a group: 1 or more fills it.
    fn size(&self) -> f64 {
        ((self.range.end - self.range.start) as f64 / GROUP_BYTES as f64)
            .max(self.messages as f64 / GROUP_ROWS as f64)
    }
}

/// A sweep goes on only while the queue is short, so it never holds up the streams that are being written.
pub(super) async fn step(upkeep: &Upkeep) -> Result<HasMore, Failure> {
    let Taken { count, has_more } = upkeep.take_turn(Task::Packing, STREAMS_PER_STEP, pack).await?;
    let may_sweep = count <= STREAMS_PER_STEP / 2 && upkeep.due().sweep.is_some();
    let swept = may_sweep && upkeep.store.sweep(STREAMS_PER_STEP / 2).await?;
    Ok(has_more || swept)
}

async fn pack(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let (store, packing, now) = (&*upkeep.store, upkeep.node.config.rules.packing, turn.now);
    let heads = store.heads_by_id(&turn.ids).await?.heads;
    let layouts: HashMap<_, _> =
        store.layouts(&turn.ids).await?.into_iter().map(|it| (it.stream, it)).collect();
    let streams = heads.iter().filter(|head| !head.has_ended(now) || head.forks > 0);
    let streams: Vec<_> = streams.filter_map(|head| Some((head, layouts.get(&head.id())?))).collect();

    let resting =
        join_all(streams.iter().map(|(head, layout)| comes_to_rest(upkeep, head, layout, now))).await;
    let mut jobs = Vec::new();
    for ((head, layout), is_at_rest) in streams.into_iter().zip(resting) {
        let (id, policy) = (head.id(), upkeep.policy(head));
        turn.again(id, (!is_at_rest).then(|| now + packing.period()));
        // Saves queue these too, but only a sweep or this tells of a stream that was written under other rules.
        turn.also(id, Task::Retention, head.retention_due(policy, now));
        turn.also(id, Task::Producers, head.producers_due(policy, layout.has_producer_rows, now));

        let target = packing.target(head, layout, is_at_rest, now);
        let rows = layout.rows.zip(target);
        let oldest = layout
            .unarchived
            .map(|(_, newest_at)| newest_at)
            .or(rows.map(|(rows, _)| rows.oldest_at))
            .filter(|_| upkeep.node.bucket.is_some());
        turn.also(id, Task::Archiving, oldest.and_then(|time| policy.archiving_due(time, now)));
        jobs.extend(rows.map(|(rows, target)| Job {
            head,
            extended: layout.segment_to_extend().cloned(),
            range: rows.position..target,
            messages: head.tail.messages - rows.messages,
        }));
    }

    // The smallest first, so that finished answers do not wait for a long history.
    jobs.sort_by(|a, b| b.size().total_cmp(&a.size()));
    let is_unhurried = keeps_up(turn.ids.len(), jobs.iter().map(Job::size).sum());
    let (started, group_size) = (Instant::now(), if is_unhurried { 0.1 } else { 1.0 });
    while !jobs.is_empty() && started.elapsed() < PACKING_TIME {
        let (mut group, mut size, group_started) = (Vec::new(), 0.0, Instant::now());
        while let Some(job) = jobs.pop_if(|job| group.is_empty() || size + job.size() <= group_size) {
            size += job.size();
            group.push(job);
        }
        pack_group(store, &group, turn).await?;
        if is_unhurried && !jobs.is_empty() {
            sleep(LONGEST_PAUSE.min(3 * group_started.elapsed())).await;
        }
    }
    jobs.iter().for_each(|job| turn.unfinished(job.head.id()));
    Ok(())
}

/// Whether so little is due that it can be packed in small groups with pauses, which appends notice less.
/// Once packing falls behind, a turn has more streams or more groups, and goes at full speed.
fn keeps_up(streams: usize, groups: f64) -> bool {
    streams < STREAMS_PER_STEP / 4 && groups < 3.0
}

/// Whether all of the stream's rows may be packed, and no further look is needed until it is written again.
async fn comes_to_rest(upkeep: &Upkeep, head: &Head, layout: &Layout, now: Micros) -> bool {
    if head.closed || head.deadline == Some(Head::TOMBSTONE) || !head.is_queued {
        return true;
    }
    let rest = Op::Rest(head.id(), head.tail.position);
    upkeep.node.config.rules.packing.is_quiet(layout, now)
        && upkeep.writes.submit(&head.spec.path, rest).await.is_ok()
}

async fn pack_group(store: &dyn Shard, group: &[Job<'_>], turn: &mut Turn) -> Result<(), Failure> {
    let boot = store.boot().await?;
    let range =
        |job: &Job| (job.head.id(), job.range.start..job.range.end.min(job.range.start + GROUP_BYTES));
    let rows = store.rows(&Vec::from_iter(group.iter().map(range)), GROUP_ROWS as usize).await?;
    let extended = Vec::from_iter(group.iter().filter_map(|job| job.extended.clone()));
    let extended = if extended.is_empty() { Vec::new() } else { store.contents(&extended).await? };

    let mut packed = Vec::new();
    for (stream, built) in off_thread(|| build(rows, extended)).await? {
        built.map(|built| packed.push(built)).unwrap_or_else(|failure| turn.failed(stream, &failure));
    }
    let mut reached: HashMap<_, _> = packed.iter().map(|packed| (packed.stream, packed.range.end)).collect();
    let swapped = store.pack(boot, packed).await.map_err(Failure::from);
    for job in group {
        let id = job.head.id();
        match (&swapped, reached.remove(&id)) {
            (Ok(swapped), Some(end)) if swapped.contains(&id) && end >= job.range.end => {}
            (Ok(swapped), _) if swapped.contains(&id) => turn.unfinished(id),
            // The stream was trimmed, deleted or restored meanwhile. The next look will tell which.
            (Ok(_), _) => turn.again(id, Some(turn.now + SECOND)),
            (Err(failure), _) => turn.failed(id, failure),
        }
    }
    Ok(())
}

/// `rows` come by stream, and in order. Each stream's are taken as far as they follow each other.
fn build(
    rows: Vec<(StreamId, ChunkIndex, Vec<u8>)>,
    extended: Vec<(Segment, Contents)>,
) -> Vec<(StreamId, Result<Packed, Failure>)> {
    let extended: HashMap<_, _> = extended.into_iter().map(|it| (it.0.stream, it)).collect();
    let of_stream = |rows: &[(StreamId, ChunkIndex, Vec<u8>)]| {
        let (stream, start) = (rows[0].0, rows[0].1.start.position);
        let extended = extended.get(&stream).filter(|(segment, _)| segment.range.end == start);
        let mut run = match extended {
            Some((segment, contents)) => {
                Run::extending(segment, contents).map_err(|Damaged| damaged(segment))?
            }
            None => Run::at(start),
        };
        let taken = rows.iter().take_while(|(_, row, data)| run.push(row.clone(), data)).count();
        if taken == 0 {
            tracing::error!(
                "the row of stream {stream} at position {start} is damaged, and cannot be packed"
            );
            return Err(Failure::Vanished);
        }
        let (range, extended) = (start..run.end(), extended.map(|(segment, _)| segment.clone()));
        Ok(Packed { stream, range, rows: taken, extended, segments: run.into_segments(stream) })
    };
    rows.chunk_by(|a, b| a.0 == b.0).map(|rows| (rows[0].0, of_stream(rows))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_of_tiny_streams_or_of_one_long_one_is_packed_without_pauses() {
        assert!(keeps_up(40, 1.2), "a second's answers");
        assert!(
            !keeps_up(STREAMS_PER_STEP, 0.1) && !keeps_up(STREAMS_PER_STEP / 2, 0.1) && !keeps_up(1, 100.0)
        );
    }
}
