//! One writer's connection and transactions.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::{
    ConnectOptions, Connection, Executor, PgConnection, Postgres, QueryBuilder,
    postgres::{PgBindIterExt, PgDatabaseError, PgSeverity},
};

use super::{
    Database,
    save::{self, BatchId, lock_timeout},
};
use crate::{
    model::{Changes, Extent, Micros, Moment, ProducerState, StreamId, StreamPath},
    store::{
        Garbage, IfBusy, Locked, Receipt, Result, StoreError, Writer,
        columns::{AFTER_HEAD, Fields, head_columns},
    },
};

pub(super) const BEGIN: &str =
    concat!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = ", lock_timeout!());

/// A swap sent down a connection that died while idle would be in doubt for nothing, and could end as
/// "unknown" where "not stored" is the truth. After this long the connection is tested first.
const TRUSTED_IDLE: Duration = Duration::from_millis(20);

/// The heads, each with the moment after its lock was had, or one row with only the moment.
macro_rules! lock_heads {
    ($locking:literal) => {
        concat!(
            "SELECT locked.*, ",
            clock!(),
            ", (SELECT ",
            boot!(),
            ") FROM (SELECT) AS one LEFT JOIN (SELECT ",
            head_columns!(),
            " FROM tailwater.streams WHERE path = ANY($1) ",
            $locking,
            ") AS locked ON true"
        )
    };
}

pub(super) struct PgWriter {
    database: Arc<Database>,
    id: i64,
    /// The number of the last batch that was sent.
    batch: i64,
    in_doubt: bool,
    /// Taken out during each call, so that a call which is dropped closes it.
    connection: Option<PgConnection>,
    used_at: Instant,
    /// Its transactions have begun before the lock, and have removed messages by the commit.
    drains_outbox: bool,
}

impl PgWriter {
    pub fn new(database: Arc<Database>) -> Self {
        let id = crate::random::number() as i64;
        Self {
            database,
            id,
            batch: 0,
            in_doubt: false,
            connection: None,
            used_at: Instant::now(),
            drains_outbox: false,
        }
    }

    pub fn for_outbox(database: Arc<Database>) -> Self {
        Self { drains_outbox: true, ..Self::new(database) }
    }

    /// Has the watchdog look at whoever is in the way.
    pub fn note_blocked(&self) {
        self.database.was_blocked.store(true, Ordering::Relaxed);
    }

    pub async fn connect(&mut self) -> Result<PgConnection> {
        if let Some(connection) = self.connection.take() {
            return Ok(connection);
        }
        let name = format!("tailwater-writer {:016x}", self.id);
        let mut connection = self.database.options.clone().application_name(&name).connect().await?;
        // The back end of the connection before may not know that it was dropped, and still hold heads.
        sqlx::query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name = $1 AND usename = session_user AND xact_start IS NOT NULL
               AND pid <> pg_backend_pid()",
        )
        .bind(name)
        .execute(&mut connection)
        .await?;
        Ok(connection)
    }

    pub fn in_transaction(&mut self) -> Result<PgConnection> {
        self.connection.take().ok_or_else(|| StoreError::Unavailable("the transaction was lost".into()))
    }

    /// Keeps the connection, unless the failure may have been its own.
    pub async fn conclude<T>(&mut self, mut connection: PgConnection, result: sqlx::Result<T>) -> Result<T> {
        let refused = result.as_ref().is_err_and(|error| {
            let error =
                error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
            error.is_some_and(|error| error.severity() == PgSeverity::Error)
        });
        // An answer of either kind settles the transaction. A fatal error may have come after its commit.
        self.in_doubt &= result.is_err() && !refused;
        if result.is_ok() || (refused && connection.execute("ROLLBACK").await.is_ok()) {
            self.connection = Some(connection);
            self.used_at = Instant::now();
        }
        result.map_err(StoreError::from).inspect_err(|error| {
            if matches!(error, StoreError::Contended) {
                self.note_blocked();
            }
        })
    }

    async fn save_unlocked(
        &mut self,
        changes: &Changes,
        statement: impl FnOnce(BatchId) -> QueryBuilder<Postgres>,
    ) -> Result<Receipt> {
        self.in_doubt = false;
        let mut connection = self.connect().await?;
        if self.used_at.elapsed() > TRUSTED_IDLE {
            connection.ping().await?;
        }
        self.in_doubt = true;
        let result = self.save(&mut connection, changes, statement).await;
        self.conclude(connection, result).await
    }

    async fn save(
        &mut self,
        connection: &mut PgConnection,
        changes: &Changes,
        statement: impl FnOnce(BatchId) -> QueryBuilder<Postgres>,
    ) -> sqlx::Result<Receipt> {
        self.batch += 1;
        let mut statement = statement(BatchId { writer: self.id, number: self.batch });
        // To the end of the reply, since a swap commits only after its row has been sent.
        let mut rows = statement.build_query_as().fetch_all(&mut *connection).await?;
        if changes.streams.iter().map(|change| change.chunks.len() + change.ephemeral.len()).sum::<usize>()
            > 2000
        {
            connection.shrink_buffers();
        }
        let (now, missed, tails) = rows.pop().ok_or(sqlx::Error::RowNotFound)?;
        Ok(receipt(Some(now), missed, tails))
    }
}

fn receipt(now: Option<Micros>, missed: Vec<StreamId>, tails: Option<Vec<i64>>) -> Receipt {
    let tails = tails.unwrap_or_default();
    let (bytes, messages) = tails.split_at(tails.len() / 2);
    let ends = bytes.iter().zip(messages).map(|(&bytes, &messages)| Extent { bytes, messages }).collect();
    Receipt { now, missed, ends }
}

async fn remove(connection: &mut PgConnection, changes: &Changes) -> sqlx::Result<()> {
    let query = sqlx::query(
        "WITH removed AS (DELETE FROM tailwater.streams WHERE id = ANY($1) RETURNING id)
         INSERT INTO tailwater.garbage (stream_id, position, due_at) SELECT id, $2, $3 FROM removed",
    );
    let query = query.bind(&changes.removed).bind(Garbage::WHOLE_STREAM).bind(changes.moment.now);
    query.execute(connection).await.map(drop)
}

#[async_trait]
impl Writer for PgWriter {
    async fn lock(&mut self, paths: &[StreamPath], if_busy: IfBusy) -> Result<Locked> {
        self.in_doubt = false;
        let mut connection = if self.drains_outbox { self.in_transaction()? } else { self.connect().await? };
        let paths = || paths.iter().map(StreamPath::as_str).bind_iter();
        let result = async {
            if if_busy != IfBusy::Ignore && !self.drains_outbox {
                connection.execute(BEGIN).await?;
            }
            let sql = match if_busy {
                IfBusy::Wait => lock_heads!("ORDER BY id FOR NO KEY UPDATE"),
                IfBusy::Skip => lock_heads!("ORDER BY id FOR NO KEY UPDATE SKIP LOCKED"),
                IfBusy::Ignore => lock_heads!(""),
            };
            let rows = sqlx::query(sql).bind(paths()).fetch_all(&mut connection).await?;
            let mut existing: Vec<String> = Vec::new();
            if if_busy == IfBusy::Skip {
                let query = sqlx::query_scalar("SELECT path FROM tailwater.streams WHERE path = ANY($1)");
                existing = query.bind(paths()).fetch_all(&mut connection).await?;
            }
            Ok((rows, existing))
        };
        let result = result.await;
        let (rows, existing) = self.conclude(connection, result).await?;

        // Out of `self` again, so that a head which cannot be read ends the transaction.
        let connection = self.in_transaction()?;
        let mut locked = Locked { moment: Moment { now: 0, boot: 0 }, heads: Vec::new(), busy: Vec::new() };
        for row in &rows {
            locked.moment = Moment { now: row.int(AFTER_HEAD)?, boot: row.int(AFTER_HEAD + 1)? };
            if row.maybe_int(0)?.is_some() {
                locked.heads.push(row.head()?);
            }
        }
        if !existing.is_empty() {
            let held: foldhash::HashSet<_> =
                locked.heads.iter().map(|head| head.spec.path.as_str()).collect();
            let skipped = existing.iter().filter(|path| !held.contains(path.as_str()));
            locked.busy = skipped.map(|path| StreamPath::stored(path)).collect();
            self.database.was_blocked.fetch_or(!locked.busy.is_empty(), Ordering::Relaxed);
        }
        self.connection = Some(connection);
        Ok(locked)
    }

    // Not a join in the locking statement: after a wait, that returns the new head with the old seq.
    async fn producers(
        &mut self,
        keys: &[(StreamId, Bytes)],
    ) -> Result<Vec<(StreamId, Bytes, ProducerState)>> {
        let mut connection = self.in_transaction()?;
        // As arrays, which cost both sides less than a row for each.
        let result = sqlx::query_as::<_, (Vec<i64>, Vec<i64>, Vec<i64>)>(
            "SELECT array_agg(k.number), array_agg(p.epoch), array_agg(p.seq)
             FROM unnest($1::bigint[], $2::bytea[]) WITH ORDINALITY AS k (stream_id, id, number),
             LATERAL (SELECT * FROM tailwater.producers WHERE stream_id = k.stream_id AND id = k.id LIMIT 1) AS p
             HAVING count(*) > 0",
        )
        .bind(keys.iter().map(|(stream, _)| *stream).bind_iter())
        .bind(keys.iter().map(|(_, id)| &id[..]).bind_iter())
        .fetch_all(&mut connection)
        .await;
        let (numbers, epochs, seqs) = self.conclude(connection, result).await?.pop().unwrap_or_default();
        let found = numbers.into_iter().zip(epochs).zip(seqs).filter_map(|((number, epoch), seq)| {
            let (stream, id) = keys.get(number as usize - 1)?;
            Some((*stream, id.clone(), ProducerState { epoch, seq }))
        });
        Ok(found.collect())
    }

    async fn commit(&mut self, changes: &Changes) -> Result<()> {
        let mut connection = self.in_transaction()?;
        let result = async {
            if changes.is_empty() && !self.drains_outbox {
                return connection.execute("ROLLBACK").await.map(drop);
            }
            if !changes.removed.is_empty() {
                remove(&mut connection, changes).await?;
            }
            let statement = |batch| save::statement(changes, batch, false);
            if !self.save(&mut connection, changes, statement).await?.missed.is_empty() {
                return Err(sqlx::Error::Protocol("a head moved while it was locked".into()));
            }
            self.in_doubt = true;
            connection.execute("COMMIT").await.map(drop)
        };
        let result = result.await;
        self.conclude(connection, result).await
    }

    fn prefers_swap(&self) -> bool {
        self.connection.is_some()
    }

    async fn swap(&mut self, changes: &Changes) -> Result<Receipt> {
        self.save_unlocked(changes, |batch| save::statement(changes, batch, true)).await
    }

    async fn extend(&mut self, changes: &Changes) -> Result<Receipt> {
        self.save_unlocked(changes, |batch| save::extension(changes, batch)).await
    }

    fn in_doubt(&self) -> bool {
        self.in_doubt
    }

    // Waits for the row if the batch still holds it. Once `settled` is committed, the batch cannot be.
    async fn settle(&mut self) -> Result<Option<Receipt>> {
        let mut connection = self.connect().await?;
        let mut rows: Vec<(i64, _, _)> = sqlx::query_as(concat!(
            "INSERT INTO tailwater.writers (id, batch, settled, seen_at, missed) VALUES ($1, 0, $2, ",
            now!(),
            ", '{}') ON CONFLICT (id) DO UPDATE SET settled = $2, seen_at = excluded.seen_at
             RETURNING batch, missed, tails"
        ))
        .bind(self.id)
        .bind(self.batch)
        .fetch_all(&mut connection)
        .await?;
        self.connection = Some(connection);
        self.in_doubt = false;
        Ok(rows
            .pop()
            .filter(|(batch, ..)| *batch == self.batch)
            .map(|(_, missed, tails)| receipt(None, missed, tails)))
    }
}
