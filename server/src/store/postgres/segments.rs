//! Packing. PostgreSQL compresses the columns itself, so that SQL can read them.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::{Connection, Row};

use super::{
    pool::{Borrower, NO_FLUSH, only},
    shard::PgShard,
    statements::bind_columns,
};
use crate::{
    model::{ChunkIndex, Contents, Layout, Micros, Position, Segment, StreamId},
    store::{Packed, Result, Segments, StoreError, StoredBytes, segments as rows},
};

#[async_trait]
impl Segments for PgShard {
    async fn layouts(&self, streams: &[StreamId]) -> Result<Vec<Layout>> {
        self.pool().rows(self.query(include_str!("sql/layouts.sql")).bind(streams), rows::layout).await
    }

    async fn rows(
        &self,
        ranges: &[(StreamId, Range<Position>)],
        limit: usize,
    ) -> Result<Vec<(StreamId, ChunkIndex, Vec<u8>)>> {
        let query = bind_columns!(
            self.query(include_str!("sql/rows_to_pack.sql")),
            ranges.iter(),
            |(stream, _)| Some(*stream),
            |(_, range)| Some(range.start),
            |(_, range)| Some(range.end),
        );
        self.pool().rows(query.bind(limit as i64), rows::row_with_data).await
    }

    async fn unarchived(
        &self,
        cutoffs: &[(StreamId, Micros)],
        each: usize,
        limit: usize,
    ) -> Result<Vec<Segment>> {
        let query = self.query(include_str!("sql/unarchived.sql"));
        let query =
            bind_columns!(query, cutoffs.iter(), |(stream, _)| Some(*stream), |(_, cutoff)| Some(*cutoff));
        self.pool().rows(query.bind(each as i64).bind(limit as i64), rows::segment).await
    }

    async fn contents(&self, segments: &[Segment]) -> Result<Vec<(Segment, Contents)>> {
        let query = bind_columns!(
            self.query(include_str!("sql/segment_contents.sql")),
            segments.iter(),
            |segment| Some(segment.stream),
            |segment| Some(segment.range.start),
            |segment| Some(segment.checksum),
        );
        self.pool().rows(query, |row| rows::with_contents(row, Bytes::copy_from_slice)).await
    }

    async fn pack(&self, boot: i64, packed: Vec<Packed>) -> Result<Vec<StreamId>> {
        let remove = bind_columns!(
            self.query(include_str!("sql/remove_packed.sql")),
            packed.iter(),
            |packed| Some(packed.stream),
            |packed| Some(packed.range.start),
            |packed| Some(packed.range.end),
            |packed| Some(packed.extended.as_ref()?.range.start),
            |packed| Some(packed.extended.as_ref()?.checksum),
        );
        let (mut checkout, moment) = self.begin(Borrower::Reader, NO_FLUSH).await?;
        if moment.boot != boot {
            return checkout.end("ROLLBACK").await.map(|()| Vec::new());
        }
        let swap = async {
            let removed = remove.try_map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
            let removed = removed.fetch_all(checkout.connection()).await?;
            let Some(swapped) = Packed::all_or_nothing(&packed, &removed) else { return Ok(None) };
            let insert = bind_columns!(
                self.query(include_str!("sql/insert_segments.sql")),
                swapped.iter().flat_map(|packed| &packed.segments),
                |(segment, _)| Some(segment.stream),
                |(segment, _)| Some(segment.range.start),
                |(segment, _)| Some(segment.range.end),
                |(segment, _)| Some(segment.oldest_at),
                |(segment, _)| Some(segment.newest_at),
                |(segment, _)| Some(segment.checksum),
                |(_, contents)| Some(&contents.index[..]),
                |(_, contents)| Some(&contents.data[..]),
            );
            insert.execute(checkout.connection()).await?;
            checkout.connection().shrink_buffers();
            Ok(Some(swapped.iter().map(|packed| packed.stream).collect()))
        };
        match swap.await.transpose() {
            Some(swapped) => checkout.finish(swapped).await,
            None => checkout.end("ROLLBACK").await.and(Err(StoreError::Contended)),
        }
    }

    async fn stored_bytes(&self) -> Result<StoredBytes> {
        // On Citus the rows are in tables whose names end in a number.
        let sql = match self.worker().is_some_and(|worker| worker.is_citus) {
            true => include_str!("sql/stored_bytes_on_citus.sql"),
            false => "SELECT pg_total_relation_size('tailwater.chunks'), pg_total_relation_size('tailwater.segments'),
                             (SELECT coalesce(sum(bytes), 0)::bigint FROM tailwater.objects WHERE is_used)",
        };
        StoredBytes::from_row(only(&self.pool().fetch(self.query(sql)).await?)?)
    }
}
