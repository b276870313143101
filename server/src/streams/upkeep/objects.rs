//! Rewrites objects that are mostly dead, and deletes those that have been dead for long enough.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::{
    archiving::{TURN_TIME, Upload},
    steps::{HasMore, Upkeep},
    turn::Turn,
};
use crate::{
    config::Config,
    model::{Fate, Marker, Micros, Moment, ObjectId, SECOND, Task, Work, micros},
    store::{Bucket, BucketError, Due, Shard},
    streams::failure::{Failure, off_thread},
};

const OBJECTS_PER_TURN: usize = 64;
/// In the queue, this id stands for the database's marker.
const MARKER: ObjectId = 0;

/// How often an object that loses segments is looked at, at most.
pub(super) fn look_every(config: &Config) -> Micros {
    (micros(config.archive.keep_deleted) / 24).clamp(SECOND, 3600 * SECOND)
}

/// Also at a node's start, so that the log soon says if the bucket cannot be used.
pub(super) fn how_soon(upkeep: &Upkeep, due: &Due) -> Option<Micros> {
    if upkeep.has_marked.load(Relaxed) { due.of(Task::Objects) } else { Some(0) }
}

pub(super) async fn step(upkeep: &Upkeep) -> Result<HasMore, Failure> {
    if let Some(bucket) = upkeep.node.bucket.as_ref().filter(|_| !upkeep.has_marked.load(Relaxed)) {
        let (moment, _) = write_marker(upkeep, bucket).await?;
        let due_at = Marker::next_due(moment);
        upkeep.store.schedule(&[Work { id: MARKER, task: Task::Objects, due_at }]).await?;
        upkeep.has_marked.store(true, Relaxed);
    }
    Ok(upkeep.take_turn(Task::Objects, OBJECTS_PER_TURN, tidy).await?.has_more)
}

/// Returns the moment, and until when the objects of earlier runs of the database are held.
pub(super) async fn write_marker(upkeep: &Upkeep, bucket: &Bucket) -> Result<(Moment, Micros), Failure> {
    let marker = upkeep.store.marker().await?;
    let found = bucket.swap_marker(marker.database, marker.moment.boot).await?;
    if marker.shows_another_database(found) {
        tracing::warn!(
            "a copy of this database, or its original, has used the archive {}; objects from before this \
             database's last start are not deleted until the other has been gone for keep_deleted",
            bucket.url()
        );
    } else if found.is_none() && marker.written.is_some() {
        tracing::warn!(
            "the archive {} does not have this database's marker; is it the right bucket?",
            bucket.url()
        );
    }
    let hold_until = marker.hold_until(found, micros(upkeep.node.config.archive.keep_deleted));
    Ok((marker.moment, upkeep.store.save_marker(marker.moment.boot, hold_until).await?))
}

async fn tidy(upkeep: &Upkeep, turn: &mut Turn) -> Result<(), Failure> {
    let (store, started) = (&*upkeep.store, Instant::now());
    let Some(bucket) = &upkeep.node.bucket else { return Ok(()) };
    let (boot, objects) = (store.boot().await?, store.objects(&turn.ids).await?);
    // Saving the marker is durable, so no crash or failover can now bring back an object that was seen to be dead.
    let (moment, hold_until) = write_marker(upkeep, bucket).await?;
    if moment.boot != boot {
        return Err(Failure::Unavailable);
    }
    turn.again(MARKER, Some(Marker::next_due(moment)));

    let (mut upload, keep_deleted) = (Upload::default(), micros(upkeep.node.config.archive.keep_deleted));
    for object in objects {
        match object.fate(moment, keep_deleted, hold_until) {
            _ if started.elapsed() >= TURN_TIME => turn.unfinished(object.id),
            Fate::Keep => {}
            Fate::WaitUntil(time) => turn.again(object.id, Some(time)),
            Fate::Rewrite => match copy_live_frames(store, bucket, object.id, &mut upload).await {
                Ok(()) => turn.again(object.id, Some(moment.now)),
                Err(Failure::Archive(error @ (BucketError::Missing(_) | BucketError::Damaged(_)))) => {
                    tracing::error!("{error}, and cannot be rewritten");
                    turn.failed(object.id, &error.into());
                }
                Err(failure) => return Err(failure),
            },
            Fate::MarkDead => match store.mark_dead(&object).await {
                Ok(()) => turn.again(object.id, Some(moment.now)),
                Err(error) => turn.failed(object.id, &error.into()),
            },
            Fate::Delete if object.is_borrowed() => store.forget_object(object.id).await?,
            Fate::Delete if store.is_lent(object.id).await? => {
                turn.again(object.id, Some(moment.now + look_every(&upkeep.node.config)));
            }
            Fate::Delete => match bucket.delete(object.id).await {
                Ok(()) => store.forget_object(object.id).await?,
                Err(error) => turn.failed(object.id, &error.into()),
            },
        }
        if upload.is_full() {
            upload.finish(store, bucket).await?;
        }
    }
    upload.finish(store, bucket).await
}

async fn copy_live_frames(
    store: &dyn Shard,
    bucket: &Bucket,
    object: ObjectId,
    upload: &mut Upload,
) -> Result<(), Failure> {
    let (segments, bytes) = (store.segments_in(object).await?, bucket.read(object, None).await?);
    let frames = off_thread(move || {
        segments
            .into_iter()
            .map(|segment| segment.frame_in(&bytes).map(|frame| (segment, frame)))
            .collect::<Result<Vec<_>, _>>()
    });
    let frames = frames.await?.map_err(|_| BucketError::Damaged(Bucket::name(object)))?;
    frames.into_iter().for_each(|(segment, frame)| upload.add(segment, &frame));
    Ok(())
}
