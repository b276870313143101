//! Heads, and a stream's durable data: in rows, segments or objects, of the stream itself or of its ancestors.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout};

use super::{
    archive::BUCKET_READS,
    cache::{self, Cache, Key},
    demand::Demand,
    loader::Loader,
};
use crate::{
    model::{
        ChunkIndex, Damaged, EphemeralRow, Head, Micros, Point, Position, Refusal, Segment, StreamId,
        StreamPath, indexed_rows,
    },
    store::{self, Bucket, Located, Shard, Shards, Stored},
    streams::{
        budget::{Budget, PerServer, Permit},
        failure::{Failure, patiently},
        node::Node,
    },
};

/// A read of this size is allowed without room in the budget, so that readers who have stalled with all
/// of it slow the others down but never stop them.
pub(super) const SMALL_READ: usize = 32 << 10;

/// Too short for a restore or a failover, and new appends after it. A page that has taken longer could find
/// other data at its positions, so its further slices are checked against the stream's history.
const HEAD_TRUST: Duration = Duration::from_millis(250);

/// A range has turned out to be archived, and must be asked for in smaller pieces.
pub(super) const NO_ROOM_FOR_ARCHIVED: Failure = Failure::Overloaded("its memory for archived data is full");

const OPTIONAL_WAIT: Duration = Duration::from_millis(500);

const HEADS_PER_QUERY: usize = 1024;
/// Fewer, since each may bring a segment's index.
const PLACES_PER_QUERY: usize = 128;

#[derive(Debug, Clone)]
pub struct Found {
    pub head: Arc<Head>,
    /// The database's time when the head was read.
    pub now: Micros,
}

/// What a read of a range needs and learns, beside the bytes.
pub(super) struct Reading {
    pub planned_at: Instant,
    /// The range's share of a budget, if it has one, and whether that is the budget for archived data.
    pub permit: Option<(Permit, bool)>,
    /// The caller does without the bytes if the bucket is slow to give them.
    pub is_optional: bool,
    /// It is a part of much that is being read, and so lets other work go first.
    pub is_bulk: bool,
    pub was_archived: bool,
}

impl Reading {
    pub fn new(planned_at: Instant, permit: Option<(Permit, bool)>) -> Self {
        Self { planned_at, permit, is_optional: false, is_bulk: false, was_archived: false }
    }
}

pub struct Data {
    pub(super) shards: Shards,
    pub(super) bucket: Option<Arc<Bucket>>,
    pub(super) wait: Duration,
    /// For bytes on their way to readers.
    pub budget: Budget,
    /// The same for archived bytes. Apart, so that a slow bucket takes nothing from other reads.
    pub(super) archive_budget: Budget,
    pub(super) bucket_reads: Budget,
    /// The connections that bulk reads may use. The others stay free for heads and small reads.
    bulk_reads: Arc<PerServer>,
    /// See [`Self::give_way`].
    bulk_turns: Budget,
    pub(super) cache: Cache,
    demand: Demand,
    heads: Loader<StreamPath, Found>,
    places: Loader<(StreamId, Position), Located>,
}

async fn find_heads(
    store: Arc<dyn Shard>,
    paths: Arc<[StreamPath]>,
) -> store::Result<HashMap<StreamPath, Found>> {
    let store::Snapshot { now, heads } = store.heads(&paths).await?;
    Ok(heads.into_iter().map(|head| (head.spec.path.clone(), Found { head: Arc::new(head), now })).collect())
}

async fn find_places(
    store: Arc<dyn Shard>,
    places: Arc<[(StreamId, Position)]>,
) -> store::Result<HashMap<(StreamId, Position), Located>> {
    let found = store.locate(&places).await?;
    Ok(places.iter().zip(found).filter_map(|(place, found)| Some((*place, found?))).collect())
}

/// For a segment in the database.
pub(in crate::streams) fn damaged(segment: &Segment) -> Failure {
    let cause =
        format!("the segment of stream {} at position {} is damaged", segment.stream, segment.range.start);
    tracing::error!("{cause}");
    Failure::Internal(cause)
}

impl Data {
    pub(in crate::streams) fn start(node: &Node) -> Arc<Self> {
        let limits = &node.config.limits;
        let budget = limits.read_buffer_bytes.max(2 * limits.max_append_bytes);
        Arc::new(Self {
            shards: node.shards.clone(),
            bucket: node.bucket.clone(),
            wait: node.config.database_wait,
            budget: Budget::new(budget),
            archive_budget: Budget::new(limits.read_buffer_bytes.max(16 << 20)),
            bucket_reads: Budget::new(BUCKET_READS),
            bulk_reads: PerServer::new(&node.shards, node.config.database.pool_size.div_ceil(4)),
            bulk_turns: Budget::new(
                std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)),
            ),
            cache: cache::with_capacity(limits.read_cache_bytes as u64),
            demand: Demand::new(limits.read_cache_bytes as u64),
            heads: Loader::start(node, HEADS_PER_QUERY, find_heads),
            places: Loader::start(node, PLACES_PER_QUERY, find_places),
        })
    }

    /// The head of a stream that exists, no older than this call. Does not count as use of the stream.
    pub async fn head(&self, path: &StreamPath) -> Result<Found, Failure> {
        let found =
            self.heads.load(self.shards.sharding.of_path(path), path).await?.ok_or(Refusal::NotFound)?;
        found.head.check_alive(found.now)?;
        Ok(found)
    }

    /// For a bulk reader that is about to send a slice. The runtime serves tasks in order, so with hundreds of these
    /// ready to run, every step of an append would wait for all of them. This keeps all but a few asleep, and has those
    /// go behind whatever else is ready.
    pub(super) async fn give_way(&self) {
        let _turn = self.bulk_turns.take(1).await;
        tokio::task::yield_now().await;
    }

    /// A few readers gain from loading one slice while the next is asked for. A crowd would keep every place, and a core
    /// of the database for each, busy without pause, so it gets half as many.
    async fn bulk_place(&self, shard: &dyn Shard) -> Option<Permit> {
        let (is_crowded, places) = (self.budget.used() > self.budget.free(), self.bulk_reads.of(shard));
        places.take(if is_crowded { 2.min(places.size()) } else { 1 }).await
    }

    /// What holds the byte at `position`.
    pub(super) async fn holding(&self, head: &Head, position: Position) -> Result<Located, Failure> {
        let holder = head.holder(position).id;
        let found = self.places.load(self.shards.sharding.of(holder), &(holder, position)).await?;
        match found.filter(|found| !matches!(found, Located::Row(row) if row.end().position <= position)) {
            Some(found) => Ok(found),
            None => Err(self.why_missing(head, holder).await),
        }
    }

    /// `stored` is what the database has of the segment's index.
    pub(super) async fn index(&self, segment: Segment, stored: Bytes) -> Result<Bytes, Failure> {
        let Some(frame) = segment.frame.clone() else {
            return segment.check_index(&stored).map(|()| stored).map_err(|Damaged| damaged(&segment));
        };
        let _place = self.bucket_place().await?;
        Ok(self.fetch(&[(segment, frame)], |_| true).await?.pop().ok_or(Failure::Vanished)?.index)
    }

    /// The row that holds the byte at `position`, or did before it was packed. An ancestor's may reach past the fork point.
    pub async fn chunk_at(&self, head: &Head, position: Position) -> Result<ChunkIndex, Failure> {
        self.row_in(head, position, self.holding(head, position).await?).await
    }

    /// [`Self::chunk_at`], given what holds the position.
    pub(super) async fn row_in(
        &self,
        head: &Head,
        position: Position,
        found: Located,
    ) -> Result<ChunkIndex, Failure> {
        let mut row = match found {
            Located::Row(row) => row,
            Located::Segment(segment, stored) => {
                let index = Box::pin(self.index(segment, stored)).await?;
                indexed_rows(&index).find(|row| position < row.end().position).ok_or(Failure::Vanished)?
            }
        };
        if head.holder(position).id != head.id() {
            row.start.tick = 0;
        }
        Ok(row)
    }

    /// All of `range`, which should be small, whichever streams hold it.
    pub async fn peek(&self, head: &Head, range: Range<Position>) -> Result<Vec<u8>, Failure> {
        let (mut bytes, mut start) = (Vec::new(), range.start);
        while start < range.end {
            let end = head.holder(start).end.min(range.end);
            bytes.extend_from_slice(
                &self.read(head, start..end, &mut Reading::new(Instant::now(), None)).await?,
            );
            start = end;
        }
        Ok(bytes)
    }

    /// `None` also if it is archived and the bucket does not give it promptly, which must not keep a reader from newer data.
    pub async fn byte_at(&self, head: &Head, position: Position) -> Result<Option<u8>, Failure> {
        let mut reading = Reading { is_optional: true, ..Reading::new(Instant::now(), None) };
        match self.read(head, position..position + 1, &mut reading).await {
            Err(Failure::Archive(_) | Failure::Overloaded(_)) => Ok(None),
            read => Ok(read?.first().copied()),
        }
    }

    /// All of `range`, which one stream must hold. Readers who ask at once share a query.
    pub(super) async fn read(
        &self,
        head: &Head,
        range: Range<Position>,
        reading: &mut Reading,
    ) -> Result<Bytes, Failure> {
        if let Some(bytes) = self.cached(head, range.clone()) {
            return Ok(bytes);
        }
        let (key, len) = (Key::range(head, &range), (range.end - range.start) as u64);
        let (is_wanted, mut guard) = (self.demand.admits(&key, len), None);
        if is_wanted {
            // When a load fails, the next in line tries. An outage must not make each wait for all before it.
            match timeout(self.wait, self.cache.get_value_or_guard_async(&key)).await {
                Ok(Ok(contents)) => return Ok(contents.data),
                Ok(Err(turn)) => guard = Some(turn),
                Err(_) => {}
            }
        }
        // Those who wait for this load hold memory that recent reads need, so they do not wait for the bucket.
        let bytes = Box::pin(self.load(head, range, reading, || guard = None)).await?;
        match guard {
            Some(guard) => drop(guard.insert(cache::without_index(bytes.clone()))),
            None if is_wanted => self.cache.insert(key.clone(), cache::without_index(bytes.clone())),
            None => {}
        }
        Ok(bytes)
    }

    /// The store gives data of one age at a time, and packing may move the rest before it is asked for.
    async fn load(
        &self,
        head: &Head,
        range: Range<Position>,
        reading: &mut Reading,
        mut before_the_bucket: impl FnMut(),
    ) -> Result<Bytes, Failure> {
        let (holder, len) = (head.holder(range.start).id, (range.end - range.start) as usize);
        let (shard, mut bytes) = (self.shards.of(holder), Vec::new());
        while bytes.len() < len {
            let rest = range.start + bytes.len() as i64..range.end;
            let is_bulk = reading.is_bulk;
            let read = || async {
                let _place = OptionFuture::from(is_bulk.then(|| self.bulk_place(shard))).await;
                shard.read(holder, rest.clone()).await
            };
            match patiently(self.wait, read).await? {
                Stored::Rows(data) if bytes.is_empty() => bytes = data.into(),
                Stored::Rows(data) => bytes.extend_from_slice(&data),
                Stored::Segments(segments) => {
                    if segments.iter().any(|(segment, _)| segment.frame.is_some()) {
                        before_the_bucket();
                    }
                    self.take_segments(segments, &rest, &mut bytes, reading).await?
                }
            }
            if range.start + bytes.len() as i64 == rest.start {
                return Err(self.why_missing(head, holder).await);
            }
        }
        self.check_inheritance(head, holder).await?;
        match reading.planned_at.elapsed() < HEAD_TRUST || self.has_same_history(head, range.end).await? {
            true => Ok(bytes.into()),
            false => Err(Failure::Vanished),
        }
    }

    /// Adds the part of `range` that the segments hold, as far as they follow each other.
    async fn take_segments(
        &self,
        segments: Vec<(Segment, Bytes)>,
        range: &Range<Position>,
        bytes: &mut Vec<u8>,
        reading: &mut Reading,
    ) -> Result<(), Failure> {
        let archived =
            segments.iter().filter_map(|(segment, _)| Some((segment.clone(), segment.frame.clone()?)));
        let (archived, mut fetched) = (Vec::from_iter(archived), Vec::new());
        if !archived.is_empty() {
            let keep = |it: &Segment| it.range.start < range.start || range.end < it.range.end;
            let len = bytes.len() + (range.end - range.start) as usize;
            if reading.permit.take_if(|(_, is_for_archive)| !*is_for_archive).is_some() && len > SMALL_READ {
                reading.permit = Some((self.archive_budget.try_take(len).ok_or(NO_ROOM_FOR_ARCHIVED)?, true));
            }
            let fetch = async {
                let _place = self.bucket_place().await?;
                // The rest of a segment that is read in part is likely to be asked for next.
                self.fetch(&archived, keep).await
            };
            fetched = match reading.is_optional {
                true => timeout(OPTIONAL_WAIT, fetch)
                    .await
                    .unwrap_or(Err(Failure::Overloaded("the archive is slow")))?,
                false => fetch.await?,
            };
            reading.was_archived = true;
        }

        bytes.reserve_exact((range.end - range.start) as usize);
        let (mut fetched, mut at) = (fetched.into_iter(), range.start);
        for (segment, mut data) in segments {
            if !segment.range.contains(&at) {
                break;
            }
            match segment.frame {
                Some(_) => data = fetched.next().ok_or(Failure::Vanished)?.data,
                None => segment.check_data(&data).map_err(|Damaged| damaged(&segment))?,
            }
            let end = range.end.min(segment.range.end);
            bytes.extend_from_slice(
                &data[(at - segment.range.start) as usize..(end - segment.range.start) as usize],
            );
            at = end;
        }
        Ok(())
    }

    /// A source's shard may have been restored to a time before the fork, and have other data at these positions by now.
    /// It is enough to ask about the first fork that leaves the holder's shard.
    async fn check_inheritance(&self, head: &Head, holder: StreamId) -> Result<(), Failure> {
        let line = head
            .lineage()
            .iter()
            .map(|ancestor| ancestor.id)
            .chain([head.id()])
            .skip_while(|id| *id != holder);
        let sharding = self.shards.sharding;
        let crossing =
            line.clone().zip(line.skip(1)).find(|(source, fork)| sharding.of(*source) != sharding.of(*fork));
        let Some((source, fork)) = crossing else { return Ok(()) };
        if patiently(self.wait, || self.shards.of(source).knows_fork(source, fork)).await? {
            return Ok(());
        }
        // Or the fork has just been deleted.
        self.head(&head.spec.path)
            .await
            .ok()
            .filter(|now| now.head.id() == head.id())
            .ok_or(Failure::Vanished)?;
        let cause =
            format!("what {:?} inherited was lost in the restore of a shard", head.spec.path.as_str());
        tracing::error!("{cause}");
        Err(Failure::Internal(cause))
    }

    /// Data that a restore has lost never comes back, so its reader must not be told to try again.
    async fn why_missing(&self, head: &Head, holder: StreamId) -> Failure {
        Box::pin(self.check_inheritance(head, holder)).await.err().unwrap_or(Failure::Vanished)
    }

    async fn has_same_history(&self, head: &Head, upto: Position) -> Result<bool, Failure> {
        let now = self.heads.load(self.shards.sharding.of(head.id()), &head.spec.path).await?;
        Ok(now.is_some_and(|now| now.head.history.covers(head.history.token_at(upto), upto)))
    }

    pub(super) fn cached(&self, head: &Head, range: Range<Position>) -> Option<Bytes> {
        Some(self.cache.get(&Key::range(head, &range))?.data)
    }

    pub(super) async fn ephemeral(
        &self,
        head: &Head,
        after: Point,
        max_bytes: i64,
        max_rows: usize,
    ) -> Result<Vec<EphemeralRow>, Failure> {
        patiently(self.wait, || self.shards.of(head.id()).ephemeral(head, after, max_bytes, max_rows)).await
    }
}
