//! Usage and erasure.

use std::ops::Range;

use async_trait::async_trait;
use sqlx::postgres::PgBindIterExt;

use super::{
    outbox::Front,
    pool::{Query, only},
    shared::Postgres,
};
use crate::{
    model::{Micros, Prefix, StreamId, StreamPath, Usage},
    store::{Erasure, Forks, Garbage, Leftovers, Result, Tenants, columns::Fields, tenants},
};

/// A statement whose first two parameters are the ends of the prefix's range.
fn about<'q>(prefix: &Prefix, sql: &'static str) -> Query<'q> {
    let Range { start, end } = prefix.range();
    sqlx::query(sql).bind(start).bind(end)
}

#[async_trait]
impl Tenants for Postgres {
    async fn usage(&self, ranges: &[Range<String>]) -> Result<Usage> {
        let query = sqlx::query(include_str!("sql/usage.sql"))
            .bind(ranges.iter().map(|range| range.start.as_str()).bind_iter())
            .bind(ranges.iter().map(|range| range.end.as_str()).bind_iter());
        tenants::usage(only(&self.pool.fetch(query).await?)?)
    }

    async fn begin_erasure(&self, prefix: &Prefix, with_forks: bool) -> Result<()> {
        let Front { boot, snapshot, first } = self.outbox.front();
        let query = about(prefix, include_str!("sql/begin_erasure.sql")).bind(with_forks);
        let query = query.bind(crate::random::number() as i64).bind(self.pool.writer_id());
        self.write(query.bind(boot).bind(snapshot).bind(first)).await.map(drop)
    }

    async fn erasures(&self, ids: &[i64]) -> Result<Vec<Erasure>> {
        let query = sqlx::query("SELECT * FROM tailwater.erasures WHERE id = ANY ($1)");
        self.pool.rows(query.bind(ids), tenants::erasure).await
    }

    async fn streams_to_erase(&self, erasure: &Erasure, limit: usize) -> Result<Vec<(StreamId, StreamPath)>> {
        let query = sqlx::query(include_str!("sql/streams_to_erase.sql"));
        let query = query.bind(&erasure.resume_at).bind(erasure.prefix.range().end);
        self.pool.rows(query.bind(erasure.requested_at).bind(limit as i64), tenants::stream).await
    }

    async fn advance_erasure(&self, erasure: &Erasure, resume_at: Option<&str>) -> Result<()> {
        let query = sqlx::query(match resume_at {
            Some(_) => "UPDATE tailwater.erasures SET resume_at = $3 WHERE id = $1 AND requested_at = $2",
            None => "DELETE FROM tailwater.erasures WHERE id = $1 AND requested_at = $2",
        });
        self.pool.upkeep(query.bind(erasure.id).bind(erasure.requested_at).bind(resume_at)).await.map(drop)
    }

    async fn forks_outside(&self, prefix: &Prefix, created_by: Micros, limit: usize) -> Result<Forks> {
        let query = about(prefix, include_str!("sql/forks_outside.sql")).bind(created_by).bind(limit as i64);
        tenants::forks(&self.pool.fetch(query).await?)
    }

    async fn erase_failures(&self, erasure: &Erasure, limit: usize) -> Result<usize> {
        let query = about(&erasure.prefix, include_str!("sql/erase_failures.sql"));
        let rows = self.pool.upkeep(query.bind(erasure.requested_at).bind(limit as i64)).await?;
        Ok(only(&rows)?.int(0)? as usize)
    }

    async fn leftovers(&self, prefix: &Prefix, created_by: Micros) -> Result<Leftovers> {
        let query = about(prefix, include_str!("sql/leftovers.sql")).bind(created_by).bind(Garbage::LEASE);
        tenants::leftovers(only(&self.pool.fetch(query).await?)?)
    }

    async fn rewrite_objects(&self, prefix: &Prefix) -> Result<()> {
        self.pool.upkeep(about(prefix, include_str!("sql/rewrite_objects.sql"))).await.map(drop)
    }
}
