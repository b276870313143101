//! Forks whose sources may be in other shards. Without shards, recursive statements do all this.
//!
//! A source's shard has a record of each of its forks, in the table `forks`. Their heads are then looked up shard by shard.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use foldhash::HashMap;
use sqlx::postgres::PgRow;
use tokio::time::timeout;

use crate::{
    model::{Changes, Head, Moment, Position, Prefix, StreamId, StreamPath},
    store::{
        Erasure, Forks, Reach, Result,
        columns::Fields,
        postgres::{
            pool::{Borrower, NO_FLUSH, Query, two_numbers},
            shard::PgShard,
            statements::bind_columns,
        },
    },
};

const PAGE: usize = 1000;
const RELEASE_WAIT: Duration = Duration::from_millis(100);

/// The statements that keep the shard's records in step with a batch. They follow the save of its heads.
pub fn record<'q>(shard: &PgShard, changes: &Changes) -> Vec<Query<'q>> {
    let is_here = |source| shard.has_shards() && shard.database.sharding.of(source) == shard.index;
    let new = changes.streams.iter().filter(|change| change.before.is_none());
    let new = new.filter_map(|change| Some((*change.head.lineage().last()?, change.head.id())));
    let new = Vec::from_iter(new.filter(|(source, _)| is_here(source.id)));
    let gone = Vec::from_iter(changes.unforked.iter().filter(|(source, _)| is_here(*source)));

    let add = (!new.is_empty()).then(|| {
        let query = shard.query(
            "INSERT INTO tailwater.forks SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[])",
        );
        bind_columns!(query, new.iter(), |it| Some(it.0.id), |it| Some(it.1), |it| Some(it.0.end))
    });
    let remove = (!gone.is_empty()).then(|| {
        let query = shard.query(include_str!("../sql/forget_forks.sql"));
        bind_columns!(query, gone.iter(), |it| Some(it.0), |it| Some(it.1))
    });
    add.into_iter().chain(remove).collect()
}

/// See [`crate::store::Shard::knows_fork`].
pub async fn is_recorded(shard: &PgShard, source: StreamId, fork: StreamId) -> Result<bool> {
    let look = || async {
        let query = shard.query("SELECT 1 FROM tailwater.forks WHERE source_id = $1 AND fork_id = $2");
        Ok(!shard.pool().fetch(query.bind(source).bind(fork)).await?.is_empty())
    };
    if look().await? {
        return Ok(true);
    }
    // A commit that makes or deletes the fork may have ended on only one of the two workers. It still holds the other's head.
    for stream in [source, fork] {
        let shard = shard.sibling(shard.database.sharding.of(stream));
        shard
            .pool()
            .upkeep(shard.query("SELECT 1 FROM tailwater.streams WHERE id = $1 FOR SHARE").bind(stream))
            .await?;
    }
    look().await
}

/// Wakes the garbage of ancestors in shards that a batch has not `locked`. If that fails, it is looked at within a day anyway.
pub async fn release_elsewhere(own: &PgShard, locked: &[(PgShard, Moment)], released: &[StreamId]) {
    let elsewhere =
        released.iter().filter(|id| locked.iter().all(|(it, _)| it.index != own.database.sharding.of(**id)));
    for (shard, streams) in by_shard(own, elsewhere.map(|stream| (*stream, *stream))) {
        let sql = "UPDATE tailwater.garbage SET due_at = least(due_at - 1, $2), freed_to = 0 WHERE stream_id = ANY ($1)";
        let release = async {
            let (mut checkout, moment) = shard.begin(Borrower::Reader, NO_FLUSH).await?;
            let done = shard.query(sql).bind(streams).bind(moment.now).execute(checkout.connection()).await;
            checkout.finish(done).await
        };
        timeout(RELEASE_WAIT, Reach::ThoseUp.ask(&shard, release)).await.ok();
    }
}

fn by_shard<T>(any: &PgShard, items: impl Iterator<Item = (StreamId, T)>) -> Vec<(PgShard, Vec<T>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.for_each(|(stream, item)| groups.entry(any.database.sharding.of(stream)).or_default().push(item));
    groups.into_iter().map(|(index, items)| (any.sibling(index), items)).collect()
}

/// What is asked of a head.
struct Member {
    id: StreamId,
    path: StreamPath,
    start: Position,
    own_from: Position,
    forks: i64,
    is_tombstone: bool,
    created_at: i64,
}

macro_rules! members_where {
    ($rest:literal) => {
        concat!("SELECT id, path, start, fork_position, forks, deadline, created_at FROM tailwater.streams WHERE ", $rest)
    };
}

fn member(row: &PgRow) -> Result<Member> {
    Ok(Member {
        id: row.int(0)?,
        path: StreamPath::stored(row.text(1)?),
        start: row.int(2)?,
        own_from: row.maybe_int(3)?.unwrap_or(0),
        forks: row.int(4)?,
        is_tombstone: row.maybe_int(5)? == Some(Head::TOMBSTONE),
        created_at: row.int(6)?,
    })
}

/// The first page of the shard's streams in the range that have forks. It moves the range past them.
async fn next_sources(shard: &PgShard, paths: &mut Range<String>) -> Result<Vec<Member>> {
    let query = shard.query(members_where!("path >= $1 AND path < $2 AND forks > 0 ORDER BY path LIMIT $3"));
    let rows = shard.fetch_failing_fast(query.bind(&paths.start).bind(&paths.end).bind(PAGE as i64)).await?;
    let sources = rows.iter().map(member).collect::<Result<Vec<_>>>()?;
    paths.start =
        sources.get(PAGE - 1).map_or(paths.end.clone(), |last| format!("{}\u{1}", last.path.as_str()));
    Ok(sources)
}

/// A stream on the way down from `root`, and where the part of `root` that it inherited ends.
#[derive(Clone, Copy)]
struct Heir {
    root: StreamId,
    id: StreamId,
    upto: Position,
}

impl Heir {
    fn root(id: StreamId, upto: Position) -> Self {
        Self { root: id, id, upto }
    }
}

/// Shows `visit` each fork of these streams, and the forks of those for which it returns true. A fork comes without its head
/// if its shard is left out, or does not have it: its commit may be under way, or the shard may have been restored.
async fn descend(
    any: &PgShard,
    reach: Reach,
    sources: Vec<Heir>,
    visit: &mut (dyn FnMut(Heir, Option<&Member>) -> bool + Send),
) -> Result<()> {
    for (shard, sources) in by_shard(any, sources.into_iter().map(|source| (source.id, source))) {
        let sources: HashMap<_, _> = sources.into_iter().map(|source| (source.id, source)).collect();
        let mut after = Some((0, 0));
        while let Some((source, fork)) = after {
            let query = shard.query(
                "SELECT * FROM tailwater.forks WHERE source_id = ANY ($1) AND (source_id, fork_id) > ($2, $3) ORDER BY 1, 2 LIMIT $4",
            );
            let query =
                query.bind(Vec::from_iter(sources.keys().copied())).bind(source).bind(fork).bind(PAGE as i64);
            let rows = shard.fetch_failing_fast(query).await?;
            after = rows.get(PAGE - 1).map(two_numbers).transpose()?;

            let mut heirs = Vec::new();
            for row in &rows {
                let (id, fork_position) = (row.int(1)?, row.int(2)?);
                let source = sources.get(&row.int(0)?);
                heirs.extend(source.map(|source| Heir {
                    root: source.root,
                    id,
                    upto: source.upto.min(fork_position),
                }));
            }
            let heads = heads_of(any, reach, &heirs).await?;
            heirs.retain(|heir| {
                let head = heads.get(&heir.id);
                visit(*heir, head) && head.is_some_and(|head| head.forks > 0)
            });
            Box::pin(descend(any, reach, heirs, visit)).await?;
        }
    }
    Ok(())
}

async fn heads_of(any: &PgShard, reach: Reach, heirs: &[Heir]) -> Result<HashMap<StreamId, Member>> {
    let mut heads = HashMap::default();
    for (shard, ids) in by_shard(any, heirs.iter().map(|heir| (heir.id, heir.id))) {
        let query = shard.query(members_where!("id = ANY ($1)")).bind(ids);
        let found = reach.ask(&shard, shard.pool().rows(query, member)).await?;
        heads.extend(found.into_iter().flatten().map(|head| (head.id, head)));
    }
    Ok(heads)
}

/// See [`crate::store::Upkeep::inherited_ranges`]. A fork whose head is not found is taken to read all that it inherited.
pub async fn inherited_ranges(
    shard: &PgShard,
    stream: StreamId,
    limit: usize,
) -> Result<Vec<Range<Position>>> {
    let mut ends = BTreeMap::new();
    descend(shard, Reach::All, vec![Heir::root(stream, Position::MAX)], &mut |heir, head| {
        let start = head.map_or(0, |head| head.start);
        if start < heir.upto {
            ends.entry(start).and_modify(|end| *end = heir.upto.max(*end)).or_insert(heir.upto);
        }
        if ends.len() > limit {
            ends.pop_last();
        }
        true
    })
    .await?;
    Ok(ends.into_iter().map(|(start, end)| start..end).collect())
}

/// The bytes that the shard's streams in these ranges of paths no longer read themselves, and their forks do.
pub async fn bytes_held(shard: &PgShard, ranges: &[Range<String>]) -> Result<i64> {
    let mut bytes = 0;
    for mut paths in ranges.iter().cloned() {
        while !paths.is_empty() {
            let mut holders = next_sources(shard, &mut paths).await?;
            holders.retain(|holder| holder.start > holder.own_from);
            // For each holder, where its own data begins, and the furthest end of the forks that start at each position.
            let mut read: HashMap<_, _> =
                holders.iter().map(|it| (it.id, (it.own_from, BTreeMap::new()))).collect();
            let roots = holders.iter().map(|holder| Heir::root(holder.id, holder.start)).collect();
            descend(shard, Reach::ThoseUp, roots, &mut |heir, head| {
                if let Some(((own_from, ends), head)) = read.get_mut(&heir.root).zip(head) {
                    let end: &mut Position = ends.entry(head.start.max(*own_from)).or_default();
                    *end = heir.upto.max(*end);
                }
                true
            })
            .await?;
            for (_, ends) in read.into_values() {
                let mut counted_to = 0;
                for (start, end) in ends {
                    bytes += (end - start.max(counted_to)).max(0);
                    counted_to = counted_to.max(end);
                }
            }
        }
    }
    Ok(bytes)
}

/// See [`crate::store::Tenants::forks_outside`].
pub async fn outside(
    any: &PgShard,
    prefix: &Prefix,
    erasure: Option<&Erasure>,
    limit: usize,
) -> Result<Forks> {
    let range = prefix.range();
    let is_within = |head: &Member| (&*range.start..&*range.end).contains(&head.path.as_str());
    let is_root = |head: &Member| {
        is_within(head) && head.created_at <= Erasure::cutoff(erasure, any.database.sharding.of(head.id))
    };
    let (mut first, mut count) = (BTreeMap::new(), 0);
    for shard in any.all() {
        let mut paths = prefix.range();
        while !paths.is_empty() {
            let sources = next_sources(&shard, &mut paths).await?;
            let roots =
                sources.iter().filter(|head| is_root(head)).map(|head| Heir::root(head.id, 0)).collect();
            descend(any, Reach::All, roots, &mut |_, head| {
                if let Some(head) =
                    head.filter(|head| !is_within(head) && (head.forks == 0 || !head.is_tombstone))
                {
                    first.insert(head.path.clone(), head.id);
                    count += 1;
                    if first.len() > limit {
                        first.pop_last();
                    }
                }
                // A fork that a restore has lost still keeps its source's data.
                count += i64::from(head.is_none());
                // The forks of another root are found from there.
                head.is_some_and(|head| !is_root(head))
            })
            .await?;
        }
    }
    Ok(Forks { first: first.into_iter().map(|(path, id)| (id, path)).collect(), count })
}
