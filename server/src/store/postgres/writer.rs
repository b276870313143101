//! Loads and saves batches on PostgreSQL.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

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
    pool::{Borrower, Checkout, Query, is_refusal, only},
    shard::PgShard,
    shards::{forks, spanning},
    statements,
};
use crate::{
    model::{Changes, Digest, Micros, Moment, ProducerState, SECOND, StreamId, StreamPath, UsedKey},
    store::{
        Loaded, Lock, Reach, Receipt, Result, StoreError, Writer,
        columns::{AFTER_HEAD, Fields},
    },
};

/// How long after its last moment to begin a batch can be settled.
pub(super) const KEEP_RECEIPTS: Micros = 300 * SECOND;
/// A save sent down a connection that died while idle would be in doubt for nothing, and could end as
/// "unknown" where "not stored" is the truth. After this long the connection is tested first.
const TRUSTED_IDLE: Duration = Duration::from_millis(20);
const RETRY_GAP: Duration = Duration::from_secs(1);
/// After a save of more bytes than this, the connection gives its buffers back.
const LARGE_SAVE: usize = 8 << 20;

/// A shard, and the key of a receipt in it.
type ReceiptAt = (PgShard, Micros, i64);

pub(super) struct PgWriter {
    shard: PgShard,
    /// Its transactions run on the coordinator: see [`spanning`].
    is_spanning: bool,
    /// Random.
    id: i64,
    /// The receipts of a batch that may or may not have committed. This shard's is first.
    in_doubt: Vec<ReceiptAt>,
    /// Kept from a load until its save. Taken out during each call, so that a call which is dropped closes the
    /// connection.
    checkout: Option<Checkout>,
    /// The shards in which the transaction holds heads, each with its moment. This one is first.
    locked: Vec<(PgShard, Moment)>,
    /// When the first of the saves began that have just failed one after another, and when the last ended.
    failing: Option<(Instant, Instant)>,
}

impl PgWriter {
    pub fn new(shard: PgShard, is_spanning: bool) -> Self {
        let id = crate::random::number() as i64;
        Self {
            shard,
            is_spanning,
            id,
            in_doubt: Vec::new(),
            checkout: None,
            locked: Vec::new(),
            failing: None,
        }
    }

    fn resume(&mut self) -> Result<Checkout> {
        self.checkout.take().ok_or_else(|| StoreError::Unavailable("the transaction was lost".into()))
    }

    /// Runs a statement about the shard on the connection of the last load.
    async fn fetch(&mut self, shard: &PgShard, query: Query<'_>) -> Result<Vec<PgRow>> {
        let mut checkout = self.resume()?;
        let rows = query.fetch_all(checkout.connection());
        // The coordinator would wait for a silent worker for good, and so keep other shards' writes waiting.
        let rows = match self.is_spanning {
            true => Reach::All.ask(shard, async { Ok(rows.await) }).await?.unwrap_or(Ok(Vec::new())),
            false => rows.await,
        };
        match rows {
            Ok(rows) => {
                checkout.idle_for = Duration::ZERO;
                self.checkout = Some(checkout);
                Ok(rows)
            }
            Err(error) => Err(checkout.fail(error).await),
        }
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.locked.clear();
        match self.checkout.take() {
            Some(checkout) => checkout.end("ROLLBACK").await,
            None => Ok(()),
        }
    }

    async fn try_load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        let (own, pool) = (self.shard.clone(), self.shard.pool());
        let patience = if let Lock::Wait(patience) = lock { patience.as_millis() } else { 100 };
        let settings = || format!("SET LOCAL lock_timeout = {patience}");
        self.checkout = Some(match lock {
            _ if self.is_spanning => spanning::begin(&own, &settings()).await?,
            Lock::None => pool.for_statements(Borrower::Writer).await?,
            _ => pool.begin(Borrower::Writer, &settings()).await?,
        });
        if !self.is_spanning {
            return self.load_from(&own, paths, lock).await;
        }
        let (mut own_part, mut others) = (None, Vec::new());
        for (shard, paths) in spanning::paths_by_shard(&own, paths) {
            let part = self.load_from(&shard, &paths, lock).await?;
            match shard.index == own.index {
                true => own_part = Some(part),
                false => others.push((shard.index, part)),
            }
        }
        self.locked.sort_by_key(|(shard, _)| shard.index != own.index);
        let mut whole = own_part.ok_or(StoreError::Outdated)?;
        for (shard, part) in others {
            whole.other_clocks.push((shard, part.moment.now));
            whole.heads.extend(part.heads);
            whole.busy.extend(part.busy);
            whole.has_standby |= part.has_standby;
        }
        Ok(whole)
    }

    async fn load_from(&mut self, shard: &PgShard, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        let paths = || paths.iter().map(StreamPath::as_str).bind_iter();
        let query = match lock {
            Lock::None => shard.query(include_str!("sql/load.sql")).bind(paths()),
            _ => shard.query(include_str!("sql/load_locked.sql")).bind(paths()).bind(lock == Lock::SkipBusy),
        };
        let rows = self.fetch(shard, query).await?;
        let first = only(&rows)?;
        let mut loaded = Loaded {
            moment: PgShard::moment(self.checkout.as_ref().filter(|_| !self.is_spanning), first, AFTER_HEAD)?,
            heads: if first.maybe_int(0)?.is_some() {
                rows.iter().map(Fields::head).collect::<Result<_>>()?
            } else {
                Vec::new()
            },
            other_clocks: Vec::new(),
            busy: Vec::new(),
            has_standby: first.flag(AFTER_HEAD + 2)?,
        };
        self.locked.extend((lock != Lock::None).then(|| (shard.clone(), loaded.moment)));
        if lock == Lock::SkipBusy {
            let query = shard.query("SELECT path FROM tailwater.streams WHERE path = ANY($1)");
            let held: HashSet<_> = loaded.heads.iter().map(|head| &head.spec.path).collect();
            for row in self.fetch(shard, query.bind(paths())).await? {
                loaded
                    .busy
                    .extend(Some(StreamPath::stored(row.text(0)?)).filter(|path| !held.contains(path)));
            }
        }
        Ok(loaded)
    }

    /// Returns the batch's key, and what the statement that saves heads and data said.
    async fn save_heads(&mut self, shard: &PgShard, changes: &Changes) -> Result<(ReceiptAt, Receipt)> {
        let mut checkout = self.resume()?;
        let (commits, batch) = (!checkout.in_transaction, crate::random::number() as i64);
        if commits
            && checkout.idle_for > TRUSTED_IDLE
            && let Err(error) = checkout.connection().ping().await
        {
            return Err(checkout.fail(error).await);
        }
        let key = (shard.clone(), changes.save_by, batch);
        let query = statements::save(shard, changes, self.id, batch);
        // Either way it runs at READ COMMITTED, which the pool sees to and the guard in `tailwater.save` needs.
        let rows = if commits {
            // The statement commits by itself, unless the server refuses it. The whole reply is read, since the result
            // row is sent before that commit.
            self.in_doubt = vec![key.clone()];
            match query.fetch_all(checkout.connection()).await {
                Ok(rows) => {
                    self.checkout = Some(checkout);
                    rows
                }
                Err(error) => {
                    self.in_doubt.retain(|_| !is_refusal(&error));
                    return Err(checkout.fail(error).await);
                }
            }
        } else {
            self.checkout = Some(checkout);
            self.fetch(shard, query).await?
        };
        if changes.rows(|change| &change.chunks).map(|(_, row)| row.block.data.len()).sum::<usize>()
            + changes.rows(|change| &change.ephemeral).map(|(_, row)| row.block.data.len()).sum::<usize>()
            > LARGE_SAVE
        {
            self.checkout.iter_mut().for_each(|checkout| checkout.connection().shrink_buffers());
        }

        let (now, missed): (_, Option<Vec<StreamId>>) = (only(&rows)?.int(0)?, only(&rows)?.try_get(1)?);
        match missed {
            Some(missed) if missed.is_empty() || self.locked.is_empty() => {
                Ok((key, Receipt { now: Some(now), missed }))
            }
            missed => {
                self.in_doubt.clear();
                // Under lock, only a new stream can be missed, when another node has taken its path.
                Err(if missed.is_some() { StoreError::Contended } else { StoreError::Outdated })
            }
        }
    }

    async fn save_locked(&mut self, changes: &Changes) -> Result<(Vec<ReceiptAt>, Receipt)> {
        if !changes.delivered.is_empty() {
            let removed = self.fetch(&self.shard.clone(), outbox::remove(&changes.delivered)).await?;
            // Another node has delivered some.
            if removed.len() != changes.delivered.len() {
                return Err(StoreError::Contended);
            }
        }
        let (mut keys, mut own_receipt) = (Vec::new(), None);
        for (shard, moment) in self.locked.clone() {
            let part = spanning::part_of(changes, &shard, moment, self.locked.len() == 1);
            // First, since the save may take a path again.
            if let Some(query) = statements::save_locked(&shard, &part) {
                self.fetch(&shard, query).await?;
            }
            let (key, receipt) = self.save_heads(&shard, &part).await?;
            keys.push(key);
            own_receipt.get_or_insert(receipt);
            for query in forks::record(&shard, changes) {
                self.fetch(&shard, query).await?;
            }
        }
        Ok((keys, own_receipt.unwrap_or_default()))
    }

    async fn try_save(&mut self, changes: &Changes) -> Result<Receipt> {
        if changes.is_empty() && !changes.must_flush {
            return self.roll_back().await.map(|()| Receipt::default());
        }
        let own = self.shard.clone();
        if self.locked.is_empty() && self.checkout.is_none() {
            self.checkout = Some(own.pool().for_statements(Borrower::Writer).await?);
        }
        let mut sent_at = Instant::now();
        let (keys, receipt) = match self.locked.is_empty() {
            true => self.save_heads(&own, changes).await.map(|(key, receipt)| (vec![key], receipt))?,
            false => self.save_locked(changes).await?,
        };

        let checkout = self.resume()?;
        if checkout.in_transaction {
            (self.in_doubt, sent_at) = (keys, Instant::now());
        }
        checkout.end("COMMIT").await?;
        match self.is_spanning {
            // Citus reports success once it has decided to commit, even if a worker has yet to hear of that.
            true => {
                own.home().check_commit(Borrower::Writer, sent_at).await?;
                self.settle().await?.ok_or(StoreError::Outdated)?;
            }
            false => own.check_commit(Borrower::Writer, sent_at).await?,
        }
        self.in_doubt.clear();
        forks::release_elsewhere(&own, &self.locked, &changes.released).await;
        Ok(receipt)
    }

    /// What the receipt says was missed, or `None` if the batch can no longer commit.
    async fn settle_in(&self, (shard, save_by, batch): &ReceiptAt) -> Result<Option<Vec<StreamId>>> {
        let query =
            shard.query("SELECT * FROM tailwater.settle($1, $2, $3)").bind(self.id).bind(save_by).bind(batch);
        let (mut checkout, sent_at) = (shard.for_a_write(Borrower::Writer).await?, Instant::now());
        let rows = query.fetch_all(checkout.connection()).await;
        let rows = checkout.finish(rows).await?;
        shard.check_commit(Borrower::Writer, sent_at).await?;
        match only(&rows)?.try_get(1)? {
            None if only(&rows)?.int(0)? >= save_by.saturating_add(KEEP_RECEIPTS) => {
                Err(StoreError::Rejected("the batch's receipt is no longer kept".into()))
            }
            missed => Ok(missed),
        }
    }
}

#[async_trait]
impl Writer for PgWriter {
    async fn load(&mut self, paths: &[StreamPath], lock: Lock) -> Result<Loaded> {
        self.in_doubt.clear();
        self.roll_back().await?;
        let loaded = self.try_load(paths, lock).await;
        match &loaded {
            Ok(loaded) => _ = self.shard.pool().was_blocked.fetch_or(!loaded.busy.is_empty(), Relaxed),
            Err(_) => _ = self.roll_back().await,
        }
        loaded
    }

    async fn producers(
        &mut self,
        keys: &[(StreamId, Bytes)],
    ) -> Result<Vec<(StreamId, Bytes, ProducerState)>> {
        let query = self.shard.query(include_str!("sql/load_producers.sql"));
        let query = query.bind(keys.iter().map(|(stream, _)| *stream).bind_iter());
        let rows = self
            .fetch(&self.shard.clone(), query.bind(keys.iter().map(|(_, id)| &id[..]).bind_iter()))
            .await?;
        rows.iter().map(Fields::producer).collect()
    }

    async fn keys(&mut self, names: &[(StreamId, Digest)]) -> Result<Vec<(StreamId, UsedKey)>> {
        let query = self.shard.query(include_str!("sql/load_keys.sql"));
        let query = query.bind(names.iter().map(|(stream, _)| *stream).bind_iter());
        let rows = self
            .fetch(&self.shard.clone(), query.bind(names.iter().map(|(_, name)| &name[..]).bind_iter()))
            .await?;
        rows.iter().map(Fields::used_key).collect()
    }

    async fn save(&mut self, changes: &Changes) -> Result<Receipt> {
        self.in_doubt.clear();
        // While a standby is away, each try soon fails behind the commit that waits. So tries in a row are timed as one.
        let since = self
            .failing
            .filter(|(_, last)| last.elapsed() < RETRY_GAP)
            .map_or_else(Instant::now, |(since, _)| since);
        let _timer = self.shard.worker().filter(|_| !self.is_spanning).map(|worker| worker.time(since));
        let saved = self.try_save(changes).await;
        self.failing = saved.is_err().then(|| (since, Instant::now()));
        // Ends the transaction of a save that has stopped short of its commit.
        self.roll_back().await.ok();
        saved
    }

    fn in_doubt(&self) -> bool {
        !self.in_doubt.is_empty()
    }

    async fn settle(&mut self) -> Result<Option<Receipt>> {
        let Some((own, others)) = self.in_doubt.split_first() else { return Ok(None) };
        let missed = self.settle_in(own).await?;
        // This waits until the commit has ended in the source's shard too.
        for other in others.iter().filter(|_| missed.is_some()) {
            self.settle_in(other).await?;
        }
        self.in_doubt.clear();
        Ok(missed.map(|missed| Receipt { now: None, missed }))
    }
}
