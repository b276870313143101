//! Loads and saves batches on PostgreSQL.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashSet;
use sqlx::{
    Connection, Row,
    postgres::{PgBindIterExt, PgRow},
};
use tokio::time::Instant;

use super::{
    outbox,
    pool::{Borrower, Checkout, Pool, Query, is_refusal, only},
    statements,
};
use crate::{
    model::{Changes, Digest, Micros, Moment, ProducerState, SECOND, StreamId, StreamPath, UsedKey},
    store::{
        Loaded, Lock, Receipt, Result, StoreError, Writer,
        columns::{AFTER_HEAD, Fields},
    },
};

/// How long after its last moment to begin a batch can be settled.
pub(super) const KEEP_RECEIPTS: Micros = 300 * SECOND;
/// A save sent down a connection that died while idle would be in doubt for nothing, and could end as
/// "unknown" where "not stored" is the truth. After this long the connection is tested first.
const TRUSTED_IDLE: Duration = Duration::from_millis(20);
/// After a save of more bytes than this, the connection gives its buffers back.
const LARGE_SAVE: usize = 8 << 20;

pub(super) struct PgWriter {
    pool: Arc<Pool>,
    /// Random.
    id: i64,
    /// The key of the receipt of a batch that may or may not have committed.
    in_doubt: Option<(Micros, i64)>,
    /// Kept from a load until its save. Taken out during each call, so that a call which is dropped closes the
    /// connection.
    checkout: Option<Checkout>,
    is_locked: bool,
}

impl PgWriter {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, id: crate::random::number() as i64, in_doubt: None, checkout: None, is_locked: false }
    }

    fn resume(&mut self) -> Result<Checkout> {
        self.checkout.take().ok_or_else(|| StoreError::Unavailable("the transaction was lost".into()))
    }

    /// Runs a statement on the connection of the last load.
    async fn fetch(&mut self, query: Query<'_>) -> Result<Vec<PgRow>> {
        let mut checkout = self.resume()?;
        match query.fetch_all(checkout.connection()).await {
            Ok(rows) => {
                checkout.idle_for = Duration::ZERO;
                self.checkout = Some(checkout);
                Ok(rows)
            }
            Err(error) => Err(checkout.fail(error).await),
        }
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.is_locked = false;
        match self.checkout.take() {
            Some(checkout) => checkout.end("ROLLBACK").await,
            None => Ok(()),
        }
    }

    async fn try_load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        let paths = || paths.iter().map(StreamPath::as_str).bind_iter();
        let rows = if lock == Lock::None {
            self.checkout = Some(self.pool.for_statements(Borrower::Writer).await?);
            self.fetch(sqlx::query(include_str!("sql/load.sql")).bind(paths())).await?
        } else {
            let patience = if let Lock::Wait(patience) = lock { patience.as_millis() } else { 100 };
            let settings = format!("SET LOCAL lock_timeout = {patience}");
            (self.checkout, self.is_locked) =
                (Some(self.pool.begin(Borrower::Writer, &settings).await?), true);
            let query = sqlx::query(include_str!("sql/load_locked.sql"));
            self.fetch(query.bind(paths()).bind(lock == Lock::SkipBusy)).await?
        };
        let first = only(&rows)?;
        let mut loaded = Loaded {
            moment: Moment { now: first.int(AFTER_HEAD)?, boot: first.int(AFTER_HEAD + 1)? },
            heads: if first.maybe_int(0)?.is_some() {
                rows.iter().map(Fields::head).collect::<Result<_>>()?
            } else {
                Vec::new()
            },
            busy: Vec::new(),
            has_standby: first.flag(AFTER_HEAD + 2)?,
        };
        if lock == Lock::SkipBusy {
            let query = sqlx::query("SELECT path FROM tailwater.streams WHERE path = ANY($1)");
            let held: HashSet<_> = loaded.heads.iter().map(|head| &head.spec.path).collect();
            for row in self.fetch(query.bind(paths())).await? {
                loaded
                    .busy
                    .extend(Some(StreamPath::stored(row.text(0)?)).filter(|path| !held.contains(path)));
            }
        }
        Ok(loaded)
    }

    async fn try_save(&mut self, changes: &Changes) -> Result<Receipt> {
        if changes.is_empty() && !changes.must_flush {
            return self.roll_back().await.map(|()| Receipt::default());
        }
        if self.is_locked {
            // First, since the save may take a path again.
            if let Some(query) = statements::save_locked(changes) {
                self.fetch(query).await?;
            }
            if !changes.delivered.is_empty() {
                let removed = self.fetch(outbox::remove(&changes.delivered)).await?;
                // Another node has delivered some.
                if removed.len() != changes.delivered.len() {
                    return Err(StoreError::Contended);
                }
            }
        } else if self.checkout.is_none() {
            self.checkout = Some(self.pool.for_statements(Borrower::Writer).await?);
        }

        let mut checkout = self.resume()?;
        if !checkout.in_transaction
            && checkout.idle_for > TRUSTED_IDLE
            && let Err(error) = checkout.connection().ping().await
        {
            return Err(checkout.fail(error).await);
        }
        let key = (changes.save_by, crate::random::number() as i64);
        let (query, mut sent_at) = (statements::save(changes, self.id, key.1), Instant::now());
        // Outside a transaction the statement commits by itself, unless the server refuses it. Either way it runs
        // at READ COMMITTED, which the pool sees to and the guard in `tailwater.save` needs.
        self.in_doubt = (!checkout.in_transaction).then_some(key);
        // The whole reply is read, since the result row is sent before that commit.
        let rows = match query.fetch_all(checkout.connection()).await {
            Ok(rows) => rows,
            Err(error) => {
                self.in_doubt.take_if(|_| is_refusal(&error));
                return Err(checkout.fail(error).await);
            }
        };
        if changes.rows(|change| &change.chunks).map(|(_, row)| row.block.data.len()).sum::<usize>()
            + changes.rows(|change| &change.ephemeral).map(|(_, row)| row.block.data.len()).sum::<usize>()
            > LARGE_SAVE
        {
            checkout.connection().shrink_buffers();
        }

        let (now, missed): (_, Option<Vec<StreamId>>) = (only(&rows)?.int(0)?, only(&rows)?.try_get(1)?);
        let Some(missed) = missed.as_ref().filter(|missed| missed.is_empty() || !self.is_locked).cloned()
        else {
            (self.checkout, self.in_doubt) = (Some(checkout), None);
            // Under lock, only a new stream can be missed, when another node has taken its path.
            return Err(if missed.is_some() { StoreError::Contended } else { StoreError::Outdated });
        };
        if checkout.in_transaction {
            (self.in_doubt, sent_at) = (Some(key), Instant::now());
        }
        checkout.end("COMMIT").await?;
        self.pool.check_commit(Borrower::Writer, sent_at).await?;
        self.in_doubt = None;
        Ok(Receipt { now: Some(now), missed })
    }
}

#[async_trait]
impl Writer for PgWriter {
    async fn load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        self.in_doubt = None;
        self.roll_back().await?;
        let loaded = self.try_load(paths, lock).await;
        match &loaded {
            Ok(loaded) => _ = self.pool.was_blocked.fetch_or(!loaded.busy.is_empty(), Relaxed),
            Err(_) => _ = self.roll_back().await,
        }
        loaded
    }

    async fn producers(
        &mut self,
        keys: &[(StreamId, Bytes)],
    ) -> Result<Vec<(StreamId, Bytes, ProducerState)>> {
        let query = sqlx::query(include_str!("sql/load_producers.sql"));
        let query = query.bind(keys.iter().map(|(stream, _)| *stream).bind_iter());
        let rows = self.fetch(query.bind(keys.iter().map(|(_, id)| &id[..]).bind_iter())).await?;
        rows.iter().map(Fields::producer).collect()
    }

    async fn keys(&mut self, names: &[(StreamId, Digest)]) -> Result<Vec<(StreamId, UsedKey)>> {
        let query = sqlx::query(include_str!("sql/load_keys.sql"));
        let query = query.bind(names.iter().map(|(stream, _)| *stream).bind_iter());
        let rows = self.fetch(query.bind(names.iter().map(|(_, name)| &name[..]).bind_iter())).await?;
        rows.iter().map(Fields::used_key).collect()
    }

    async fn save(&mut self, changes: &Changes) -> Result<Receipt> {
        self.in_doubt = None;
        let saved = self.try_save(changes).await;
        // Ends the transaction of a save that has stopped short of its commit.
        self.roll_back().await.ok();
        saved
    }

    fn in_doubt(&self) -> bool {
        self.in_doubt.is_some()
    }

    async fn settle(&mut self) -> Result<Option<Receipt>> {
        let Some((save_by, batch)) = self.in_doubt else { return Ok(None) };
        let query = sqlx::query_as(include_str!("sql/settle.sql")).bind(self.id).bind(save_by).bind(batch);
        let (mut checkout, sent_at) = (self.pool.for_statements(Borrower::Writer).await?, Instant::now());
        let rows = query.bind(KEEP_RECEIPTS).fetch_all(checkout.connection()).await;
        let (missed, is_in_time): (Option<_>, bool) = checkout.finish(rows).await?.pop().unwrap_or_default();
        self.pool.check_commit(Borrower::Writer, sent_at).await?;
        if missed.is_none() && !is_in_time {
            return Err(StoreError::Rejected("the batch's receipt is no longer kept".into()));
        }
        self.in_doubt = None;
        Ok(missed.map(|missed| Receipt { now: None, missed }))
    }
}
