//! The record of the bucket's objects.

use std::ops::Range;

use async_trait::async_trait;

use super::{pool::only, shared::Postgres, statements::bind_columns};
use crate::{
    model::{Marker, Micros, Object, ObjectId, Segment},
    store::{Objects, Result, StoreError, columns::Fields, objects, segments},
};

#[async_trait]
impl Objects for Postgres {
    async fn record_upload(&self, object: ObjectId, bytes: i64) -> Result<()> {
        let query = sqlx::query(include_str!("sql/record_upload.sql")).bind(self.pool.writer_id());
        self.write(query.bind(object).bind(bytes).bind(Object::UPLOAD_TIME)).await.map(drop)
    }

    async fn point_at(&self, object: ObjectId, frames: &[(Segment, Range<i64>)]) -> Result<()> {
        let query = bind_columns!(
            sqlx::query(include_str!("sql/point_at.sql")).bind(object),
            frames.iter(),
            |(segment, _)| Some(segment.stream),
            |(segment, _)| Some(segment.range.start),
            |(segment, _)| Some(segment.checksum),
            |(segment, _)| Some(segment.frame.as_ref()?.object),
            |(_, range)| Some(range.start),
            |(_, range)| Some(range.end - range.start),
        );
        self.pool.upkeep(query).await.map(drop)
    }

    async fn objects(&self, ids: &[ObjectId]) -> Result<Vec<Object>> {
        let sql = "SELECT *, (SELECT sum(frame_len)::bigint FROM tailwater.segments WHERE object_id = id)
                   FROM tailwater.objects WHERE id = ANY ($1)";
        self.pool.rows(sqlx::query(sql).bind(ids), objects::object).await
    }

    async fn object_ids(&self, after: ObjectId, limit: usize) -> Result<Vec<ObjectId>> {
        let query = sqlx::query("SELECT id FROM tailwater.objects WHERE id > $1 ORDER BY id LIMIT $2");
        self.pool.rows(query.bind(after).bind(limit as i64), |row| row.int(0)).await
    }

    async fn has_archived_segments(&self) -> Result<bool> {
        let query = sqlx::query(
            "SELECT min(object_id) IS NOT NULL FROM tailwater.segments WHERE object_id IS NOT NULL",
        );
        only(&self.pool.fetch(query).await?)?.flag(0)
    }

    async fn segments_in(&self, object: ObjectId) -> Result<Vec<Segment>> {
        let query = sqlx::query("SELECT * FROM tailwater.segments WHERE object_id = $1 ORDER BY frame_at");
        self.pool.rows(query.bind(object), segments::segment).await
    }

    async fn mark_dead(&self, object: &Object) -> Result<()> {
        let query = sqlx::query(include_str!("sql/mark_dead.sql")).bind(self.pool.writer_id());
        self.write(query.bind(object.id).bind(object.is_used)).await.map(drop)
    }

    async fn forget_object(&self, object: ObjectId) -> Result<()> {
        let query = sqlx::query("DELETE FROM tailwater.objects WHERE id = $1 AND dead_at IS NOT NULL");
        self.pool.upkeep(query.bind(object)).await.map(drop)
    }

    async fn marker(&self) -> Result<Marker> {
        let sql = "SELECT id, boot, hold_until, tailwater.micros(now()), tailwater.boot() FROM tailwater.archive WHERE one";
        objects::marker(only(&self.pool.fetch(sqlx::query(sql)).await?)?)
    }

    async fn save_marker(&self, boot: i64, hold_until: Micros) -> Result<Micros> {
        let sql = "UPDATE tailwater.archive SET boot = $2, hold_until = greatest(hold_until, $3)
                   WHERE one AND (SELECT tailwater.boot() = $2 AND tailwater.begin_write($1, true)) RETURNING hold_until";
        let query = sqlx::query(sql).bind(self.pool.writer_id()).bind(boot).bind(hold_until);
        self.write(query).await?.pop().ok_or(StoreError::Outdated)
    }
}
