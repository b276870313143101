//! Packing. SQLite has no compression of its own, so each of a segment's two columns is a zstd frame.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::shared::{Sqlite, json_list, off_thread};
use crate::{
    model::{ChunkIndex, Contents, Layout, Micros, Position, Segment, StreamId, compress, decompress},
    store::{Packed, Result, Segments, StoreError, StoredBytes, segments as rows},
};

/// A damaged column comes out empty, and then fails its checksum.
pub(super) fn unpack(column: &[u8]) -> Bytes {
    decompress(column).unwrap_or_default().into()
}

fn compressed(mut packed: Vec<Packed>) -> Result<Vec<Packed>> {
    for (_, Contents { index, data }) in packed.iter_mut().flat_map(|packed| &mut packed.segments) {
        for column in [index, data] {
            *column = compress(column).map_err(|error| StoreError::Unavailable(error.to_string()))?.into();
        }
    }
    Ok(packed)
}

#[async_trait]
impl Segments for Sqlite {
    async fn layouts(&self, streams: &[StreamId]) -> Result<Vec<Layout>> {
        let query = sqlx::query(include_str!("sql/layouts.sql")).bind(json_list(streams.iter()));
        query.fetch_all(&self.readers).await?.iter().map(rows::layout).collect()
    }

    async fn rows(
        &self,
        ranges: &[(StreamId, Range<Position>)],
        limit: usize,
    ) -> Result<Vec<(StreamId, ChunkIndex, Vec<u8>)>> {
        let ranges = json_list(ranges.iter().map(|(stream, range)| (stream, range.start, range.end)));
        let query = sqlx::query(include_str!("sql/rows_to_pack.sql")).bind(ranges).bind(limit as i64);
        query.fetch_all(&self.readers).await?.iter().map(rows::row_with_data).collect()
    }

    async fn unarchived(
        &self,
        cutoffs: &[(StreamId, Micros)],
        each: usize,
        limit: usize,
    ) -> Result<Vec<Segment>> {
        let query = sqlx::query(include_str!("sql/unarchived.sql")).bind(json_list(cutoffs.iter()));
        query
            .bind(each as i64)
            .bind(limit as i64)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(rows::segment)
            .collect()
    }

    async fn contents(&self, segments: &[Segment]) -> Result<Vec<(Segment, Contents)>> {
        let sql = "SELECT s.* FROM json_each($1) CROSS JOIN segments s ON stream_id = value ->> 0 AND position = value ->> 1
                   WHERE checksum = value ->> 2 AND object_id IS NULL";
        let keys =
            json_list(segments.iter().map(|segment| (segment.stream, segment.range.start, segment.checksum)));
        let found = sqlx::query(sql).bind(keys).fetch_all(&self.readers).await?;
        off_thread(move || found.iter().map(|row| rows::with_contents(row, unpack)).collect()).await
    }

    async fn pack(&self, boot: i64, packed: Vec<Packed>) -> Result<Vec<StreamId>> {
        if boot != self.boot {
            return Ok(Vec::new());
        }
        let packed = off_thread(|| compressed(packed)).await?;
        let runs = json_list(packed.iter().map(|Packed { stream, range, extended, .. }| {
            let extended = extended.as_ref();
            (
                stream,
                range.start,
                range.end,
                extended.map(|last| last.range.start),
                extended.map(|last| last.checksum),
            )
        }));
        let mut transaction = self.writer.begin_with("BEGIN IMMEDIATE").await?;
        let removed = sqlx::query_as(include_str!("sql/remove_packed.sql"))
            .bind(runs)
            .fetch_all(&mut *transaction)
            .await?;
        let swapped = Packed::all_or_nothing(&packed, &removed).ok_or(StoreError::Contended)?;

        let mut bytes = Vec::new();
        let segments =
            json_list(swapped.iter().flat_map(|packed| &packed.segments).map(|(segment, contents)| {
                let (Segment { stream, range, oldest_at, newest_at, checksum, .. }, at) =
                    (segment, bytes.len());
                bytes.extend_from_slice(&contents.index);
                bytes.extend_from_slice(&contents.data);
                (
                    stream,
                    range.start,
                    range.end,
                    oldest_at,
                    newest_at,
                    checksum,
                    at,
                    contents.index.len(),
                    contents.data.len(),
                )
            }));
        sqlx::query(include_str!("sql/insert_segments.sql"))
            .bind(bytes)
            .bind(segments)
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        Ok(swapped.iter().map(|packed| packed.stream).collect())
    }

    // All that is in use and is not a segment counts as rows.
    async fn stored_bytes(&self) -> Result<StoredBytes> {
        let sql = "SELECT (page_count - freelist_count) * page_size - total, total,
                          (SELECT coalesce(sum(bytes), 0) FROM objects WHERE is_used)
                   FROM segment_bytes, pragma_page_count, pragma_freelist_count, pragma_page_size";
        StoredBytes::from_row(&sqlx::query(sql).fetch_one(&self.readers).await?)
    }
}
