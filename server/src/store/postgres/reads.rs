//! The statements that serve readers.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use sqlx::{
    PgConnection, Row,
    postgres::{PgBindIterExt, PgRow},
};

use super::{
    pool::{Borrower, only, two_numbers},
    shard::PgShard,
    shards::forks,
    statements::bind_columns,
    writer::PgWriter,
};
use crate::{
    model::{Block, EphemeralRow, Head, Micros, Point, Position, StreamId, StreamPath, Usage},
    store::{
        Located, NewRows, Result, Shard, Snapshot, Stored, Writer,
        columns::{self, AFTER_HEAD, Fields, MAX_NEW_ROWS},
        segments::{self, AFTER_SEGMENT, SEGMENTS_PER_READ},
        subscriptions, tenants,
    },
};

fn snapshot(rows: &[PgRow]) -> Result<Snapshot> {
    columns::snapshot(rows.first().map_or(Ok(0), |row| row.int(AFTER_HEAD))?, rows)
}

/// How many rows of a read are sent one by one. More than a slice of full rows has.
const SEPARATE_ROWS: i64 = 256;

async fn read(
    shard: &PgShard,
    connection: &mut PgConnection,
    stream: StreamId,
    range: Range<Position>,
) -> sqlx::Result<Result<Stored>> {
    let query = shard.query(include_str!("sql/read.sql")).bind(stream).bind(range.start).bind(range.end);
    let mut rows = query.bind(SEPARATE_ROWS).bind(SEGMENTS_PER_READ).fetch(&mut *connection);
    let (mut data, mut count, mut packed) = (Vec::new(), 0, Vec::new());
    while let Some(row) = rows.try_next().await? {
        let bytes: &[u8] = row.try_get::<Option<_>, _>(AFTER_SEGMENT)?.unwrap_or_default();
        if row.try_get::<Option<StreamId>, _>(0)?.is_some() {
            packed.push(segments::segment(&row).map(|segment| (segment, Bytes::copy_from_slice(bytes))));
        // Past rows that were freed, the length no longer says where the rest begins.
        } else if row.try_get::<Position, _>(1)? <= range.start + data.len() as i64 {
            data.reserve_exact((range.end - range.start) as usize - data.len());
            data.extend_from_slice(bytes);
            count += 1;
        }
    }
    drop(rows);
    if !packed.is_empty() {
        return Ok(packed.into_iter().collect::<Result<_>>().map(Stored::Segments));
    }

    let rest = range.start + data.len() as i64;
    if count == SEPARATE_ROWS && rest < range.end {
        let query = shard.query(include_str!("sql/read_joined.sql")).bind(stream).bind(rest).bind(range.end);
        let row = query.fetch_one(&mut *connection).await?;
        // With any row missing, as after packing, it is not known where the others lie.
        let joined =
            row.try_get::<Option<&[u8]>, _>(0)?.filter(|joined| joined.len() as i64 == range.end - rest);
        data.extend_from_slice(joined.unwrap_or_default());
    }
    Ok(Ok(Stored::Rows(data.into())))
}

#[async_trait]
impl Shard for PgShard {
    fn writer(&self) -> Box<dyn Writer> {
        Box::new(PgWriter::new(self.clone(), false))
    }

    fn spanning_writer(&self) -> Option<Box<dyn Writer>> {
        self.has_shards().then(|| Box::new(PgWriter::new(self.clone(), true)) as _)
    }

    fn server(&self) -> usize {
        self.database
            .workers
            .as_ref()
            .and_then(|workers| workers.first_beside(self.index))
            .unwrap_or(self.index)
    }

    async fn until_down(&self) {
        match self.worker() {
            Some(worker) => worker.until_down().await,
            None => std::future::pending().await,
        }
    }

    fn is_stalled(&self) -> bool {
        self.worker().is_some_and(|worker| worker.is_stalled())
    }

    async fn until_stalled(&self) {
        match self.worker() {
            Some(worker) => worker.until_stalled().await,
            None => std::future::pending().await,
        }
    }

    async fn boot(&self) -> Result<i64> {
        only(&self.pool().fetch(self.query("SELECT boot FROM tailwater.run")).await?)?.int(0)
    }

    async fn old_token(&self, token: u64, streams: &[StreamId]) -> Result<Vec<(StreamId, Position)>> {
        let sql = "SELECT stream_id, upto FROM tailwater.old_tokens WHERE stream_id = ANY($1) AND token = $2";
        self.pool().rows(self.query(sql).bind(streams).bind(token as i64), two_numbers).await
    }

    async fn heads(&self, paths: &[StreamPath]) -> Result<Snapshot> {
        let sql = "SELECT *, tailwater.micros(now()) FROM tailwater.heads WHERE path = ANY($1)";
        let query = self.query(sql).bind(paths.iter().map(StreamPath::as_str).bind_iter());
        snapshot(&self.pool().fetch(query).await?)
    }

    async fn heads_by_id(&self, streams: &[StreamId]) -> Result<Snapshot> {
        let sql = "SELECT *, tailwater.micros(now()) FROM tailwater.heads WHERE id = ANY($1)";
        snapshot(&self.pool().fetch(self.query(sql).bind(streams)).await?)
    }

    async fn scan(&self, from: &str, limit: usize) -> Result<Snapshot> {
        let query = self.query(
            "SELECT *, tailwater.micros(now()) FROM tailwater.heads WHERE path >= $1 ORDER BY path LIMIT $2",
        );
        snapshot(&self.pool().fetch(query.bind(from).bind(limit as i64)).await?)
    }

    async fn path_of(&self, stream: StreamId) -> Result<Option<StreamPath>> {
        let query = self.query("SELECT path FROM tailwater.streams WHERE id = $1").bind(stream);
        Ok(self.pool().rows(query, |row| row.text(0).map(StreamPath::stored)).await?.pop())
    }

    async fn new_rows(
        &self,
        tails: &[(StreamId, Position)],
        max_bytes: i64,
    ) -> Result<(Micros, Vec<NewRows>)> {
        let query = self
            .query(include_str!("sql/new_rows.sql"))
            .bind(tails.iter().map(|(stream, _)| *stream).bind_iter())
            .bind(tails.iter().map(|(_, tail)| *tail).bind_iter());
        // Only a node's few loops ask this, and appends and live readers wait for it.
        let mut checkout = self.pool().for_statements(Borrower::Writer).await?;
        let rows = query.bind(max_bytes).bind(MAX_NEW_ROWS).fetch_all(checkout.connection()).await;
        let rows = checkout.finish(rows).await?;
        Ok((rows.first().map_or(Ok(0), |row| row.int(11))?, columns::new_rows(&rows)?))
    }

    async fn locate(&self, places: &[(StreamId, Position)]) -> Result<Vec<Option<Located>>> {
        let query = self.query(include_str!("sql/locate.sql"));
        let query = bind_columns!(query, places.iter(), |(stream, _)| Some(*stream), |(_, at)| Some(*at));
        self.pool().rows(query, |row| segments::located(row, Bytes::copy_from_slice)).await
    }

    async fn read(&self, stream: StreamId, range: Range<Position>) -> Result<Stored> {
        let mut checkout = self.pool().for_statements(Borrower::Reader).await?;
        let stored = read(self, checkout.connection(), stream, range).await;
        checkout.finish(stored).await?
    }

    async fn ephemeral(
        &self,
        head: &Head,
        after: Point,
        max_bytes: i64,
        max_rows: usize,
    ) -> Result<Vec<EphemeralRow>> {
        let query = self.query(include_str!("sql/read_ephemeral.sql"));
        let query = query.bind(head.id()).bind(after.tick).bind(head.tail.tick).bind(after.position);
        let query = query.bind(head.ephemeral_bytes).bind(max_rows as i64).bind(max_bytes);
        let decode = |row: &PgRow| {
            Ok(EphemeralRow {
                start: row.mark(0)?,
                last_tick: row.int(3)?,
                safe_until: row.int(4)?,
                expires_at: row.int(5)?,
                kept_until_bytes: row.int(6)?,
                block: Block { bounds: row.blob(7)?.to_vec(), data: row.blob(8)?.to_vec() },
            })
        };
        self.pool().rows(query, decode).await
    }

    async fn paths(&self, range: Range<&str>, limit: usize) -> Result<Vec<StreamPath>> {
        let query = self.query(
            "SELECT path FROM tailwater.streams WHERE path >= $1 AND path < $2 ORDER BY path LIMIT $3",
        );
        self.pool()
            .rows(query.bind(range.start).bind(range.end).bind(limit as i64), subscriptions::path)
            .await
    }

    async fn usage(&self, ranges: &[Range<String>]) -> Result<Usage> {
        let query = self
            .query(include_str!("sql/usage.sql"))
            .bind(ranges.iter().map(|range| range.start.as_str()).bind_iter())
            .bind(ranges.iter().map(|range| range.end.as_str()).bind_iter());
        let rows = self.pool().fetch(query.bind(!self.has_shards())).await?;
        let mut usage = tenants::usage(only(&rows)?)?;
        if self.has_shards() && only(&rows)?.flag(2)? {
            usage.bytes += forks::bytes_held(self, ranges).await?;
        }
        Ok(usage)
    }

    async fn knows_fork(&self, source: StreamId, fork: StreamId) -> Result<bool> {
        forks::is_recorded(self, source, fork).await
    }
}
