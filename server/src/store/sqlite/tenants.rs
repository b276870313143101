//! Erasure. The statements follow those for PostgreSQL, which explain them.

use std::ops::Range;

use async_trait::async_trait;
use sqlx::{query::Query, sqlite::SqliteArguments};

use super::shared::{Sqlite, json_list, now};
use crate::{
    model::{Prefix, StreamId, StreamPath},
    store::{Erasure, Forks, Garbage, Leftovers, Result, Tenants, columns::Fields, tenants},
};

/// A statement whose first two parameters are the ends of the prefix's range.
fn about<'q>(prefix: &Prefix, sql: &'static str) -> Query<'q, sqlx::Sqlite, SqliteArguments> {
    let Range { start, end } = prefix.range();
    sqlx::query(sql).bind(start).bind(end)
}

#[async_trait]
impl Tenants for Sqlite {
    async fn begin_erasure(&self, prefix: &Prefix, with_forks: bool) -> Result<()> {
        let query = sqlx::query(include_str!("sql/begin_erasure.sql")).bind(prefix.as_str()).bind(with_forks);
        self.atomically(query.bind(crate::random::number() as i64).bind(now())).await.map(drop)
    }

    async fn erasures(&self, ids: &[i64]) -> Result<Vec<Erasure>> {
        let query = sqlx::query("SELECT * FROM erasures WHERE id IN (SELECT value FROM json_each($1))");
        self.rows(query.bind(json_list(ids.iter())), tenants::erasure).await
    }

    async fn streams_to_erase(&self, erasure: &Erasure, limit: usize) -> Result<Vec<(StreamId, StreamPath)>> {
        let query = sqlx::query(
            "SELECT id, path FROM streams
             WHERE path >= $1 AND path < $2 AND created_at <= $3 AND (forks = 0 OR deadline IS NOT 0) ORDER BY path LIMIT $4",
        );
        let query = query.bind(&erasure.resume_at).bind(erasure.prefix.range().end);
        self.rows(query.bind(erasure.requested_at).bind(limit as i64), tenants::stream).await
    }

    async fn advance_erasure(&self, erasure: &Erasure, resume_at: Option<&str>) -> Result<()> {
        let query = sqlx::query(match resume_at {
            Some(_) => "UPDATE erasures SET resume_at = $3 WHERE id = $1 AND requested_at = $2",
            None => "DELETE FROM erasures WHERE id = $1 AND requested_at = $2",
        });
        query.bind(erasure.id).bind(erasure.requested_at).bind(resume_at).execute(&self.writer).await?;
        Ok(())
    }

    async fn forks_outside(&self, prefix: &Prefix, erasure: Option<&Erasure>, limit: usize) -> Result<Forks> {
        let query = about(prefix, include_str!("sql/forks_outside.sql"))
            .bind(Erasure::cutoff(erasure, 0))
            .bind(limit as i64);
        tenants::forks(&query.fetch_all(&self.readers).await?)
    }

    async fn leftovers(&self, prefix: &Prefix, erasure: Option<&Erasure>) -> Result<Leftovers> {
        let sql = "SELECT EXISTS (SELECT 1 FROM erasures WHERE prefix = $1),
                          (SELECT count(DISTINCT stream_id) FROM garbage
                           WHERE due_at <= $4 AND path >= $1 AND path < $2 AND created_at <= $3),
                          (SELECT count(DISTINCT object_id) FROM remains WHERE path >= $1 AND path < $2)";
        let query = about(prefix, sql).bind(Erasure::cutoff(erasure, 0)).bind(now() + 2 * Garbage::LEASE);
        let row = query.fetch_one(&self.readers).await?;
        Ok(Leftovers { is_being_erased: row.flag(0)?, freeing: row.int(1)?, objects: row.int(2)? })
    }

    async fn rewrite_objects(&self, prefix: &Prefix) -> Result<()> {
        self.atomically(about(prefix, include_str!("sql/rewrite_objects.sql")).bind(now())).await.map(drop)
    }
}
