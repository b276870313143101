//! Background statements. They skip or lease what they work on, so every node may run them at once.

use std::{ops::Range, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::{
    Row,
    postgres::{PgBindIterExt, PgRow},
};
use tokio::time::Instant;

use super::{
    outbox::Front,
    pool::{Borrower, NO_FLUSH, Query, only, two_numbers},
    shard::PgShard,
    shards::{forks, in_shard},
    statements::bind_columns,
    writer::KEEP_RECEIPTS,
};
use crate::{
    model::{Micros, Position, SECOND, StreamId, Task},
    store::{Due, Garbage, Result, Upkeep, columns::Fields, upkeep::producer_key},
};

/// A search of the whole queues is followed by this many times its length without one.
const REST_AFTER_SEARCH: u32 = 50;
/// An entry may be added for a time just past, by a transaction that began then.
const LATE_ENTRIES: Micros = SECOND;

/// Where searches of the queues that are ordered by time begin.
///
/// While any session holds a snapshot, finished entries pile up at the front of each queue, and a search from the
/// very beginning passes over them all. Once that gets slow, most searches begin just before the first entry that
/// is still waiting. An entry that is added even earlier is found by the next whole search.
#[derive(Clone, Copy)]
pub(super) struct QueueStart {
    pub time: Micros,
    /// Each task has its own, since one that waits for the bucket keeps its first entry for long.
    pub tasks: [Micros; Task::ALL.len()],
    whole_search_at: Instant,
}

impl Default for QueueStart {
    fn default() -> Self {
        Self::at_the_beginning(Instant::now())
    }
}

impl QueueStart {
    fn at_the_beginning(whole_search_at: Instant) -> Self {
        // Before every entry, with room to subtract from it.
        let time = Micros::MIN / 2;
        Self { time, tasks: [time; _], whole_search_at }
    }
}

/// Binds the keys and leases of claimed entries as the first three parameters.
fn about<'a, 'q>(claims: impl Iterator<Item = &'a Garbage> + Clone, query: Query<'q>) -> Query<'q> {
    bind_columns!(query, claims.clone(), |claim| Some(claim.stream), |claim| Some(claim.position), |claim| {
        Some(claim.lease)
    })
}

/// As literals, since behind a pooler a statement with parameters takes a transaction.
fn with_values(sql: &str, values: impl IntoIterator<Item = String>) -> String {
    (1..).zip(values).fold(sql.to_owned(), |sql, (number, value)| sql.replace(&format!("${number}"), &value))
}

impl PgShard {
    pub(super) fn queue_start(&self) -> QueueStart {
        *self.database.queue_starts[self.index].lock()
    }

    /// The last column is how long the statement took.
    fn due_sql(&self, from: &QueueStart) -> String {
        let values = [from.time.to_string(), KEEP_RECEIPTS.to_string(), format!("ARRAY{:?}", from.tasks)];
        let due = with_values(include_str!("sql/due.sql"), values);
        let took = "tailwater.micros(clock_timestamp()) - tailwater.micros(statement_timestamp())";
        if !self.is_home() {
            return in_shard(&format!("SELECT *, {took} FROM ({due}) AS due"), self.index);
        }
        let values = [from.time.to_string()].into_iter().chain(self.database.outbox_front.lock().literals());
        let at_home = with_values(include_str!("sql/due_at_home.sql"), values);
        format!("SELECT *, {took} FROM ({due}) AS due, ({at_home}) AS at_home")
    }

    async fn count(&self, query: Query<'_>) -> Result<usize> {
        Ok(only(&self.pool().upkeep(query).await?)?.int(0)? as usize)
    }
}

#[async_trait]
impl Upkeep for PgShard {
    async fn due(&self) -> Result<Due> {
        let last = self.queue_start();
        let is_whole = last.whole_search_at <= Instant::now();
        let from = if is_whole { QueueStart::at_the_beginning(last.whole_search_at) } else { last };
        let pool = self.pool();
        let rows = pool.fetch_plain(Borrower::Writer, &self.due_sql(&from)).await?;
        let row = only(&rows)?;
        if row.flag(Due::AFTER)? {
            return Err(pool.abandon_server());
        }
        let (mut due, now) = (Due::from_row(row)?, row.int(0)?);
        if self.is_home() {
            due = due.with_home(row, Due::AFTER + 1)?;
            *self.database.outbox_front.lock() = Front::from_row(row, Due::AFTER + 4)?;
        }

        let took = Duration::from_micros(row.int(row.len() - 1)?.max(0) as u64);
        let whole_search_at =
            if is_whole { Instant::now() + took * REST_AFTER_SEARCH } else { last.whole_search_at };
        let start_for = |wait: Option<Micros>| now + wait.unwrap_or(0).min(0) - LATE_ENTRIES;
        let waits =
            [due.garbage, due.ephemeral, due.receipts_and_keys, due.subscription].into_iter().flatten();
        *self.database.queue_starts[self.index].lock() = match whole_search_at
            < Instant::now() + Duration::from_secs(1)
        {
            true => QueueStart::at_the_beginning(whole_search_at),
            false => {
                QueueStart { time: start_for(waits.min()), tasks: due.tasks.map(start_for), whole_search_at }
            }
        };
        Ok(due)
    }

    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, bool)>> {
        let query = self.query(include_str!("sql/claim_garbage.sql")).bind(limit as i64).bind(Garbage::LEASE);
        let rows = self.pool().upkeep(query.bind(grace).bind(self.queue_start().time)).await?;
        rows.iter().map(|row| Ok((Garbage::from_row(row)?, row.flag(4)?))).collect()
    }

    async fn free(
        &self,
        claims: &[(Garbage, Range<Position>)],
        each: usize,
        look_every: Micros,
    ) -> Result<Vec<Garbage>> {
        let query =
            about(claims.iter().map(|(claim, _)| claim), self.query(include_str!("sql/free_garbage.sql")));
        let query =
            bind_columns!(query, claims.iter(), |(_, range)| Some(range.start), |(_, range)| Some(range.end));
        let query = query.bind(each as i64).bind(each.div_ceil(Garbage::ROWS_PER_SEGMENT) as i64);
        let mut checkout = self.pool().begin(Borrower::Reader, NO_FLUSH).await?;
        let freed = async {
            let mut rows = query.bind(Garbage::LEASE).fetch_all(checkout.connection()).await?;
            let is_object = |row: &mut PgRow| matches!(row.maybe_int(5), Ok(Some(_)));
            let objects = Vec::from_iter(rows.extract_if(.., is_object));
            if !objects.is_empty() {
                let paths = Vec::from_iter(objects.iter().map(|row| row.maybe_text(4).ok().flatten()));
                let ids = Vec::from_iter(objects.iter().map(|row| row.int(5).ok()));
                let note = self.query(include_str!("sql/note_remains.sql")).bind(paths).bind(&ids);
                note.execute(checkout.connection()).await?;
                let queue = self.query(include_str!("sql/queue_objects.sql")).bind(&ids).bind(look_every);
                queue.execute(checkout.connection()).await?;
            }
            Ok(rows)
        };
        let freed = freed.await;
        checkout.finish(freed).await?.iter().map(Garbage::from_row).collect()
    }

    async fn give_up_garbage(&self, claims: &[Garbage], grace: Micros) -> Result<()> {
        let query = about(claims.iter(), self.query(include_str!("sql/give_up_garbage.sql")));
        self.pool().upkeep(query.bind(Garbage::LEASE + grace)).await.map(drop)
    }

    async fn finish_garbage(&self, claims: &[Garbage]) -> Result<()> {
        let query = about(claims.iter(), self.query(include_str!("sql/finish_garbage.sql")));
        self.pool().upkeep(query).await.map(drop)
    }

    async fn put_off_garbage(&self, claim: &Garbage) -> Result<()> {
        let sql = "WITH kept AS (UPDATE tailwater.garbage SET freed_to = 0, due_at = $3 + $4
                                 WHERE stream_id = $1 AND position = $2 AND due_at = $3 RETURNING stream_id)
                   DELETE FROM tailwater.garbage
                   WHERE stream_id = (SELECT stream_id FROM kept) AND position < $2 AND due_at > $3 + $5";
        let query = self.query(sql).bind(claim.stream).bind(claim.position).bind(claim.lease);
        self.pool().upkeep(query.bind(Garbage::PUT_OFF).bind(Garbage::LEASE)).await.map(drop)
    }

    async fn find_orphans(&self, limit: usize) -> Result<Option<usize>> {
        let rows =
            self.pool().upkeep(self.query(include_str!("sql/find_orphans.sql")).bind(limit as i64)).await?;
        rows.first().map(|row| Ok(row.int(0)? as usize)).transpose()
    }

    async fn inherited_ranges(&self, stream: StreamId, limit: usize) -> Result<Vec<Range<Position>>> {
        if self.has_shards() {
            return forks::inherited_ranges(self, stream, limit).await;
        }
        let query = self.query(include_str!("sql/inherited_ranges.sql"));
        let rows = self.pool().rows(query.bind(stream).bind(limit as i64), two_numbers).await?;
        Ok(rows.into_iter().map(|(start, end)| start..end).collect())
    }

    async fn idle_producers(
        &self,
        cutoffs: &[(StreamId, Micros)],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(StreamId, Bytes)>> {
        let query = self.query(
            "SELECT c.stream_id, idle.id
             FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS c (stream_id, cutoff, number),
             LATERAL (SELECT id FROM tailwater.producers
                      WHERE stream_id = c.stream_id AND id > CASE WHEN c.number = 1 THEN $3 ELSE '' END
                        AND used_at < c.cutoff
                      ORDER BY id LIMIT $4) AS idle
             LIMIT $4",
        );
        let query = query.bind(cutoffs.iter().map(|(stream, _)| *stream).bind_iter());
        let query = query.bind(cutoffs.iter().map(|(_, cutoff)| *cutoff).bind_iter());
        self.pool().rows(query.bind(after).bind(limit as i64), producer_key).await
    }

    async fn free_ephemeral(&self, streams: &[StreamId], limit: usize) -> Result<usize> {
        let expired =
            self.query(include_str!("sql/free_expired.sql")).bind(limit as i64).bind(self.queue_start().time);
        let freed = self.count(expired).await?;
        if streams.is_empty() {
            return Ok(freed);
        }
        let overflow = self.query(include_str!("sql/free_overflow.sql"));
        Ok(freed + self.count(overflow.bind(streams).bind((limit - freed) as i64)).await?)
    }

    async fn free_receipts_and_keys(&self, limit: usize) -> Result<usize> {
        let query = self.query(include_str!("sql/free_receipts.sql")).bind(limit as i64);
        self.count(query.bind(self.queue_start().time).bind(KEEP_RECEIPTS)).await
    }
}
