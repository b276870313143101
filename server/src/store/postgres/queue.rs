//! The queue of background work.

use async_trait::async_trait;

use super::{shared::Postgres, statements::bind_columns};
use crate::{
    model::{Micros, Task, Work},
    store::{Claim, Queue, Result},
};

#[async_trait]
impl Queue for Postgres {
    async fn claim(&self, task: Task, rules: i64, limit: usize, lease: Micros) -> Result<Claim> {
        let query = sqlx::query(include_str!("sql/claim_work.sql")).bind(task as i64).bind(rules);
        let query = query.bind(limit as i64).bind(lease).bind(self.queue_start());
        Claim::from_rows(task, &self.pool.upkeep(query).await?)
    }

    async fn schedule(&self, entries: &[Work]) -> Result<()> {
        let query = bind_columns!(
            sqlx::query(include_str!("sql/schedule_work.sql")),
            entries.iter(),
            |entry| Some(entry.id),
            |entry| Some(entry.task as i64),
            |entry| Some(entry.due_at),
        );
        self.pool.upkeep(query).await.map(drop)
    }

    async fn finish(&self, claim: &Claim) -> Result<()> {
        let Some(first) = claim.entries.first() else { return Ok(()) };
        let query = sqlx::query(include_str!("sql/finish_work.sql"));
        let query = bind_columns!(query, claim.entries.iter(), |entry| Some(entry.id));
        self.pool.upkeep(query.bind(first.task as i64).bind(claim.until)).await.map(drop)
    }

    async fn adopt_rules(&self, rules: i64, turn: Micros) -> Result<bool> {
        let sql = "UPDATE tailwater.sweep SET rules = $1, since = tailwater.micros(now()), after = 0
                   WHERE one AND rules <> $1 AND abs(tailwater.micros(now()) - since) >= $2 RETURNING 1";
        Ok(!self.pool.upkeep(sqlx::query(sql).bind(rules).bind(turn)).await?.is_empty())
    }

    async fn sweep(&self, limit: usize) -> Result<bool> {
        Ok(!self.pool.upkeep(sqlx::query(include_str!("sql/sweep.sql")).bind(limit as i64)).await?.is_empty())
    }
}
