//! All the shards of a store: finding the one that has a stream, and asking several at once.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};
use futures_util::{FutureExt, TryFutureExt, TryStreamExt, future::BoxFuture, stream};

use super::{Result, Shard, Snapshot, StoreError, StoredBytes};
use crate::model::{Head, Position, Sharding, StreamId, StreamPath, Usage};

const AT_ONCE: usize = 8;

/// What a question to several shards does about those whose worker is down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// It fails.
    All,
    /// It leaves them out, and also those whose worker has stalled, which may answer a probe and still read nothing from its disk.
    ThoseUp,
}

impl Reach {
    /// `None` if the shard is left out.
    pub(super) async fn ask<T>(
        self,
        shard: &dyn Shard,
        call: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        tokio::select! {
            biased;
            () = shard.until_down(), if self == Self::All => Err(StoreError::worker_down()),
            () = shard.until_stalled(), if self == Self::ThoseUp => Ok(None),
            answer = call => answer.map(Some),
        }
    }
}

type Call<'a, T> = (&'a dyn Shard, BoxFuture<'a, Result<T>>);

/// Hands over each answer as it comes, with the index of its call, so that only a few are in memory.
async fn gather<T>(
    reach: Reach,
    calls: Vec<Call<'_, T>>,
    mut take: impl FnMut(usize, T) + Send,
) -> Result<()> {
    let mut asked = Vec::new();
    for (index, (shard, call)) in calls.into_iter().enumerate() {
        asked.push(Ok(
            async move { Ok::<_, StoreError>(reach.ask(shard, call).await?.map(|it| (index, it))) },
        ));
    }
    let mut answers = stream::iter(asked).try_buffer_unordered(AT_ONCE);
    while let Some(answer) = answers.try_next().await? {
        answer.into_iter().for_each(|(index, answer)| take(index, answer));
    }
    Ok(())
}

/// The heads of those streams that exist and have not ended.
#[derive(Default)]
pub struct LiveHeads {
    pub heads: HashMap<StreamPath, Head>,
    /// The paths of which nothing is known, because their shard is down or has stalled.
    pub unknown: HashSet<StreamPath>,
}

#[derive(Clone)]
pub struct Shards {
    pub sharding: Sharding,
    /// In order. If the store has shards, its home schema comes last: it holds no stream, but has background work.
    pub with_home: Arc<[Arc<dyn Shard>]>,
}

impl Shards {
    pub fn of(&self, stream: StreamId) -> &dyn Shard {
        &*self.with_home[self.sharding.of(stream)]
    }

    /// Whether the streams are kept apart from the home schema.
    pub fn are_apart(&self) -> bool {
        self.with_home.len() > 1
    }

    pub fn is_stalled(&self, shard: usize) -> bool {
        self.with_home[shard].is_stalled()
    }

    fn each<'a, T>(&'a self, call: impl Fn(&'a dyn Shard) -> BoxFuture<'a, Result<T>>) -> Vec<Call<'a, T>> {
        self.with_home[self.sharding.all()].iter().map(|shard| (&**shard, call(&**shard))).collect()
    }

    /// The first `limit` of what the shards have, by path. `call` asks one of them for its first so many.
    async fn first<'a, T: Send>(
        &'a self,
        reach: Reach,
        limit: usize,
        call: impl Fn(&'a dyn Shard, usize) -> BoxFuture<'a, Result<Vec<T>>>,
        path: fn(&T) -> &StreamPath,
    ) -> Result<Vec<T>> {
        // Paths are spread evenly, so twice a shard's share is nearly always enough.
        let mut each = limit.min(2 * limit.div_ceil(self.sharding.count()) + 16);
        loop {
            // Past `known_to`, some shard may have more than it has sent.
            let (mut first, mut known_to) = (Vec::new(), None::<StreamPath>);
            gather(reach, self.each(|shard| call(shard, each)), |_, found| {
                let cut = found.last().filter(|_| found.len() == each).map(path).cloned();
                known_to = known_to.take().into_iter().chain(cut).min();
                first.extend(found);
                first.sort_by(|a, b| path(a).cmp(path(b)));
                first.truncate(limit);
            })
            .await?;
            let is_known = |end| first.len() == limit && first.last().is_some_and(|last| *path(last) <= end);
            if each == limit || known_to.is_none_or(is_known) {
                return Ok(first);
            }
            each = limit;
        }
    }

    /// As [`Shard::scan`]. Each head comes with whether it has ended.
    pub async fn scan<'a>(&'a self, from: &'a str, limit: usize) -> Result<Vec<(Head, bool)>> {
        let judge = |Snapshot { now, heads }| {
            Vec::from_iter(
                heads
                    .into_iter()
                    .map(|head| (head.has_ended(now), head))
                    .map(|(has_ended, head)| (head, has_ended)),
            )
        };
        let scan = |shard: &'a dyn Shard, limit| shard.scan(from, limit).map_ok(judge).boxed();
        self.first(Reach::All, limit, scan, |(head, _)| &head.spec.path).await
    }

    pub async fn paths(&self, reach: Reach, range: Range<&str>, limit: usize) -> Result<Vec<StreamPath>> {
        self.first(reach, limit, |shard, limit| shard.paths(range.clone(), limit), |path| path).await
    }

    pub async fn live_heads(&self, paths: HashSet<StreamPath>) -> Result<LiveHeads> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        paths
            .iter()
            .for_each(|path| groups.entry(self.sharding.of_path(path)).or_default().push(path.clone()));
        let groups =
            Vec::from_iter(groups.into_iter().map(|(shard, paths)| (&*self.with_home[shard], paths)));
        let calls = groups.iter().map(|(shard, paths)| (*shard, shard.heads(paths))).collect();
        let mut live = LiveHeads { heads: HashMap::default(), unknown: paths };
        gather(Reach::ThoseUp, calls, |index, found| {
            groups[index].1.iter().for_each(|path| _ = live.unknown.remove(path));
            let alive = found.heads.into_iter().filter(|head| !head.has_ended(found.now));
            live.heads.extend(alive.map(|head| (head.spec.path.clone(), head)));
        })
        .await?;
        Ok(live)
    }

    pub async fn old_token(&self, token: u64, streams: &[StreamId]) -> Result<Vec<(StreamId, Position)>> {
        let (mut streams, mut found) = (streams.to_vec(), Vec::new());
        streams.sort_by_key(|stream| self.sharding.of(*stream));
        let groups = streams.chunk_by(|a, b| self.sharding.of(*a) == self.sharding.of(*b));
        let calls = groups.map(|ids| (self.of(ids[0]), self.of(ids[0]).old_token(token, ids))).collect();
        gather(Reach::All, calls, |_, some| found.extend(some)).await?;
        Ok(found)
    }

    pub async fn usage(&self, reach: Reach, ranges: &[Range<String>]) -> Result<Usage> {
        let mut sum = Usage::default();
        gather(reach, self.each(|shard| shard.usage(ranges)), |_, usage| sum = sum + usage).await?;
        Ok(sum)
    }

    fn each_and_home<'a, T>(
        &'a self,
        call: impl Fn(&'a dyn Shard) -> BoxFuture<'a, Result<T>>,
    ) -> Vec<Call<'a, T>> {
        self.with_home.iter().map(|shard| (&**shard, call(&**shard))).collect()
    }

    pub async fn stored_bytes(&self) -> Result<StoredBytes> {
        let mut sum = StoredBytes { rows: 0, segments: 0, objects: 0 };
        gather(Reach::All, self.each_and_home(|shard| shard.stored_bytes()), |_, more| {
            sum.rows += more.rows;
            sum.segments += more.segments;
            sum.objects += more.objects;
        })
        .await?;
        Ok(sum)
    }

    pub async fn has_archived_segments(&self) -> Result<bool> {
        let mut has_any = false;
        gather(Reach::All, self.each(|shard| shard.has_archived_segments()), |_, has| has_any |= has).await?;
        Ok(has_any)
    }

    /// For a message to the operator.
    pub async fn name_of(&self, stream: StreamId) -> Result<String> {
        let path = self.of(stream).path_of(stream).await?;
        Ok(path.map_or("a deleted stream".to_owned(), |path| format!("{:?}", path.as_str())))
    }
}
