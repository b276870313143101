//! The database's record of the objects in the bucket.

use std::ops::Range;

use async_trait::async_trait;

use super::{columns::Fields, error::Result};
use crate::model::{Marker, Micros, Moment, Object, ObjectId, Segment};

/// What is said to be durable is as safe as the database is set to make it, and so is all that was committed before.
#[async_trait]
pub trait Objects {
    /// Durable. Also queues the object for when its upload must have ended.
    async fn record_upload(&self, object: ObjectId, bytes: i64) -> Result<()>;

    /// Points each segment at the range of the object beside it, unless it has changed or moved since it was read.
    /// If one has, the object is to be rewritten. Does nothing if the object has been used before, or marked dead.
    async fn point_at(&self, object: ObjectId, frames: &[(Segment, Range<i64>)]) -> Result<()>;

    async fn objects(&self, ids: &[ObjectId]) -> Result<Vec<Object>>;

    /// The first `limit` past `after`, in order.
    async fn object_ids(&self, after: ObjectId, limit: usize) -> Result<Vec<ObjectId>>;

    async fn has_archived_segments(&self) -> Result<bool>;

    async fn segments_in(&self, object: ObjectId) -> Result<Vec<Segment>>;

    /// Durable. Does nothing if the object has been used since it was read.
    async fn mark_dead(&self, object: &Object) -> Result<()>;

    /// Whether a shard still [borrows](Object::is_borrowed) it.
    async fn is_lent(&self, _object: ObjectId) -> Result<bool> {
        Ok(false)
    }

    async fn forget_object(&self, object: ObjectId) -> Result<()>;

    async fn marker(&self) -> Result<Marker>;

    /// Durable. Never shortens the hold, and returns when it ends. Fails if the database's boot is no longer `boot`.
    async fn save_marker(&self, boot: i64, hold_until: Micros) -> Result<Micros>;
}

/// From the columns of `objects`, and then the live bytes.
pub(super) fn object(row: &impl Fields) -> Result<Object> {
    Ok(Object {
        id: row.int(0)?,
        bytes: row.int(1)?,
        created_at: row.int(2)?,
        boot: row.int(3)?,
        is_used: row.flag(4)?,
        dead_at: row.maybe_int(5)?,
        must_rewrite: row.flag(6)?,
        live_bytes: row.maybe_int(7)?.unwrap_or(0),
    })
}

/// From `id, boot, hold_until`, and then the present time and boot.
pub(super) fn marker(row: &impl Fields) -> Result<Marker> {
    let moment = Moment { now: row.int(3)?, boot: row.int(4)? };
    Ok(Marker { database: row.int(0)?, written: row.maybe_int(1)?, held_until: row.int(2)?, moment })
}
