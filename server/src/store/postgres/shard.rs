//! A schema that has the tables of streams: where it is, and how its statements are written.
//!
//! Without shards that is `tailwater`, the home schema. Shard 3 is the schema `tailwater_3`, and gets the same statements
//! with that name put in. So no statement can touch two shards.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, postgres::PgRow};
use tokio::time::Instant;

use super::{
    pool::{Borrower, Checkout, Pool, Query, only},
    shards::{Worker, in_shard},
    shared::Database,
};
use crate::{
    model::Moment,
    store::{Reach, Result, StoreError, columns::Fields},
};

#[derive(Clone)]
pub(super) struct PgShard {
    pub database: Arc<Database>,
    /// The shard's number. The home schema comes after the last shard.
    pub index: usize,
}

impl PgShard {
    pub fn is_home(&self) -> bool {
        self.index + 1 == self.database.queue_starts.len()
    }

    pub fn has_shards(&self) -> bool {
        self.database.workers.is_some()
    }

    pub fn sibling(&self, index: usize) -> Self {
        Self { database: self.database.clone(), index }
    }

    pub fn home(&self) -> Self {
        self.sibling(self.database.queue_starts.len() - 1)
    }

    /// The schemas that hold streams.
    pub fn all(&self) -> impl Iterator<Item = Self> + '_ {
        self.database.sharding.all().map(|index| self.sibling(index))
    }

    pub fn all_with_home(&self) -> impl Iterator<Item = Self> + '_ {
        (0..self.database.queue_starts.len()).map(|index| self.sibling(index))
    }

    /// `None` for the home schema.
    pub fn worker(&self) -> Option<Arc<Worker>> {
        self.database.workers.as_ref()?.of(self.index)
    }

    pub fn pool(&self) -> Arc<Pool> {
        self.worker().map_or_else(|| self.database.pool.clone(), |worker| worker.pool.clone())
    }

    pub fn query<'q>(&self, sql: &'static str) -> Query<'q> {
        match self.is_home() {
            true => sqlx::query(sql),
            false => sqlx::query(AssertSqlSafe(in_shard(sql, self.index))),
        }
    }

    /// For work that goes through many shards, and should not wait for one whose worker is known not to answer.
    pub async fn fetch_failing_fast(&self, query: Query<'_>) -> Result<Vec<PgRow>> {
        Ok(Reach::All.ask(self, self.pool().fetch(query)).await?.unwrap_or_default())
    }

    /// From the columns of the view `run`, which begin at `first`. `direct` is the connection, unless it is to the coordinator.
    ///
    /// Just after a shard has moved, Citus would pass statements on to its new worker. A write must not go that way, since
    /// its commit would not have the settings that make it safe.
    pub fn moment(direct: Option<&Checkout>, row: &PgRow, first: usize) -> Result<Moment> {
        let started_at = row.int(first + 3)?;
        match direct.is_none_or(|checkout| checkout.may_be_on(started_at)) {
            true => Ok(Moment { now: row.int(first)?, boot: row.int(first + 1)? }),
            false => Err(StoreError::Unavailable("the shard has moved to another worker".into())),
        }
    }

    /// Begins a transaction on the server that has the shard, and keeps the shard there. `settings` are as for [`Pool::begin`].
    pub async fn begin(&self, borrower: Borrower, settings: &str) -> Result<(Checkout, Moment)> {
        let mut checkout = self.pool().begin(borrower, settings).await?;
        match self.query("SELECT * FROM tailwater.pinned_run()").fetch_all(checkout.connection()).await {
            Ok(rows) => match only(&rows).and_then(|row| Self::moment(Some(&checkout), row, 0)) {
                Ok(moment) => Ok((checkout, moment)),
                Err(error) => checkout.end("ROLLBACK").await.and(Err(error)),
            },
            Err(error) => Err(checkout.fail(error).await),
        }
    }

    /// A connection for a statement that calls `tailwater.begin_write`.
    pub async fn for_a_write(&self, borrower: Borrower) -> Result<Checkout> {
        match self.is_home() {
            true => self.pool().for_statements(borrower).await,
            false => Ok(self.begin(borrower, "").await?.0),
        }
    }

    /// Runs a statement of the home schema that calls `tailwater.begin_write`. Returns a number for each thing that it saved.
    pub async fn write(&self, query: Query<'_>) -> Result<Vec<i64>> {
        let sent_at = Instant::now();
        let saved = self.pool().rows(query, |row| row.int(0)).await?;
        self.check_commit(Borrower::Reader, sent_at).await?;
        Ok(saved)
    }

    /// The same for statements that do not call it, and that are made once the moment is known. Returns the numbers of the last.
    pub async fn write_at<'q, const N: usize>(
        &self,
        queries: impl FnOnce(Moment) -> [Query<'q>; N],
    ) -> Result<Vec<i64>> {
        let (mut checkout, moment) = self.begin(Borrower::Reader, "").await?;
        let begin_write = self.query("SELECT tailwater.begin_write($1, true)").bind(self.pool().writer_id());
        let saved = async {
            begin_write.execute(checkout.connection()).await?;
            let mut rows = Vec::new();
            for query in queries(moment) {
                rows = query.fetch_all(checkout.connection()).await?;
            }
            Ok(rows)
        };
        let (saved, sent_at) = (saved.await, Instant::now());
        let saved = checkout.finish(saved).await?;
        self.check_commit(Borrower::Reader, sent_at).await?;
        saved.iter().map(|row| row.int(0)).collect()
    }
}
