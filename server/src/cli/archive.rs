//! `tailwater archive verify`.

use std::pin::pin;

use bytesize::ByteSize;
use clap::Subcommand;
use foldhash::HashSet;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};

use super::{Outcome, print};
use crate::{
    config::ArchiveFlags,
    model::{ObjectId, Segment},
    server::{open_bucket, open_store},
    store::{Bucket, BucketError, Shard, Shards},
    telemetry,
};

const IDS_PER_QUERY: usize = 10_000;
/// Each is held in memory.
const CONCURRENT_OBJECTS: usize = 4;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Read every archived segment, and check it against the database
    Verify(ArchiveFlags),
}

type Error = Box<dyn std::error::Error>;

/// What was found of one object.
#[derive(Default)]
struct Checked {
    sound: usize,
    bytes: i64,
    /// The fault, and the segments that are lost by it.
    lost: Option<(BucketError, Vec<Segment>)>,
}

pub(super) async fn run(Command::Verify(flags): Command) -> Outcome {
    let config = flags.load()?;
    // The cause of a failed request goes to the log.
    let _logs = telemetry::start_logging(&config);
    let bucket = open_bucket(&config).await?.ok_or("name the bucket with --archive-url")?;
    let store = open_store(&config).await?;
    let outcome = verify(&store.clone().shards(), &bucket).await;
    store.close().await;
    outcome
}

async fn verify(shards: &Shards, bucket: &Bucket) -> Outcome {
    // Before the database is asked, so that an object which is uploaded meanwhile does not seem unknown.
    let listed: Vec<_> = bucket.list().try_collect().await.map_err(|_| "the archive cannot be listed")?;
    let mut ids = Vec::new();
    for shard in shards.with_home.iter() {
        let mut after = 0;
        while let page @ [.., last] = &shard.object_ids(after, IDS_PER_QUERY).await?[..] {
            ids.extend(page.iter().map(|id| (&**shard, *id)));
            after = *last;
        }
    }

    let style = ProgressStyle::with_template("{bar:40} {pos} of {len} objects, {eta} left")?;
    let progress = ProgressBar::new(ids.len() as u64).with_style(style);
    let mut checks =
        pin!(stream::iter(&ids).map(|(shard, id)| check(*shard, bucket, *id)).buffered(CONCURRENT_OBJECTS));
    let (mut objects, mut segments, mut bytes, mut faults) = (0, 0, 0, 0);
    while let Some(checked) = checks.try_next().await? {
        progress.inc(1);
        objects += usize::from(checked.sound > 0 && checked.lost.is_none());
        (segments, bytes) = (segments + checked.sound, bytes + checked.bytes);
        let Some((fault, lost)) = checked.lost else { continue };
        faults += 1;
        for Segment { stream, range, .. } in lost {
            let name = shards.name_of(stream).await?;
            progress
                .suspend(|| print(format_args!("{fault}: bytes {} to {} of {name}", range.start, range.end)));
        }
    }
    progress.finish_and_clear();

    let known = HashSet::from_iter(ids.iter().map(|(_, id)| id));
    for (object, size) in listed.into_iter().filter(|(object, _)| !known.contains(object)) {
        print(format_args!(
            "the object {} ({}) is not known to this database",
            Bucket::name(object),
            ByteSize(size)
        ));
    }
    print(format_args!("sound: {objects} objects, {segments} segments, {} of data", ByteSize(bytes as u64)));
    if faults == 0 { Ok(()) } else { Err(format!("missing or damaged objects: {faults}").into()) }
}

async fn check(store: &dyn Shard, bucket: &Bucket, object: ObjectId) -> Result<Checked, Error> {
    let segments = store.segments_in(object).await?;
    if segments.is_empty() {
        return Ok(Checked::default());
    }
    let bytes = match bucket.read(object, None).await {
        Ok(bytes) => bytes,
        // It may have been rewritten and deleted since its segments were listed.
        Err(missing @ BucketError::Missing(_)) => {
            let lost = Some((missing, store.segments_in(object).await?)).filter(|(_, lost)| !lost.is_empty());
            return Ok(Checked { lost, ..Checked::default() });
        }
        Err(error) => return Err(error.into()),
    };
    let sort =
        move || segments.into_iter().partition::<Vec<_>, _>(|segment| segment.frame_in(&bytes).is_ok());
    let (sound, lost) = tokio::task::spawn_blocking(sort).await?;
    let lost = (!lost.is_empty()).then(|| (BucketError::Damaged(Bucket::name(object)), lost));
    Ok(Checked { sound: sound.len(), bytes: sound.iter().map(Segment::len).sum(), lost })
}
