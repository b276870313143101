//! The queue of background work.

use async_trait::async_trait;
use sqlx::SqliteExecutor;

use super::shared::{Sqlite, json_list, now};
use crate::{
    model::{Micros, Task, Work},
    store::{Claim, Queue, Result},
};

fn keys(entries: &[Work]) -> String {
    json_list(entries.iter().map(|entry| (entry.id, entry.task as i64, entry.due_at)))
}

pub(super) async fn schedule(connection: impl SqliteExecutor<'_>, entries: &[Work]) -> Result<()> {
    let sql = "INSERT INTO work (id, task, due_at) SELECT value ->> 0, value ->> 1, value ->> 2 FROM jsonb_each($1) WHERE true
               ON CONFLICT DO UPDATE SET lease = 0 WHERE lease <> 0";
    sqlx::query(sql).bind(keys(entries)).execute(connection).await?;
    Ok(())
}

#[async_trait]
impl Queue for Sqlite {
    async fn claim(&self, task: Task, rules: i64, limit: usize, lease: Micros) -> Result<Claim> {
        let query = sqlx::query(include_str!("sql/claim_work.sql")).bind(task as i64).bind(rules);
        let now = now();
        Claim::from_rows(
            task,
            &query.bind(limit as i64).bind(now + lease).bind(now).fetch_all(&self.writer).await?,
        )
    }

    async fn schedule(&self, entries: &[Work]) -> Result<()> {
        schedule(&self.writer, entries).await
    }

    async fn finish(&self, claim: &Claim) -> Result<()> {
        let sql = "DELETE FROM work
                   WHERE (id, task, due_at) IN (SELECT value ->> 0, value ->> 1, value ->> 2 FROM jsonb_each($1)) AND lease = $2";
        sqlx::query(sql).bind(keys(&claim.entries)).bind(claim.until).execute(&self.writer).await?;
        Ok(())
    }

    async fn adopt_rules(&self, rules: i64, turn: Micros) -> Result<bool> {
        let query = sqlx::query(
            "UPDATE sweep SET rules = $1, since = $3, after = 0 WHERE rules <> $1 AND abs($3 - since) >= $2",
        );
        Ok(query.bind(rules).bind(turn).bind(now()).execute(&self.writer).await?.rows_affected() > 0)
    }

    async fn sweep(&self, limit: usize) -> Result<bool> {
        let query = sqlx::query(include_str!("sql/sweep.sql")).bind(limit as i64).bind(now());
        Ok(!self.atomically(query).await?.is_empty())
    }
}
