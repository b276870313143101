//! Erasure. Its record is in the home schema, and its streams are in any shard.

use std::ops::Range;

use async_trait::async_trait;
use sqlx::{Row, postgres::PgRow};

use super::{
    outbox::Front,
    pool::{Query, only},
    shards::forks,
    shared::Postgres,
};
use crate::{
    model::{Micros, Prefix, StreamId, StreamPath},
    store::{Erasure, Forks, Garbage, Leftovers, Reach, Result, Tenants, columns::Fields, tenants},
};

/// Binds the ends of the prefix's range as the first two parameters.
fn about<'q>(prefix: &Prefix, query: Query<'q>) -> Query<'q> {
    let Range { start, end } = prefix.range();
    query.bind(start).bind(end)
}

impl Postgres {
    async fn record_erasure(
        &self,
        prefix: &Prefix,
        with_forks: bool,
        cutoffs: Option<Vec<Micros>>,
    ) -> Result<()> {
        let Front { boot, snapshot, first } = self.home.database.outbox_front.lock().clone();
        let query = about(prefix, sqlx::query(include_str!("sql/begin_erasure.sql"))).bind(with_forks);
        let query = query.bind(crate::random::number() as i64).bind(self.pool.writer_id());
        self.home.write(query.bind(boot).bind(snapshot).bind(first).bind(cutoffs)).await.map(drop)
    }

    async fn clocks_of_shards(&self) -> Result<Vec<Micros>> {
        let mut times = Vec::new();
        for shard in self.home.all() {
            let rows = shard.fetch_failing_fast(shard.query("SELECT now FROM tailwater.run")).await?;
            times.push(only(&rows)?.int(0)?);
        }
        Ok(times)
    }
}

#[async_trait]
impl Tenants for Postgres {
    async fn begin_erasure(&self, prefix: &Prefix, with_forks: bool) -> Result<()> {
        if !self.home.has_shards() {
            return self.record_erasure(prefix, with_forks, None).await;
        }
        // Twice, since the times that count must be from after the outbox has been cleared.
        for _ in 0..2 {
            self.record_erasure(prefix, with_forks, Some(self.clocks_of_shards().await?)).await?;
        }
        Ok(())
    }

    async fn erasures(&self, ids: &[i64]) -> Result<Vec<Erasure>> {
        let query = sqlx::query("SELECT * FROM tailwater.erasures WHERE id = ANY ($1)");
        let erasure = |row: &PgRow| {
            Ok(Erasure {
                cutoffs: row.try_get::<Option<_>, _>(5)?.unwrap_or_default(),
                ..tenants::erasure(row)?
            })
        };
        self.pool.rows(query.bind(ids), erasure).await
    }

    async fn streams_to_erase(&self, erasure: &Erasure, limit: usize) -> Result<Vec<(StreamId, StreamPath)>> {
        let mut first = Vec::new();
        for shard in self.home.all() {
            let query = shard.query(include_str!("sql/streams_to_erase.sql"));
            let query = query.bind(&erasure.resume_at).bind(erasure.prefix.range().end);
            let query = query.bind(Erasure::cutoff(Some(erasure), shard.index)).bind(limit as i64);
            for row in shard.fetch_failing_fast(query).await? {
                first.push(tenants::stream(&row)?);
            }
            first.sort_by(|(_, a), (_, b)| a.cmp(b));
            first.truncate(limit);
        }
        Ok(first)
    }

    async fn advance_erasure(&self, erasure: &Erasure, resume_at: Option<&str>) -> Result<()> {
        let query = sqlx::query(match resume_at {
            Some(_) => "UPDATE tailwater.erasures SET resume_at = $3 WHERE id = $1 AND requested_at = $2",
            None => "DELETE FROM tailwater.erasures WHERE id = $1 AND requested_at = $2",
        });
        self.pool.upkeep(query.bind(erasure.id).bind(erasure.requested_at).bind(resume_at)).await.map(drop)
    }

    async fn forks_outside(&self, prefix: &Prefix, erasure: Option<&Erasure>, limit: usize) -> Result<Forks> {
        if self.home.has_shards() {
            return forks::outside(&self.home, prefix, erasure, limit).await;
        }
        let query = about(prefix, sqlx::query(include_str!("sql/forks_outside.sql")));
        tenants::forks(&self.pool.fetch(query.bind(Erasure::cutoff(erasure, 0)).bind(limit as i64)).await?)
    }

    async fn erase_failures(&self, erasure: &Erasure, limit: usize) -> Result<usize> {
        let query = about(&erasure.prefix, sqlx::query(include_str!("sql/erase_failures.sql")));
        let rows = self.pool.upkeep(query.bind(erasure.requested_at).bind(limit as i64)).await?;
        Ok(only(&rows)?.int(0)? as usize)
    }

    async fn leftovers(&self, prefix: &Prefix, erasure: Option<&Erasure>) -> Result<Leftovers> {
        let query = sqlx::query("SELECT FROM tailwater.erasures WHERE prefix = $1").bind(prefix.as_str());
        let is_being_erased = !self.pool.fetch(query).await?.is_empty();
        let mut leftovers = Leftovers { is_being_erased, freeing: 0, objects: 0 };
        for shard in self.home.all_with_home() {
            let query = about(prefix, shard.query(include_str!("sql/leftovers.sql")));
            let query = query.bind(Erasure::cutoff(erasure, shard.index)).bind(Garbage::LEASE);
            let rows = shard.fetch_failing_fast(query).await?;
            leftovers.freeing += only(&rows)?.int(0)?;
            leftovers.objects += only(&rows)?.int(1)?;
        }
        Ok(leftovers)
    }

    async fn rewrite_objects(&self, prefix: &Prefix) -> Result<()> {
        for shard in self.home.all_with_home() {
            let query = about(prefix, shard.query(include_str!("sql/rewrite_objects.sql")));
            Reach::All.ask(&shard, shard.run_and_queue(query)).await?;
        }
        Ok(())
    }
}
