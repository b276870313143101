//! Fetches archived segments from the bucket.

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use super::{Data, cache::Key};
use crate::{
    model::{Contents, Damaged, Frame, Segment},
    store::{Bucket, BucketError},
    streams::{Failure, Permit, failure::off_thread},
};

/// How many reads may be using the bucket. Each holds its frames twice for a moment, beside what a budget counts.
pub(super) const BUCKET_READS: usize = 64;
/// For one of them whose segments lie in several objects.
const CONCURRENT_REQUESTS: usize = 4;

impl Data {
    /// A place among the reads that are using the bucket.
    pub(super) async fn bucket_place(&self) -> Result<Permit, Failure> {
        let place = timeout(self.wait, self.bucket_reads.take(1)).await.ok().flatten();
        place.ok_or(Failure::Overloaded("too many reads are waiting for the archive"))
    }

    /// The contents of archived segments, in the same order. Those for which `keep` holds are cached.
    pub(super) async fn fetch(
        &self,
        segments: &[(Segment, Frame)],
        keep: impl Fn(&Segment) -> bool,
    ) -> Result<Vec<Contents>, Failure> {
        let mut found: Vec<_> =
            segments.iter().map(|(_, frame)| self.cache.get(&Key::Frame(frame.clone()))).collect();
        let missing: Vec<_> = segments
            .iter()
            .zip(&found)
            .filter(|(_, found)| found.is_none())
            .map(|(it, _)| it.clone())
            .collect();
        let adjacent =
            missing.chunk_by(|(_, a), (_, b)| (a.object, a.range.end) == (b.object, b.range.start));
        let requests: Vec<_> = adjacent.map(|run| self.fetch_adjacent(run.to_vec())).collect();
        let fetched: Vec<_> = stream::iter(requests).buffered(CONCURRENT_REQUESTS).try_concat().await?;

        let gaps = found.iter_mut().filter(|found| found.is_none());
        for ((gap, contents), (segment, frame)) in gaps.zip(fetched).zip(missing) {
            if keep(&segment) {
                self.cache.insert(Key::Frame(frame), contents.clone());
            }
            *gap = Some(contents);
        }
        Ok(found.into_iter().flatten().collect())
    }

    /// In one request.
    async fn fetch_adjacent(&self, run: Vec<(Segment, Frame)>) -> Result<Vec<Contents>, Failure> {
        let bucket = self.bucket.as_ref().ok_or(BucketError::NotConfigured)?;
        let (Some((_, first)), Some((_, last))) = (run.first(), run.last()) else { return Ok(Vec::new()) };
        let (object, range) = (first.object, first.range.start..last.range.end);
        let timed_out = |_| bucket.unavailable(Bucket::name(object), "it did not answer in time");
        let opened = async {
            let bytes =
                timeout(self.wait, bucket.read(object, Some(range.clone()))).await.map_err(timed_out)??;
            let open = move |(segment, frame): &(Segment, Frame)| {
                let within =
                    (frame.range.start - range.start) as usize..(frame.range.end - range.start) as usize;
                segment.open_frame(bytes.get(within).ok_or(Damaged)?)
            };
            let opened = off_thread(move || run.iter().map(open).collect::<Result<_, _>>()).await?;
            opened.map_err(|Damaged| BucketError::Damaged(Bucket::name(object)).into())
        };
        opened.await.inspect_err(|failure| {
            if matches!(failure, Failure::Archive(BucketError::Missing(_) | BucketError::Damaged(_))) {
                tracing::error!("{failure}; `tailwater archive verify` lists all that is affected");
            }
        })
    }
}
