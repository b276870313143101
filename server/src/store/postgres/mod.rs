//! The deployed store: PostgreSQL 15 or later, shared by any number of nodes.

/// The database's clock, in microseconds. A float is quicker than `extract`'s numeric, and exact until 2106.
macro_rules! clock {
    () => {
        "(date_part('epoch', clock_timestamp()) * 1000000)::bigint"
    };
}

/// The clock at the start of the statement's transaction. Unlike the running one, it can bound an index scan.
macro_rules! now {
    () => {
        "(date_part('epoch', now()) * 1000000)::bigint"
    };
}

/// Changes with a restart or a failover, and also when a dump or a template is restored into a running
/// server, since that gives the table another file.
macro_rules! boot {
    () => {
        "hashtextextended(pg_relation_filepath('tailwater.streams'), \
                          (date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint)"
    };
}

mod connect;
mod hints;
mod listener;
mod outbox;
mod save;
mod subscriptions;
mod upkeep;
mod writer;

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
pub use connect::Settings;
use connect::{Checkout, Database};
use futures_util::TryStreamExt;
use sqlx::{Connection, postgres::PgBindIterExt, postgres::PgRow};

use super::{
    OpenError, Outbox, Peers, PoolUse, Result, Snapshot, Store, Writer,
    columns::{self, AFTER_HEAD, Fields, head_columns},
};
use crate::model::{Block, ChunkIndex, EphemeralRow, Head, Point, Position, StreamId, StreamPath};

pub struct Postgres {
    database: Arc<Database>,
    hints: hints::Hints,
}

impl Postgres {
    /// Connects, and brings the schema up to date.
    pub async fn open(settings: &Settings) -> Result<Self, OpenError> {
        let database = Arc::new(Database::open(settings).await?);
        Ok(Self { hints: hints::Hints::new(database.clone()), database })
    }

    async fn connection(&self) -> Result<Checkout> {
        self.database.checkout().await
    }
}

fn snapshot(rows: &[PgRow]) -> Result<Snapshot> {
    columns::snapshot(rows.first().map_or(Ok(0), |row| row.int(AFTER_HEAD))?, rows)
}

/// The rows of stream `$1` that overlap the range from `$2` to `$3`, and the part of each that is in it.
macro_rules! rows_in_range {
    () => {
        "SELECT position, data FROM tailwater.chunks
         WHERE stream_id = $1 AND position < $3 AND position >= coalesce(
             (SELECT position FROM tailwater.chunks WHERE stream_id = $1 AND position <= $2
              ORDER BY position DESC LIMIT 1), $2)
         ORDER BY position"
    };
}

macro_rules! part_of_row {
    () => {
        "CASE WHEN position >= $2 AND position + length(data) <= $3 THEN data
              ELSE substring(data FROM least(greatest($2 - position, 0), length(data))::int + 1
                                  FOR ($3 - greatest($2, position))::int)
         END"
    };
}

/// How many rows of a read are sent one by one. More than a slice of full rows has.
const SEPARATE_ROWS: i64 = 256;

#[async_trait]
impl Store for Postgres {
    fn describe(&self) -> String {
        self.database.describe()
    }

    fn writers(&self, wanted: usize) -> Vec<Box<dyn Writer>> {
        (0..wanted).map(|_| Box::new(writer::PgWriter::new(self.database.clone())) as _).collect()
    }

    async fn ping(&self) -> Result<()> {
        Ok(self.connection().await?.ping().await?)
    }

    async fn heads(&self, paths: &[StreamPath]) -> Result<Snapshot> {
        let sql =
            concat!("SELECT ", head_columns!(), ", ", now!(), " FROM tailwater.streams WHERE path = ANY($1)");
        let query = sqlx::query(sql).bind(paths.iter().map(StreamPath::as_str).bind_iter());
        snapshot(&query.fetch_all(&mut *self.connection().await?).await?)
    }

    async fn scan(&self, from: &str, limit: usize) -> Result<Snapshot> {
        let query = sqlx::query(concat!(
            "SELECT ",
            head_columns!(),
            ", ",
            now!(),
            " FROM tailwater.streams WHERE path >= $1 ORDER BY path LIMIT $2"
        ));
        snapshot(&query.bind(from).bind(limit as i64).fetch_all(&mut *self.connection().await?).await?)
    }

    async fn path_of(&self, stream: StreamId) -> Result<Option<StreamPath>> {
        let query = sqlx::query_scalar::<_, String>("SELECT path FROM tailwater.streams WHERE id = $1");
        let path = query.bind(stream).fetch_optional(&mut *self.connection().await?).await?;
        Ok(path.as_deref().map(StreamPath::stored))
    }

    async fn versions(&self, streams: &[StreamId]) -> Result<Vec<(StreamId, i64)>> {
        let query = sqlx::query_as(concat!(
            "SELECT id, version FROM tailwater.streams WHERE id = ANY($1) AND (deadline IS NULL OR deadline > ",
            now!(),
            ")"
        ));
        Ok(query.bind(streams).fetch_all(&mut *self.connection().await?).await?)
    }

    async fn chunk_at(&self, stream: StreamId, position: Position) -> Result<Option<ChunkIndex>> {
        let query = sqlx::query(
            "SELECT position, tick, messages, committed_at, bounds FROM tailwater.chunks
             WHERE stream_id = $1 AND position <= $2 ORDER BY position DESC LIMIT 1",
        );
        let row = query.bind(stream).bind(position).fetch_optional(&mut *self.connection().await?).await?;
        row.as_ref().map(Fields::chunk_index).transpose()
    }

    async fn read(&self, stream: StreamId, range: Range<Position>) -> Result<Bytes> {
        let mut connection = self.connection().await?;
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        // Full rows are quickest sent as they are: PostgreSQL pays in page faults for each large value it builds.
        let sql = concat!(
            "SELECT ",
            part_of_row!(),
            ", position FROM (",
            rows_in_range!(),
            " LIMIT $4) AS in_order"
        );
        let query = sqlx::query(sql).bind(stream).bind(range.start).bind(range.end).bind(SEPARATE_ROWS);
        let (mut rows, mut count) = (query.fetch(&mut *connection), 0);
        while let Some(row) = rows.try_next().await? {
            // Past rows that were freed, the length no longer says where the rest begins.
            if row.int(1)? > range.start + data.len() as i64 {
                return Ok(data.into());
            }
            data.extend_from_slice(row.blob(0)?);
            count += 1;
        }
        drop(rows);

        // Small rows are joined there: a stream of single tokens has a million in ten megabytes. The
        // subquery gives the order, since ORDER BY within the aggregate would sort them all again.
        let rest = range.start + data.len() as i64;
        if count == SEPARATE_ROWS && rest < range.end {
            let sql = concat!(
                "SELECT string_agg(",
                part_of_row!(),
                ", '') FROM (",
                rows_in_range!(),
                ") AS in_order"
            );
            let row =
                sqlx::query(sql).bind(stream).bind(rest).bind(range.end).fetch_one(&mut *connection).await?;
            data.extend_from_slice(row.blob(0)?);
        }
        Ok(data.into())
    }

    async fn ephemeral(
        &self,
        head: &Head,
        after: Point,
        max_bytes: i64,
        max_rows: usize,
    ) -> Result<Vec<EphemeralRow>> {
        let query = sqlx::query(concat!(
            "WITH clock AS (SELECT ",
            now!(),
            " AS now)
             SELECT position, tick, messages, last_tick, safe_until, expires_at, kept_until_bytes, bounds, data
             FROM (SELECT e.*, sum(length(data)) OVER (ORDER BY last_tick) - length(data) AS bytes_before
                   FROM tailwater.ephemeral e
                   WHERE stream_id = $1 AND last_tick > $2 AND last_tick <= $3 AND position >= $4
                     AND expires_at + 0 > (SELECT now FROM clock) -- + 0: not by the index on expiry
                     AND (safe_until > (SELECT now FROM clock) OR kept_until_bytes >= $5)
                   ORDER BY last_tick LIMIT $6) AS kept
             WHERE bytes_before < $7 ORDER BY last_tick"
        ));
        let query = query.bind(head.id()).bind(after.tick).bind(head.tail.tick).bind(after.position);
        let query = query.bind(head.ephemeral_bytes).bind(max_rows as i64).bind(max_bytes);
        let decode = |row: PgRow| {
            Ok(EphemeralRow {
                start: row.mark(0)?,
                last_tick: row.int(3)?,
                safe_until: row.int(4)?,
                expires_at: row.int(5)?,
                kept_until_bytes: row.int(6)?,
                block: Block { bounds: row.blob(7)?.to_vec(), data: row.blob(8)?.to_vec() },
            })
        };
        query.fetch_all(&mut *self.connection().await?).await?.into_iter().map(decode).collect()
    }

    fn peers(&self) -> Option<&dyn Peers> {
        Some(&self.hints)
    }

    fn outbox(&self) -> Option<&dyn Outbox> {
        Some(self)
    }

    fn pool_use(&self) -> PoolUse {
        PoolUse { open: self.database.pool.size() as usize, idle: self.database.pool.num_idle() }
    }

    async fn close(&self) {
        self.database.pool.close().await;
    }
}
