//! Subscriptions. Every call is one statement, and a save is a compare-and-swap on the version.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use async_trait::async_trait;
use sqlx::postgres::{PgBindIterExt, PgRow};

use super::{
    pool::{Borrower, only},
    shards::links,
    shared::Postgres,
    statements::array,
};
use crate::{
    model::{
        Micros, StreamPath,
        subscription::{KeyChange, Name, Revision, StoredKey, Subscription, SubscriptionId},
    },
    store::{
        Result, Shard,
        columns::Fields,
        subscriptions::{self as rows, AFTER_SUBSCRIPTION, Patterns, StoredLink, Subscriptions},
    },
};

fn timed(row: &PgRow) -> Result<(Subscription, Micros)> {
    Ok((rows::subscription(row)?, row.int(AFTER_SUBSCRIPTION)?))
}

#[async_trait]
impl Subscriptions for Postgres {
    async fn now(&self) -> Result<Micros> {
        only(&self.pool.fetch(sqlx::query("SELECT tailwater.micros(now())")).await?)?.int(0)
    }

    async fn subscription(&self, name: &Name) -> Result<Option<(Subscription, Micros)>> {
        Ok(self
            .pool
            .rows(
                sqlx::query(
                    "SELECT id, version, due_at, state, name, spec, tailwater.micros(now())
             FROM tailwater.subscriptions WHERE name = $1",
                )
                .bind(name.as_str()),
                timed,
            )
            .await?
            .pop())
    }

    async fn subscriptions(&self, ids: &[SubscriptionId]) -> Result<Vec<(Subscription, Micros)>> {
        self.pool
            .rows(
                sqlx::query(
                    "SELECT id, version, due_at, state, name, spec, tailwater.micros(now())
             FROM tailwater.subscriptions WHERE id = ANY($1)",
                )
                .bind(ids),
                timed,
            )
            .await
    }

    async fn due_subscriptions(&self, limit: usize) -> Result<Vec<SubscriptionId>> {
        let sql = "SELECT id FROM tailwater.subscriptions WHERE due_at BETWEEN $1 AND tailwater.micros(now())
                   ORDER BY due_at LIMIT $2";
        self.pool
            .rows(sqlx::query(sql).bind(self.home.queue_start().time).bind(limit as i64), |row| row.int(0))
            .await
    }

    async fn subscriptions_after(&self, name: &str, limit: usize) -> Result<Vec<Subscription>> {
        let sql = "SELECT id, version, due_at, state, name, spec FROM tailwater.subscriptions
                   WHERE name > $1 ORDER BY name LIMIT $2";
        self.pool.rows(sqlx::query(sql).bind(name).bind(limit as i64), rows::subscription).await
    }

    async fn count_subscriptions(&self, limit: usize) -> Result<usize> {
        let sql = "SELECT count(*) FROM (SELECT FROM tailwater.subscriptions ORDER BY id LIMIT $1) AS first";
        Ok(only(&self.pool.fetch(sqlx::query(sql).bind(limit as i64)).await?)?.int(0)? as usize)
    }

    async fn patterns(&self, starts: &[&str]) -> Result<Patterns> {
        rows::patterns(&self.pool.fetch(sqlx::query(include_str!("sql/patterns.sql")).bind(starts)).await?)
    }

    async fn links(
        &self,
        named: &[(SubscriptionId, StreamPath)],
        listed: &[SubscriptionId],
        each: usize,
    ) -> Result<Vec<StoredLink>> {
        let query = sqlx::query(include_str!("sql/links.sql"));
        let query = query.bind(named.iter().map(|(id, _)| *id).bind_iter());
        let query = query.bind(named.iter().map(|(_, path)| path.as_str()).bind_iter());
        let stalled = array(self.home.all().filter(Shard::is_stalled).map(|shard| Some(shard.index as i64)));
        let query = query.bind(listed).bind(each as i64).bind(stalled);
        self.pool.rows(query.bind(self.home.database.sharding.count() as i64), rows::link).await
    }

    async fn links_to(&self, paths: &[StreamPath], limit: usize) -> Result<Vec<StoredLink>> {
        let sql = "SELECT subscription_id, path, pending_since, stream_id, explicit, acked
                   FROM tailwater.links WHERE path = ANY($1) LIMIT $2";
        let query = sqlx::query(sql).bind(paths.iter().map(StreamPath::as_str).bind_iter());
        self.pool.rows(query.bind(limit as i64), rows::link).await
    }

    async fn linked_paths(&self, id: SubscriptionId, from: &str, limit: usize) -> Result<Vec<StreamPath>> {
        let query = sqlx::query(
            "SELECT path FROM tailwater.links WHERE subscription_id = $1 AND path >= $2 ORDER BY path LIMIT $3",
        );
        self.pool.rows(query.bind(id).bind(from).bind(limit as i64), rows::path).await
    }

    async fn explicit_paths(&self, id: SubscriptionId) -> Result<Vec<StreamPath>> {
        let query = sqlx::query("SELECT path FROM tailwater.links WHERE subscription_id = $1 AND explicit");
        self.pool.rows(query.bind(id), rows::path).await
    }

    async fn revise(&self, revisions: &[Revision]) -> Result<Vec<SubscriptionId>> {
        let (subscriptions, links) = rows::encode(revisions);
        let query = sqlx::query(include_str!("sql/revise_subscriptions.sql"))
            .bind(self.pool.writer_id())
            .bind(subscriptions)
            .bind(links);
        let saved = self.home.write(query).await?;
        if saved.len() < revisions.len() {
            // The row may be held by a node that froze between its statement and the commit.
            self.pool.was_blocked.store(true, Relaxed);
        }
        Ok(saved)
    }

    async fn wait_until_safe(&self) -> Result<()> {
        self.home.wait_until_safe(Borrower::Reader).await
    }

    async fn delete_subscription(&self, id: SubscriptionId) -> Result<()> {
        let query = sqlx::query(include_str!("sql/delete_subscription.sql"));
        self.home.write(query.bind(self.pool.writer_id()).bind(id)).await.map(drop)
    }

    async fn free_links(&self, range: Range<&str>, limit: usize) -> Result<usize> {
        let gone = match self.home.has_shards() {
            true => Some(links::to_gone_streams(&self.home, range.clone(), limit).await?),
            false => None,
        };
        let query = sqlx::query(include_str!("sql/free_links.sql"));
        let query = query.bind(range.start).bind(range.end).bind(limit as i64).bind(gone);
        Ok(only(&self.pool.upkeep(query).await?)?.int(0)? as usize)
    }

    async fn signing_keys(&self) -> Result<Vec<StoredKey>> {
        let query =
            sqlx::query("SELECT number, signs_from, seed FROM tailwater.signing_keys ORDER BY number");
        self.pool.rows(query, rows::signing_key).await
    }

    async fn add_signing_key(&self, change: &KeyChange) -> Result<()> {
        let query = sqlx::query(include_str!("sql/add_signing_key.sql"));
        let query = query.bind(self.pool.writer_id()).bind(change.key.number).bind(change.key.signs_from);
        self.home.write(query.bind(&change.key.seed[..]).bind(change.keep_from)).await.map(drop)
    }

    async fn reseal_signing_key(&self, key: &StoredKey, seed: &[u8]) -> Result<()> {
        let query =
            sqlx::query("UPDATE tailwater.signing_keys SET seed = $3 WHERE number = $1 AND seed = $2");
        self.pool.upkeep(query.bind(key.number).bind(&key.seed).bind(seed)).await.map(drop)
    }
}
