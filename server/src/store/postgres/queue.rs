//! The queue of background work.

use async_trait::async_trait;

use super::{pool::Query, shard::PgShard, statements::bind_columns};
use crate::{
    model::{Micros, Task, Work},
    store::{Claim, Queue, Result},
};

/// Binds the keys of these entries as the first three parameters.
fn about<'q>(entries: &[Work], query: Query<'q>) -> Query<'q> {
    bind_columns!(query, entries.iter(), |it| Some(it.id), |it| Some(it.task as i64), |it| Some(it.due_at))
}

#[async_trait]
impl Queue for PgShard {
    async fn claim(&self, task: Task, rules: i64, limit: usize, lease: Micros) -> Result<Claim> {
        let query = self.query(include_str!("sql/claim_work.sql")).bind(task as i64).bind(rules);
        let query = query.bind(limit as i64).bind(lease).bind(self.queue_start().tasks[task as usize]);
        Claim::from_rows(task, &self.pool().upkeep(query).await?)
    }

    async fn schedule(&self, entries: &[Work]) -> Result<()> {
        self.pool().upkeep(about(entries, self.query(include_str!("sql/schedule_work.sql")))).await.map(drop)
    }

    async fn finish(&self, claim: &Claim) -> Result<()> {
        self.pool()
            .upkeep(about(&claim.entries, self.query(include_str!("sql/finish_work.sql"))).bind(claim.until))
            .await
            .map(drop)
    }

    async fn adopt_rules(&self, rules: i64, turn: Micros) -> Result<bool> {
        let sql = "UPDATE tailwater.sweep SET rules = $1, since = tailwater.micros(now()), after = 0
                   WHERE one AND rules <> $1 AND abs(tailwater.micros(now()) - since) >= $2 RETURNING 1";
        Ok(!self.pool().upkeep(self.query(sql).bind(rules).bind(turn)).await?.is_empty())
    }

    async fn sweep(&self, limit: usize) -> Result<bool> {
        Ok(!self
            .pool()
            .upkeep(self.query(include_str!("sql/sweep.sql")).bind(limit as i64))
            .await?
            .is_empty())
    }
}
