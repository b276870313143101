//! Subscriptions. A save is one short transaction on the writer's connection.

use std::ops::Range;

use async_trait::async_trait;
use serde_json::json;
use sqlx::sqlite::SqliteRow;

use super::shared::{Sqlite, json_list, now};
use crate::{
    model::{
        Micros, StreamPath,
        subscription::{KeyChange, Name, Revision, StoredKey, Subscription, SubscriptionId},
    },
    store::{
        Result,
        columns::Fields,
        subscriptions::{self as rows, Patterns, StoredLink, Subscriptions},
    },
};

fn timed(row: &SqliteRow) -> Result<(Subscription, Micros)> {
    Ok((rows::subscription(row)?, now()))
}

#[async_trait]
impl Subscriptions for Sqlite {
    async fn now(&self) -> Result<Micros> {
        Ok(now())
    }

    async fn subscription(&self, name: &Name) -> Result<Option<(Subscription, Micros)>> {
        let sql = "SELECT id, version, due_at, state, name, spec FROM subscriptions WHERE name = $1";
        Ok(self.rows(sqlx::query(sql).bind(name.as_str()), timed).await?.pop())
    }

    async fn subscriptions(&self, ids: &[SubscriptionId]) -> Result<Vec<(Subscription, Micros)>> {
        let query = sqlx::query(
            "SELECT id, version, due_at, state, name, spec FROM subscriptions WHERE id IN (SELECT value FROM json_each($1))",
        );
        self.rows(query.bind(json_list(ids.iter().copied())), timed).await
    }

    async fn due_subscriptions(&self, limit: usize) -> Result<Vec<SubscriptionId>> {
        let query = sqlx::query("SELECT id FROM subscriptions WHERE due_at <= $1 ORDER BY due_at LIMIT $2");
        self.rows(query.bind(now()).bind(limit as i64), |row| row.int(0)).await
    }

    async fn subscriptions_after(&self, name: &str, limit: usize) -> Result<Vec<Subscription>> {
        let sql = "SELECT id, version, due_at, state, name, spec FROM subscriptions WHERE name > $1 ORDER BY name LIMIT $2";
        self.rows(sqlx::query(sql).bind(name).bind(limit as i64), rows::subscription).await
    }

    async fn count_subscriptions(&self, limit: usize) -> Result<usize> {
        let query = sqlx::query("SELECT count(*) FROM (SELECT 1 FROM subscriptions LIMIT $1)");
        Ok(query.bind(limit as i64).fetch_one(&self.readers).await?.int(0)? as usize)
    }

    async fn patterns(&self, starts: &[&str]) -> Result<Patterns> {
        // `0` is the character after `/`.
        let query = sqlx::query(
            "SELECT pattern, id FROM subscriptions WHERE pattern IN (SELECT value FROM json_each($1))
             UNION ALL SELECT value, NULL FROM json_each($1)
             WHERE EXISTS (SELECT 1 FROM subscriptions WHERE pattern >= value || '/' AND pattern < value || '0')",
        );
        rows::patterns(&query.bind(json_list(starts.iter())).fetch_all(&self.readers).await?)
    }

    async fn links(
        &self,
        named: &[(SubscriptionId, StreamPath)],
        listed: &[SubscriptionId],
        each: usize,
    ) -> Result<Vec<StoredLink>> {
        let query = sqlx::query(
            "SELECT l.* FROM json_each($1) AS named
             CROSS JOIN links l ON l.subscription_id = named.value ->> 0 AND l.path = named.value ->> 1
             UNION ALL SELECT l.* FROM json_each($2) AS listed
             CROSS JOIN links l ON l.subscription_id = listed.value AND l.path IN (
                 SELECT path FROM links WHERE subscription_id = listed.value ORDER BY pending_since LIMIT $3)",
        );
        let query = query.bind(json_list(named.iter().map(|(id, path)| json!([id, path.as_str()]))));
        self.rows(query.bind(json_list(listed.iter().copied())).bind(each as i64), rows::link).await
    }

    async fn links_to(&self, paths: &[StreamPath], limit: usize) -> Result<Vec<StoredLink>> {
        let query = sqlx::query(
            "SELECT subscription_id, path, pending_since, stream_id, explicit, acked
             FROM links WHERE path IN (SELECT value FROM json_each($1)) LIMIT $2",
        );
        self.rows(query.bind(json_list(paths.iter().map(StreamPath::as_str))).bind(limit as i64), rows::link)
            .await
    }

    async fn linked_paths(&self, id: SubscriptionId, from: &str, limit: usize) -> Result<Vec<StreamPath>> {
        let query = sqlx::query(
            "SELECT path FROM links WHERE subscription_id = $1 AND path >= $2 ORDER BY path LIMIT $3",
        );
        self.rows(query.bind(id).bind(from).bind(limit as i64), rows::path).await
    }

    async fn explicit_paths(&self, id: SubscriptionId) -> Result<Vec<StreamPath>> {
        let query = sqlx::query(
            "SELECT path FROM links INDEXED BY links_explicit WHERE subscription_id = $1 AND explicit",
        );
        self.rows(query.bind(id), rows::path).await
    }

    async fn revise(&self, revisions: &[Revision]) -> Result<Vec<SubscriptionId>> {
        let (subscriptions, links) = rows::encode(revisions);
        let update = sqlx::query_scalar(
            "UPDATE subscriptions AS s
             SET version = new.value ->> 'version', due_at = new.value ->> 'due_at', state = new.value ->> 'state'
             FROM json_each($1) AS new WHERE s.id = new.value ->> 'id' AND s.version = new.value ->> 'was'
             RETURNING id",
        );
        let create = sqlx::query_scalar::<_, SubscriptionId>(
            "INSERT INTO subscriptions (id, version, due_at, state, name, pattern, spec)
             SELECT value ->> 'id', value ->> 'version', value ->> 'due_at', value ->> 'state', value ->> 'name',
                    value ->> 'pattern', value ->> 'spec'
             FROM json_each($1) WHERE value ->> 'was' IS NULL ON CONFLICT DO NOTHING RETURNING id",
        );
        let unlink = "DELETE FROM links WHERE (subscription_id, path) IN (
                          SELECT value ->> 'subscription_id', value ->> 'path' FROM json_each($1)
                          WHERE value ->> 'explicit' IS NULL
                            AND value ->> 'subscription_id' IN (SELECT value FROM json_each($2)))";
        let link = "INSERT OR REPLACE INTO links (subscription_id, path, pending_since, stream_id, explicit, acked) SELECT value ->> 'subscription_id', value ->> 'path', value ->> 'pending_since',
                      value ->> 'stream_id', value ->> 'explicit', value ->> 'acked'
             FROM json_each($1) WHERE value ->> 'explicit' IS NOT NULL
               AND value ->> 'subscription_id' IN (SELECT value FROM json_each($2))";

        let mut transaction = self.writer.begin_with("BEGIN IMMEDIATE").await?;
        let mut saved: Vec<SubscriptionId> = update.bind(&subscriptions).fetch_all(&mut *transaction).await?;
        if revisions.iter().any(|revision| revision.was.is_none()) {
            saved.extend(create.bind(&subscriptions).fetch_all(&mut *transaction).await?);
        }
        for (sql, removes) in [(unlink, true), (link, false)] {
            if revisions
                .iter()
                .flat_map(|revision| &revision.links)
                .any(|(_, link)| link.is_none() == removes)
            {
                let query = sqlx::query(sql).bind(&links).bind(json_list(saved.iter().copied()));
                query.execute(&mut *transaction).await?;
            }
        }
        transaction.commit().await?;
        Ok(saved)
    }

    async fn delete_subscription(&self, id: SubscriptionId) -> Result<()> {
        sqlx::query("DELETE FROM subscriptions WHERE id = $1").bind(id).execute(&self.writer).await?;
        Ok(())
    }

    async fn free_links(&self, range: Range<&str>, limit: usize) -> Result<usize> {
        let find = sqlx::query_as::<_, (SubscriptionId, String)>(
            "SELECT subscription_id, path FROM links l WHERE path >= $1 AND path < $2
               AND (NOT EXISTS (SELECT 1 FROM subscriptions WHERE id = l.subscription_id)
                    OR (NOT explicit OR stream_id IS NOT NULL)
                       AND NOT EXISTS (SELECT 1 FROM streams WHERE id = l.stream_id AND deadline IS NOT 0))
             LIMIT $3",
        );
        // There are seldom any, and looking need not hold up appends.
        let found =
            find.bind(range.start).bind(range.end).bind(limit as i64).fetch_all(&self.readers).await?;
        if !found.is_empty() {
            self.atomically(sqlx::query(include_str!("sql/free_links.sql")).bind(json_list(found.iter())))
                .await?;
        }
        Ok(found.len())
    }

    async fn signing_keys(&self) -> Result<Vec<StoredKey>> {
        let query = sqlx::query("SELECT number, signs_from, seed FROM signing_keys ORDER BY number");
        self.rows(query, rows::signing_key).await
    }

    async fn add_signing_key(&self, change: &KeyChange) -> Result<()> {
        let add =
            sqlx::query("INSERT OR IGNORE INTO signing_keys (number, signs_from, seed) VALUES ($1, $2, $3)");
        let add = add.bind(change.key.number).bind(change.key.signs_from).bind(&change.key.seed[..]);
        let mut transaction = self.writer.begin_with("BEGIN IMMEDIATE").await?;
        if add.execute(&mut *transaction).await?.rows_affected() > 0 {
            let retire = sqlx::query("DELETE FROM signing_keys WHERE number < $1").bind(change.keep_from);
            retire.execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn reseal_signing_key(&self, key: &StoredKey, seed: &[u8]) -> Result<()> {
        let query = sqlx::query("UPDATE signing_keys SET seed = $3 WHERE number = $1 AND seed = $2");
        query.bind(key.number).bind(&key.seed).bind(seed).execute(&self.writer).await?;
        Ok(())
    }
}
