//! The statements that serve readers.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::sqlite::SqliteRow;

use super::{
    segments::unpack,
    shared::{Sqlite, heads, json_list, now, off_thread},
    writer::SqliteWriter,
};
use crate::{
    model::{EphemeralRow, Head, Micros, Point, Position, Sharding, StreamId, StreamPath, Usage},
    store::{
        Located, NewRows, Peers, PoolUse, Result, Shard, Shards, Snapshot, Store, Stored, Writer,
        columns::{self, Fields, MAX_NEW_ROWS},
        segments::{self, AFTER_SEGMENT, SEGMENTS_PER_READ},
        subscriptions, tenants,
    },
};

#[async_trait]
impl Store for Sqlite {
    fn describe(&self) -> String {
        format!("SQLite in {}", self.directory.display())
    }

    fn shards(self: Arc<Self>) -> Shards {
        Shards { sharding: Sharding::ONE, with_home: Arc::new([self]) }
    }

    async fn ping(&self) -> Result<()> {
        sqlx::query("SELECT 1 FROM streams LIMIT 1").execute(&self.readers).await?;
        Ok(())
    }

    fn peers(&self) -> Option<&dyn Peers> {
        None
    }

    fn pool_use(&self) -> PoolUse {
        PoolUse { open: self.readers.size() as usize, idle: self.readers.num_idle() }
    }

    async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
        // Dropping the file unlocks it too, but only once the last handle on the store has gone.
        self.lock.unlock().ok();
    }
}

#[async_trait]
impl Shard for Sqlite {
    fn writer(&self) -> Box<dyn Writer> {
        Box::new(SqliteWriter::new(self))
    }

    async fn boot(&self) -> Result<i64> {
        Ok(self.boot)
    }

    async fn old_token(&self, token: u64, streams: &[StreamId]) -> Result<Vec<(StreamId, Position)>> {
        let query = sqlx::query_as(
            "SELECT stream_id, upto FROM old_tokens WHERE stream_id IN (SELECT value FROM json_each($1)) AND token = $2",
        );
        Ok(query.bind(json_list(streams.iter().copied())).bind(token as i64).fetch_all(&self.readers).await?)
    }

    async fn heads(&self, paths: &[StreamPath]) -> Result<Snapshot> {
        heads(&self.readers, paths).await
    }

    async fn heads_by_id(&self, streams: &[StreamId]) -> Result<Snapshot> {
        let query = sqlx::query("SELECT * FROM heads WHERE id IN (SELECT value FROM json_each($1))");
        columns::snapshot(now(), &query.bind(json_list(streams.iter())).fetch_all(&self.readers).await?)
    }

    async fn scan(&self, from: &str, limit: usize) -> Result<Snapshot> {
        let sql = "SELECT * FROM heads WHERE path >= $1 ORDER BY path LIMIT $2";
        columns::snapshot(
            now(),
            &sqlx::query(sql).bind(from).bind(limit as i64).fetch_all(&self.readers).await?,
        )
    }

    async fn path_of(&self, stream: StreamId) -> Result<Option<StreamPath>> {
        let query = sqlx::query_scalar::<_, String>("SELECT path FROM streams WHERE id = $1");
        let path = query.bind(stream).fetch_optional(&self.readers).await?;
        Ok(path.as_deref().map(StreamPath::stored))
    }

    async fn new_rows(
        &self,
        tails: &[(StreamId, Position)],
        max_bytes: i64,
    ) -> Result<(Micros, Vec<NewRows>)> {
        let query = sqlx::query(include_str!("sql/new_rows.sql")).bind(json_list(tails.iter()));
        let rows = query.bind(max_bytes).bind(MAX_NEW_ROWS).fetch_all(&self.readers).await?;
        Ok((now(), columns::new_rows(&rows)?))
    }

    async fn locate(&self, places: &[(StreamId, Position)]) -> Result<Vec<Option<Located>>> {
        let query = sqlx::query(include_str!("sql/locate.sql")).bind(json_list(places.iter()));
        let rows = query.fetch_all(&self.readers).await?;
        off_thread(move || rows.iter().map(|row| segments::located(row, unpack)).collect()).await
    }

    async fn read(&self, stream: StreamId, range: Range<Position>) -> Result<Stored> {
        // Rows first, since data only ever moves from them to segments. One statement for both is half as fast.
        let query = sqlx::query_scalar(include_str!("sql/read_rows.sql")).bind(stream).bind(range.start);
        let joined: Option<Vec<u8>> = query.bind(range.end).fetch_one(&self.readers).await?;
        // With any row missing, it is not known where the others lie.
        if let Some(data) = joined.filter(|data| data.len() as i64 == range.end - range.start) {
            return Ok(Stored::Rows(data.into()));
        }
        let query = sqlx::query(include_str!("sql/read_segments.sql")).bind(stream).bind(range.start);
        let rows = query.bind(range.end).bind(SEGMENTS_PER_READ).fetch_all(&self.readers).await?;
        if rows.is_empty() {
            return Ok(Stored::Rows(Bytes::new()));
        }
        let with_data = |row: &SqliteRow| Ok((segments::segment(row)?, unpack(row.blob(AFTER_SEGMENT)?)));
        off_thread(move || rows.iter().map(with_data).collect()).await.map(Stored::Segments)
    }

    async fn ephemeral(
        &self,
        head: &Head,
        after: Point,
        max_bytes: i64,
        max_rows: usize,
    ) -> Result<Vec<EphemeralRow>> {
        Ok(self.windows.lock().read(head, after, max_bytes, max_rows, now()))
    }

    async fn paths(&self, range: Range<&str>, limit: usize) -> Result<Vec<StreamPath>> {
        let query =
            sqlx::query("SELECT path FROM streams WHERE path >= $1 AND path < $2 ORDER BY path LIMIT $3");
        self.rows(query.bind(range.start).bind(range.end).bind(limit as i64), subscriptions::path).await
    }

    async fn usage(&self, ranges: &[Range<String>]) -> Result<Usage> {
        let ranges = json_list(ranges.iter().map(|range| (&range.start, &range.end)));
        tenants::usage(
            &sqlx::query(include_str!("sql/usage.sql")).bind(ranges).fetch_one(&self.readers).await?,
        )
    }
}
