//! Background statements. They skip or lease what they work on, so every node may run them at once.

use std::{ops::Range, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::postgres::PgBindIterExt;
use tokio::time::Instant;

use super::{
    pool::{Borrower, Query, only, two_numbers},
    shared::{Postgres, QueueStart},
    statements::bind_columns,
    writer::KEEP_RECEIPTS,
};
use crate::{
    model::{Micros, Position, SECOND, StreamId},
    store::{Due, Garbage, Result, Upkeep, columns::Fields, upkeep::producer_key},
};

/// A search of the whole queues is followed by this many times its length without one.
const REST_AFTER_SEARCH: u32 = 50;
/// An entry may be added for a time just past, by a transaction that began then.
const LATE_ENTRIES: Micros = SECOND;

/// A statement about claimed entries, whose keys and leases are its first three parameters.
fn about<'a, 'q>(claims: impl Iterator<Item = &'a Garbage> + Clone, sql: &'static str) -> Query<'q> {
    bind_columns!(
        sqlx::query(sql),
        claims.clone(),
        |claim| Some(claim.stream),
        |claim| Some(claim.position),
        |claim| Some(claim.lease)
    )
}

impl Postgres {
    async fn count(&self, query: Query<'_>) -> Result<usize> {
        Ok(only(&self.pool.upkeep(query).await?)?.int(0)? as usize)
    }
}

#[async_trait]
impl Upkeep for Postgres {
    async fn due(&self) -> Result<Due> {
        let last = *self.queue_start.lock();
        let is_whole = last.whole_search_at <= Instant::now();
        let from = if is_whole { QueueStart::at_the_beginning(last.whole_search_at) } else { last };
        // As literals, since behind a pooler a statement with parameters takes a transaction.
        let values = [from.time.to_string(), KEEP_RECEIPTS.to_string()].into_iter();
        let values = values.chain(self.outbox.front().literals()).chain([format!("ARRAY{:?}", from.tasks)]);
        let with_value =
            |sql: String, (value, number): (String, _)| sql.replace(&format!("${number}"), &value);
        let sql = values.zip(1..).fold(include_str!("sql/due.sql").to_owned(), with_value);
        let rows = self.pool.fetch_plain(Borrower::Writer, &sql).await?;
        let row = only(&rows)?;
        if row.flag(Due::BOOT_COLUMN + 3)? {
            return Err(self.pool.abandon_server());
        }
        self.outbox.note_front(row, Due::BOOT_COLUMN)?;

        let (due, now) = (Due::from_row(row)?, row.int(0)?);
        let took = Duration::from_micros((row.int(Due::BOOT_COLUMN + 4)? - now).max(0) as u64);
        let whole_search_at =
            if is_whole { Instant::now() + took * REST_AFTER_SEARCH } else { last.whole_search_at };
        let start_for = |wait: Option<Micros>| now + wait.unwrap_or(0).min(0) - LATE_ENTRIES;
        let waits =
            [due.garbage, due.ephemeral, due.receipts_and_keys, due.subscription].into_iter().flatten();
        *self.queue_start.lock() = match whole_search_at < Instant::now() + Duration::from_secs(1) {
            true => QueueStart::at_the_beginning(whole_search_at),
            false => {
                QueueStart { time: start_for(waits.min()), tasks: due.tasks.map(start_for), whole_search_at }
            }
        };
        Ok(due)
    }

    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, bool)>> {
        let query =
            sqlx::query(include_str!("sql/claim_garbage.sql")).bind(limit as i64).bind(Garbage::LEASE);
        let rows = self.pool.upkeep(query.bind(grace).bind(self.queue_start())).await?;
        rows.iter().map(|row| Ok((Garbage::from_row(row)?, row.flag(4)?))).collect()
    }

    async fn free(
        &self,
        claims: &[(Garbage, Range<Position>)],
        each: usize,
        look_every: Micros,
    ) -> Result<Vec<Garbage>> {
        let query = about(claims.iter().map(|(claim, _)| claim), include_str!("sql/free_garbage.sql"));
        let query =
            bind_columns!(query, claims.iter(), |(_, range)| Some(range.start), |(_, range)| Some(range.end));
        let query = query.bind(each as i64).bind(each.div_ceil(Garbage::ROWS_PER_SEGMENT) as i64);
        self.pool
            .upkeep(query.bind(Garbage::LEASE).bind(look_every))
            .await?
            .iter()
            .map(Garbage::from_row)
            .collect()
    }

    async fn give_up_garbage(&self, claims: &[Garbage], grace: Micros) -> Result<()> {
        let query = about(claims.iter(), include_str!("sql/give_up_garbage.sql"));
        self.pool.upkeep(query.bind(Garbage::LEASE + grace)).await.map(drop)
    }

    async fn finish_garbage(&self, claims: &[Garbage]) -> Result<()> {
        let query = about(claims.iter(), include_str!("sql/finish_garbage.sql"));
        self.pool.upkeep(query).await.map(drop)
    }

    async fn put_off_garbage(&self, claim: &Garbage) -> Result<()> {
        let sql = "WITH kept AS (UPDATE tailwater.garbage SET freed_to = 0, due_at = $3 + $4
                                 WHERE stream_id = $1 AND position = $2 AND due_at = $3 RETURNING stream_id)
                   DELETE FROM tailwater.garbage
                   WHERE stream_id = (SELECT stream_id FROM kept) AND position < $2 AND due_at > $3 + $5";
        let query = sqlx::query(sql).bind(claim.stream).bind(claim.position).bind(claim.lease);
        self.pool.upkeep(query.bind(Garbage::PUT_OFF).bind(Garbage::LEASE)).await.map(drop)
    }

    async fn find_orphans(&self, limit: usize) -> Result<Option<usize>> {
        let rows =
            self.pool.upkeep(sqlx::query(include_str!("sql/find_orphans.sql")).bind(limit as i64)).await?;
        rows.first().map(|row| Ok(row.int(0)? as usize)).transpose()
    }

    async fn inherited_ranges(&self, stream: StreamId, limit: usize) -> Result<Vec<Range<Position>>> {
        let query = sqlx::query(include_str!("sql/inherited_ranges.sql"));
        let rows = self.pool.rows(query.bind(stream).bind(limit as i64), two_numbers).await?;
        Ok(rows.into_iter().map(|(start, end)| start..end).collect())
    }

    async fn idle_producers(
        &self,
        cutoffs: &[(StreamId, Micros)],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(StreamId, Bytes)>> {
        let query = sqlx::query(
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
        self.pool.rows(query.bind(after).bind(limit as i64), producer_key).await
    }

    async fn free_ephemeral(&self, streams: &[StreamId], limit: usize) -> Result<usize> {
        let expired =
            sqlx::query(include_str!("sql/free_expired.sql")).bind(limit as i64).bind(self.queue_start());
        let freed = self.count(expired).await?;
        if streams.is_empty() {
            return Ok(freed);
        }
        let overflow = sqlx::query(include_str!("sql/free_overflow.sql"));
        Ok(freed + self.count(overflow.bind(streams).bind((limit - freed) as i64)).await?)
    }

    async fn free_receipts_and_keys(&self, limit: usize) -> Result<usize> {
        let query = sqlx::query(include_str!("sql/free_receipts.sql")).bind(limit as i64);
        self.count(query.bind(self.queue_start()).bind(KEEP_RECEIPTS)).await
    }
}
