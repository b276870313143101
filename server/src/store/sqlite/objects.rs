//! The record of the bucket's objects. Every commit here is durable.

use std::ops::Range;

use async_trait::async_trait;

use super::shared::{Sqlite, json_list, now};
use crate::{
    model::{Marker, Micros, Object, ObjectId, Segment},
    store::{Objects, Result, StoreError, objects, segments},
};

#[async_trait]
impl Objects for Sqlite {
    async fn record_upload(&self, object: ObjectId, bytes: i64) -> Result<()> {
        let sql = "INSERT INTO objects (id, bytes, created_at, boot) VALUES ($1, $2, $3, $4);
                   INSERT INTO work (id, task, due_at) VALUES ($1, 5, $3 + $5)";
        let query = sqlx::query(sql).bind(object).bind(bytes).bind(now()).bind(self.boot);
        self.atomically(query.bind(Object::UPLOAD_TIME)).await.map(drop)
    }

    async fn point_at(&self, object: ObjectId, frames: &[(Segment, Range<i64>)]) -> Result<()> {
        let frames = json_list(frames.iter().map(|(segment, range)| {
            let was = segment.frame.as_ref().map(|frame| frame.object);
            (segment.stream, segment.range.start, segment.checksum, was, range.start, range.end - range.start)
        }));
        self.atomically(sqlx::query(include_str!("sql/point_at.sql")).bind(object).bind(frames).bind(now()))
            .await
            .map(drop)
    }

    async fn objects(&self, ids: &[ObjectId]) -> Result<Vec<Object>> {
        let sql = "SELECT *, (SELECT sum(frame_len) FROM segments WHERE object_id = id)
                   FROM objects WHERE id IN (SELECT value FROM json_each($1))";
        sqlx::query(sql)
            .bind(json_list(ids.iter()))
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(objects::object)
            .collect()
    }

    async fn object_ids(&self, after: ObjectId, limit: usize) -> Result<Vec<ObjectId>> {
        let query = sqlx::query_scalar("SELECT id FROM objects WHERE id > $1 ORDER BY id LIMIT $2");
        Ok(query.bind(after).bind(limit as i64).fetch_all(&self.readers).await?)
    }

    async fn has_archived_segments(&self) -> Result<bool> {
        let query =
            sqlx::query_scalar("SELECT min(object_id) IS NOT NULL FROM segments WHERE object_id IS NOT NULL");
        Ok(query.fetch_one(&self.readers).await?)
    }

    async fn segments_in(&self, object: ObjectId) -> Result<Vec<Segment>> {
        let query = sqlx::query("SELECT * FROM segments WHERE object_id = $1 ORDER BY frame_at");
        query.bind(object).fetch_all(&self.readers).await?.iter().map(segments::segment).collect()
    }

    async fn mark_dead(&self, object: &Object) -> Result<()> {
        let sql = "UPDATE objects SET dead_at = $3 WHERE id = $1 AND is_used = $2 AND dead_at IS NULL;
                   DELETE FROM remains WHERE changes() > 0 AND object_id = $1";
        self.atomically(sqlx::query(sql).bind(object.id).bind(object.is_used).bind(now())).await.map(drop)
    }

    async fn forget_object(&self, object: ObjectId) -> Result<()> {
        let query = sqlx::query("DELETE FROM objects WHERE id = $1 AND dead_at IS NOT NULL");
        query.bind(object).execute(&self.writer).await?;
        Ok(())
    }

    async fn marker(&self) -> Result<Marker> {
        let query =
            sqlx::query("SELECT id, boot, hold_until, $1, $2 FROM archive").bind(now()).bind(self.boot);
        objects::marker(&query.fetch_one(&self.readers).await?)
    }

    async fn save_marker(&self, boot: i64, hold_until: Micros) -> Result<Micros> {
        let sql = "UPDATE archive SET boot = $1, hold_until = max(hold_until, $2) WHERE $1 = $3 RETURNING hold_until";
        let query = sqlx::query_scalar(sql).bind(boot).bind(hold_until).bind(self.boot);
        query.fetch_all(&self.writer).await?.pop().ok_or(StoreError::Outdated)
    }
}
