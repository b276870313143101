//! Moves segments that have come of age from the database to the bucket.

use std::{ops::Range, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use super::{
    objects,
    steps::{HasMore, Upkeep},
    turn::Turn,
};
use crate::{
    model::{Contents, Damaged, SEGMENT_BYTES, Segment, Task, micros},
    store::{Bucket, Shard},
    streams::{
        failure::{Failure, off_thread},
        read::damaged,
    },
};

/// Many, since the small ones among them share an object.
const STREAMS_PER_TURN: usize = 2048;
const SEGMENTS_PER_TURN: usize = 8192;
/// An object is built in memory, and ends once it has this many bytes.
pub(super) const OBJECT_BYTES: usize = 16 << 20;
/// A stream with this much to archive gets an object of its own, which retention or a delete then empties whole.
const LARGE_STREAM: i64 = 4 << 20;
/// How much is read from the database at a time.
const READ_BYTES: i64 = 2 << 20;
/// No further object is begun after this long, so that a turn ends well within its lease.
pub(super) const TURN_TIME: Duration = Duration::from_secs(10);

/// An object that is being built.
#[derive(Default)]
pub(super) struct Upload {
    bytes: Vec<u8>,
    frames: Vec<(Segment, Range<i64>)>,
}

impl Upload {
    pub fn add(&mut self, segment: Segment, frame: &[u8]) {
        let start = self.bytes.len() as i64;
        self.bytes.extend_from_slice(frame);
        self.frames.push((segment, start..self.bytes.len() as i64));
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= OBJECT_BYTES
    }

    /// Leaves it empty. The record comes first, so that the object is found and deleted if the node dies on the way.
    pub async fn finish(&mut self, store: &dyn Shard, bucket: &Bucket) -> Result<(), Failure> {
        let Self { bytes, frames } = std::mem::take(self);
        if frames.is_empty() {
            return Ok(());
        }
        let object = (crate::random::number() >> 1).max(1) as i64;
        store.record_upload(object, bytes.len() as i64).await?;
        bucket.upload(object, bytes.into()).await?;
        Ok(store.point_at(object, &frames).await?)
    }
}

pub(super) async fn step(upkeep: &Upkeep) -> Result<HasMore, Failure> {
    // A small write finds out whether the bucket is back, and leaves no record of an object behind.
    if let Some(bucket) = upkeep.node.bucket.as_ref().filter(|bucket| bucket.is_failing()) {
        objects::write_marker(upkeep, bucket).await?;
    }
    Ok(upkeep.take_turn(Task::Archiving, STREAMS_PER_TURN, archive).await?.has_more)
}

async fn archive(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let (store, now, started) = (&*upkeep.store, turn.now, Instant::now());
    let Some(bucket) = &upkeep.node.bucket else { return Ok(()) };
    let heads = store.heads_by_id(&turn.ids).await?.heads;
    let heads = heads.iter().filter(|head| !head.has_ended(now) || head.forks > 0);
    let policies: HashMap<_, _> = heads.map(|head| (head.id(), upkeep.policy(head))).collect();
    let cutoffs =
        policies.iter().filter_map(|(stream, policy)| Some((*stream, now - micros(policy.archive_after?))));
    let each = OBJECT_BYTES / SEGMENT_BYTES as usize;
    let due = store.unarchived(&Vec::from_iter(cutoffs), each, SEGMENTS_PER_TURN).await?;

    let is_large = |segments: &&[Segment]| segments.iter().map(Segment::len).sum::<i64>() >= LARGE_STREAM;
    let (large, small): (Vec<_>, Vec<_>) = due.chunk_by(|a, b| a.stream == b.stream).partition(is_large);
    let small = small.concat();
    for mut rest in [&small[..]].into_iter().chain(large) {
        let mut upload = Upload::default();
        while !rest.is_empty() && started.elapsed() < TURN_TIME {
            let bytes_before =
                rest.iter().scan(0, |sum, segment| Some(std::mem::replace(sum, *sum + segment.len())));
            let count = bytes_before.take_while(|bytes| *bytes < READ_BYTES).count();
            let contents = store.contents(rest.split_off(..count).unwrap_or_default()).await?;
            for (segment, frame) in off_thread(|| Vec::from_iter(contents.into_iter().map(to_frame))).await? {
                match frame {
                    Ok(frame) => upload.add(segment, &frame),
                    Err(failure) => turn.failed(segment.stream, &failure),
                }
            }
            if upload.is_full() {
                upload.finish(store, bucket).await?;
            }
        }
        upload.finish(store, bucket).await?;
    }

    for layout in store.layouts(&turn.ids).await? {
        let next = policies.get(&layout.stream).zip(layout.unarchived);
        match next.and_then(|(policy, (_, time))| policy.archiving_due(time, now)) {
            Some(due_at) if due_at <= now && !due.is_empty() => turn.unfinished(layout.stream),
            next => turn.again(layout.stream, next),
        }
    }
    Ok(())
}

fn to_frame((segment, contents): (Segment, Contents)) -> (Segment, Result<Vec<u8>, Failure>) {
    let sound = segment.check(&contents).map_err(|Damaged| damaged(&segment));
    let frame =
        sound.and_then(|()| contents.to_frame().map_err(|error| Failure::Internal(error.to_string())));
    (segment, frame)
}
