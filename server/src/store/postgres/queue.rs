//! The queue of background work.

use async_trait::async_trait;

use super::{
    pool::{Borrower, NO_FLUSH, Query},
    shard::PgShard,
    statements::bind_columns,
};
use crate::{
    model::{Micros, Task, Work},
    store::{Claim, Queue, Result, columns::Fields},
};

/// Binds the keys of these entries as the first three parameters.
fn about<'q>(entries: &[Work], query: Query<'q>) -> Query<'q> {
    bind_columns!(query, entries.iter(), |it| Some(it.id), |it| Some(it.task as i64), |it| Some(it.due_at))
}

impl PgShard {
    /// Runs a statement of background work whose rows are entries for the queue, and adds those in the same transaction.
    /// Returns whether it had any row.
    pub(super) async fn run_and_queue(&self, query: Query<'_>) -> Result<bool> {
        let mut checkout = self.pool().begin(Borrower::Reader, NO_FLUSH).await?;
        let done = async {
            let rows = query.fetch_all(checkout.connection()).await?;
            let column = |index| Vec::from_iter(rows.iter().filter_map(|row| row.int(index).ok()));
            let [ids, tasks, times] = [0, 1, 2].map(column);
            if !ids.is_empty() {
                let schedule =
                    self.query(include_str!("sql/schedule_work.sql")).bind(ids).bind(tasks).bind(times);
                schedule.execute(checkout.connection()).await?;
            }
            Ok(!rows.is_empty())
        };
        let done = done.await;
        checkout.finish(done).await
    }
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
        self.run_and_queue(self.query(include_str!("sql/sweep.sql")).bind(limit as i64)).await
    }
}
