//! Loads and saves batches on SQLite. All writers take turns on one connection.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::json;
use sqlx::{SqliteConnection, SqlitePool, SqliteTransaction, sqlite::SqliteRow};

use super::{
    queue,
    shared::{Sqlite, heads, json_list, now},
    windows::Windows,
};
use crate::{
    model::{Change, Changes, Digest, Moment, ProducerState, StreamId, StreamPath, UsedKey, Work},
    store::{
        Garbage, Loaded, Lock, Receipt, Result, StoreError, Writer,
        columns::{Fields, heads_as_json, hex},
    },
};

pub(super) struct SqliteWriter {
    pool: SqlitePool,
    windows: Arc<Mutex<Windows>>,
    boot: i64,
    /// Open from a load under lock until its save.
    transaction: Option<SqliteTransaction<'static>>,
    in_doubt: bool,
}

impl SqliteWriter {
    pub fn new(store: &Sqlite) -> Self {
        let (pool, windows) = (store.writer.clone(), store.windows.clone());
        Self { pool, windows, boot: store.boot, transaction: None, in_doubt: false }
    }

    /// Runs a statement, whose parameter is a JSON list, in the transaction of the last load.
    async fn fetch(&mut self, sql: &'static str, list: String) -> Result<Vec<SqliteRow>> {
        // Out of `self`, so that a call which fails or is dropped rolls back.
        let lost = || StoreError::Unavailable("the transaction was lost".into());
        let mut transaction = self.transaction.take().ok_or_else(lost)?;
        let rows = sqlx::query(sql).bind(list).fetch_all(&mut *transaction).await?;
        self.transaction = Some(transaction);
        Ok(rows)
    }
}

async fn find_missed(connection: &mut SqliteConnection, changes: &Changes) -> Result<Vec<StreamId>> {
    let seen = changes
        .rows(|change| &change.before)
        .map(|(stream, seen)| (stream, seen.version, seen.tail.position));
    let new = changes.streams.iter().filter(|change| change.before.is_none());
    let new = new.map(|change| (change.head.id(), change.head.spec.path.as_str()));
    let query = sqlx::query_scalar(include_str!("sql/find_missed.sql"));
    Ok(query.bind(json_list(seen)).bind(json_list(new)).fetch_all(connection).await?)
}

async fn save_streams(connection: &mut SqliteConnection, streams: &[&Change], now: i64) -> Result<()> {
    if streams.iter().any(|change| change.rewrites_head) {
        let heads = streams.iter().filter(|change| change.rewrites_head).map(|change| &change.head);
        let query = sqlx::query(include_str!("sql/save_heads.sql")).bind(heads_as_json(heads, ""));
        query.execute(&mut *connection).await?;
    }
    if streams.iter().any(|change| !change.work.is_empty()) {
        let entries = streams.iter().flat_map(|change| {
            change.work.iter().map(|(task, due_at)| Work {
                id: change.head.id(),
                task: *task,
                due_at: *due_at,
            })
        });
        queue::schedule(&mut *connection, &Vec::from_iter(entries)).await?;
    }
    let mut bytes = Vec::new();
    let rows = streams.iter().flat_map(|change| change.chunks.iter().map(|row| (change.head.id(), row)));
    let rows = json_list(rows.map(|(stream, row)| {
        let (start, bounds, data, at) = (row.start, &row.block.bounds, &row.block.data, bytes.len());
        bytes.extend_from_slice(bounds);
        bytes.extend_from_slice(data);
        let (seq, producers) = (row.stream_seq.as_deref().map(hex), row.producers.as_deref().map(hex));
        (
            stream,
            start.position,
            start.tick,
            start.messages,
            at,
            bounds.len(),
            data.len(),
            seq,
            producers,
            row.producers_from,
        )
    }));
    if !bytes.is_empty() {
        sqlx::query(include_str!("sql/save_chunks.sql"))
            .bind(now)
            .bind(bytes)
            .bind(rows)
            .execute(connection)
            .await?;
    }
    Ok(())
}

async fn save_locked(connection: &mut SqliteConnection, changes: &Changes) -> Result<()> {
    let garbage =
        Garbage::left_by(changes).into_iter().map(|(stream, range)| (stream, range.start, range.end));
    let forgotten =
        changes.rows(|change| &change.forgotten).map(|(stream, (id, cutoff))| (stream, hex(id), cutoff));
    let evicted = changes.rows(|change| &change.evicted).map(|(stream, known)| {
        json!([stream, hex(&known.id), known.state.epoch, known.state.seq, known.used_at])
    });
    let old_tokens =
        changes.rows(|change| &change.old_tokens).map(|(stream, old)| (stream, old.token as i64, old.upto));
    let keys = changes.rows(|change| &change.keys).map(|(stream, used)| {
        (
            stream,
            hex(&used.key.name),
            hex(&used.key.request),
            used.tail.to_string(),
            used.closed,
            used.expires_at,
        )
    });
    let query = sqlx::query(include_str!("sql/save_locked.sql")).bind(changes.moment.now);
    let query = query.bind(json_list(changes.removed.iter())).bind(json_list(changes.released.iter()));
    let query = query.bind(json_list(garbage)).bind(json_list(forgotten)).bind(json_list(evicted));
    query.bind(json_list(old_tokens)).bind(json_list(keys)).execute(connection).await?;
    Ok(())
}

#[async_trait]
impl Writer for SqliteWriter {
    async fn load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        (self.in_doubt, self.transaction) = (false, None);
        let snapshot = if lock == Lock::None {
            heads(&self.pool, paths).await?
        } else {
            let mut transaction = self.pool.begin_with("BEGIN IMMEDIATE").await?;
            let snapshot = heads(&mut *transaction, paths).await?;
            self.transaction = Some(transaction);
            snapshot
        };
        let moment = Moment { now: snapshot.now, boot: self.boot };
        Ok(Loaded {
            moment,
            heads: snapshot.heads,
            other_clocks: Vec::new(),
            busy: Vec::new(),
            has_standby: false,
        })
    }

    async fn producers(
        &mut self,
        keys: &[(StreamId, Bytes)],
    ) -> Result<Vec<(StreamId, Bytes, ProducerState)>> {
        let sql = "SELECT p.stream_id, p.id, p.epoch, p.seq FROM json_each($1) AS k
                   CROSS JOIN producers p ON p.stream_id = k.value ->> 0 AND p.id = unhex(k.value ->> 1)";
        let keys = json_list(keys.iter().map(|(stream, id)| (stream, hex(id))));
        self.fetch(sql, keys).await?.iter().map(Fields::producer).collect()
    }

    async fn keys(&mut self, names: &[(StreamId, Digest)]) -> Result<Vec<(StreamId, UsedKey)>> {
        let sql = "SELECT stream_id, name, request, tail, closed, expires_at FROM json_each($1)
                   CROSS JOIN keys ON stream_id = value ->> 0 AND name = unhex(value ->> 1)";
        let names = json_list(names.iter().map(|(stream, name)| (stream, hex(name))));
        self.fetch(sql, names).await?.iter().map(Fields::used_key).collect()
    }

    async fn save(&mut self, changes: &Changes) -> Result<Receipt> {
        let (locked, mut missed) = (self.transaction.take(), Vec::new());
        self.in_doubt = false;
        if changes.is_empty() {
            return Ok(Receipt::default());
        }
        let is_locked = locked.is_some();
        let mut transaction = match locked {
            Some(transaction) => transaction,
            None => self.pool.begin_with("BEGIN IMMEDIATE").await?,
        };
        let now = now();
        if now >= changes.save_by || changes.moment.boot != self.boot {
            return Err(StoreError::Outdated);
        }
        if is_locked {
            save_locked(&mut transaction, changes).await?;
        } else {
            missed = find_missed(&mut transaction, changes).await?;
        }
        let streams: Vec<_> =
            changes.streams.iter().filter(|change| !missed.contains(&change.head.id())).collect();
        self.windows.lock().add(&streams)?;
        save_streams(&mut transaction, &streams, now).await?;

        self.in_doubt = true;
        let result = transaction.commit().await.map_err(StoreError::from);
        self.in_doubt = !matches!(result, Ok(()) | Err(StoreError::DiskFull(_) | StoreError::Contended));
        result?;
        self.windows.lock().remove(&changes.removed);
        Ok(Receipt { now: Some(now), missed })
    }

    fn in_doubt(&self) -> bool {
        self.in_doubt
    }

    async fn settle(&mut self) -> Result<Option<Receipt>> {
        // A commit whose flush failed may or may not be found in the log after the next crash.
        Err(StoreError::Rejected("the disk failed during a commit".into()))
    }
}
