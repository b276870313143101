//! The outbox's statements. The functions that fill it are in the first migration.

use async_trait::async_trait;
use sqlx::postgres::{PgBindIterExt, PgRow};

use super::{
    pool::{Query, only},
    shared::Postgres,
    statements::array,
};
use crate::{
    model::Delivered,
    store::{Outbox, PublishLimits, Published, Result, Waiting, columns::Fields},
};

/// What `tailwater.outbox_front` last returned, which it is given again. Any earlier result would also do.
#[derive(Clone)]
pub(super) struct Front {
    pub boot: Option<i64>,
    /// Digits, colons and commas.
    pub snapshot: String,
    pub first: Option<i64>,
}

impl Default for Front {
    fn default() -> Self {
        Self { boot: None, snapshot: "1:1:".into(), first: None }
    }
}

impl Front {
    /// From the three columns that begin at `index`.
    pub fn from_row(row: &PgRow, index: usize) -> Result<Self> {
        let (boot, snapshot) = (row.maybe_int(index)?, row.text(index + 1)?.into());
        Ok(Self { boot, snapshot, first: row.maybe_int(index + 2)? })
    }

    pub fn literals(&self) -> [String; 3] {
        let number = |number: Option<i64>| number.map_or("NULL".into(), |number| format!("'{number}'"));
        [number(self.boot), format!("'{}'", self.snapshot), number(self.first)]
    }
}

pub(super) fn remove(messages: &[Delivered]) -> Query<'_> {
    sqlx::query(include_str!("sql/remove_messages.sql"))
        .bind(messages.iter().map(|message| message.id).bind_iter())
        .bind(messages.iter().map(|message| message.failure.as_deref()).bind_iter())
}

#[async_trait]
impl Outbox for Postgres {
    async fn set_limits(&self, limits: PublishLimits) -> Result<()> {
        let query = sqlx::query(
            "UPDATE tailwater.outbox_limits SET max_append_bytes = $1, max_path_bytes = $2, max_header_bytes = $3
             WHERE one AND (max_append_bytes, max_path_bytes, max_header_bytes) <> ($1, $2, $3)",
        );
        let query = query.bind(limits.message_bytes as i64).bind(limits.path_bytes as i64);
        self.pool.upkeep(query.bind(limits.content_type_bytes as i64)).await.map(drop)
    }

    async fn woken(&self) {
        self.hints.published.notified().await;
    }

    async fn waiting(
        &self,
        except: &[&str],
        except_shards: &[usize],
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Waiting> {
        let database = &self.home.database;
        let Front { boot, snapshot, first } = database.outbox_front.lock().clone();
        let shards = array(except_shards.iter().map(|shard| Some(*shard as i64)));
        let query =
            sqlx::query(include_str!("sql/waiting_messages.sql")).bind(boot).bind(snapshot).bind(first);
        let query = query.bind(except).bind(max_rows as i64).bind(max_bytes as i64);
        let rows = self.pool.fetch(query.bind(shards).bind(database.sharding.count() as i64)).await?;
        *database.outbox_front.lock() = Front::from_row(only(&rows)?, 0)?;
        let mut waiting = Waiting { lag: only(&rows)?.maybe_int(3)?, messages: Vec::new() };
        for row in rows {
            if let Some(id) = row.maybe_int(4)? {
                let (path, content_type) = (row.text(5)?.into(), row.text(6)?.into());
                waiting.messages.push(Published { id, path, content_type, data: row.blob(7)?.to_vec() });
            }
        }
        Ok(waiting)
    }

    async fn fail(&self, messages: &[Delivered]) -> Result<Vec<Delivered>> {
        let moved =
            |row: &PgRow| Ok(Delivered { id: row.int(0)?, failure: row.maybe_text(1)?.map(String::from) });
        self.pool.rows(remove(messages), moved).await
    }
}
