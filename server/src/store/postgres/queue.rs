//! The queue of background work.

use async_trait::async_trait;

use super::{pool::Query, shared::Postgres, statements::bind_columns};
use crate::{
    model::{Micros, Task, Work},
    store::{Claim, Queue, Result},
};

/// A statement whose first three parameters are the keys of these entries.
fn about<'q>(entries: &[Work], sql: &'static str) -> Query<'q> {
    bind_columns!(sqlx::query(sql), entries.iter(), |it| Some(it.id), |it| Some(it.task as i64), |it| Some(
        it.due_at
    ))
}

#[async_trait]
impl Queue for Postgres {
    async fn claim(&self, task: Task, rules: i64, limit: usize, lease: Micros) -> Result<Claim> {
        let query = sqlx::query(include_str!("sql/claim_work.sql")).bind(task as i64).bind(rules);
        let query = query.bind(limit as i64).bind(lease).bind(self.queue_start.lock().tasks[task as usize]);
        Claim::from_rows(task, &self.pool.upkeep(query).await?)
    }

    async fn schedule(&self, entries: &[Work]) -> Result<()> {
        self.pool.upkeep(about(entries, include_str!("sql/schedule_work.sql"))).await.map(drop)
    }

    async fn finish(&self, claim: &Claim) -> Result<()> {
        self.pool
            .upkeep(about(&claim.entries, include_str!("sql/finish_work.sql")).bind(claim.until))
            .await
            .map(drop)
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
