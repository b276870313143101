//! The record of the bucket's objects.

use std::ops::Range;

use async_trait::async_trait;

use super::{pool::only, shard::PgShard, statements::bind_columns};
use crate::{
    model::{Marker, Micros, Object, ObjectId, SECOND, Segment, Task},
    store::{Objects, Reach, Result, StoreError, columns::Fields, objects, segments},
};

#[async_trait]
impl Objects for PgShard {
    async fn record_upload(&self, object: ObjectId, bytes: i64) -> Result<()> {
        let record =
            self.query("INSERT INTO tailwater.objects (id, bytes, created_at, boot) VALUES ($1, $2, $3, $4)");
        let queue = self.query("INSERT INTO tailwater.work (id, task, due_at) VALUES ($1, $2, $3)");
        let (record, queue) =
            (record.bind(object).bind(bytes), queue.bind(object).bind(Task::Objects as i64));
        self.write_at(|at| [record.bind(at.now).bind(at.boot), queue.bind(at.now + Object::UPLOAD_TIME)])
            .await
            .map(drop)
    }

    async fn point_at(&self, object: ObjectId, frames: &[(Segment, Range<i64>)]) -> Result<()> {
        let query = bind_columns!(
            self.query(include_str!("sql/point_at.sql")).bind(object),
            frames.iter(),
            |(segment, _)| Some(segment.stream),
            |(segment, _)| Some(segment.range.start),
            |(segment, _)| Some(segment.checksum),
            |(segment, _)| Some(segment.frame.as_ref()?.object),
            |(_, range)| Some(range.start),
            |(_, range)| Some(range.end - range.start),
        );
        self.run_and_queue(query).await.map(drop)
    }

    async fn objects(&self, ids: &[ObjectId]) -> Result<Vec<Object>> {
        let sql = "SELECT *, (SELECT sum(frame_len)::bigint FROM tailwater.segments WHERE object_id = id)
                   FROM tailwater.objects WHERE id = ANY ($1)";
        self.pool().rows(self.query(sql).bind(ids), objects::object).await
    }

    async fn object_ids(&self, after: ObjectId, limit: usize) -> Result<Vec<ObjectId>> {
        let query = self.query("SELECT id FROM tailwater.objects WHERE id > $1 ORDER BY id LIMIT $2");
        self.pool().rows(query.bind(after).bind(limit as i64), |row| row.int(0)).await
    }

    async fn has_archived_segments(&self) -> Result<bool> {
        let query = self
            .query("SELECT min(object_id) IS NOT NULL FROM tailwater.segments WHERE object_id IS NOT NULL");
        only(&self.pool().fetch(query).await?)?.flag(0)
    }

    async fn segments_in(&self, object: ObjectId) -> Result<Vec<Segment>> {
        let query = self.query("SELECT * FROM tailwater.segments WHERE object_id = $1 ORDER BY frame_at");
        self.pool().rows(query.bind(object), segments::segment).await
    }

    async fn mark_dead(&self, object: &Object) -> Result<()> {
        // First, so that a shared object is never left half in use: it may hold data that has been erased. A shard that
        // leaves one tells the home schema, which tells all the shards.
        if self.has_shards() && (self.is_home() || object.is_borrowed()) {
            for other in if self.is_home() { self.all().collect() } else { vec![self.home()] } {
                let mark = other
                    .query("UPDATE tailwater.objects SET must_rewrite = true WHERE id = $1")
                    .bind(object.id);
                let queue = other.query(include_str!("sql/queue_objects.sql")).bind([object.id]).bind(SECOND);
                Reach::All.ask(&other, other.write_at(|_| [mark, queue])).await?;
            }
        }
        let query = self.query(include_str!("sql/mark_dead.sql")).bind(object.id).bind(object.is_used);
        self.write_at(|_| [query]).await.map(drop)
    }

    async fn is_lent(&self, object: ObjectId) -> Result<bool> {
        for shard in self.all().filter(|_| self.has_shards() && self.is_home()) {
            if Reach::All.ask(&shard, shard.objects(&[object])).await?.is_some_and(|found| !found.is_empty())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn forget_object(&self, object: ObjectId) -> Result<()> {
        let query = self.query("DELETE FROM tailwater.objects WHERE id = $1 AND dead_at IS NOT NULL");
        self.pool().upkeep(query.bind(object)).await.map(drop)
    }

    async fn marker(&self) -> Result<Marker> {
        let sql = "SELECT id, archive.boot, hold_until, run.now, run.boot FROM tailwater.archive, tailwater.run WHERE one";
        objects::marker(only(&self.pool().fetch(self.query(sql)).await?)?)
    }

    async fn save_marker(&self, boot: i64, hold_until: Micros) -> Result<Micros> {
        let sql = "UPDATE tailwater.archive SET boot = $1, hold_until = greatest(hold_until, $2) WHERE one AND $3 RETURNING hold_until";
        let query = self.query(sql).bind(boot).bind(hold_until);
        self.write_at(|at| [query.bind(at.boot == boot)]).await?.pop().ok_or(StoreError::Outdated)
    }
}
