//! Background statements. They share the writer's connection, so each is kept short.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::shared::{Sqlite, json_list, now};
use crate::{
    model::{Micros, Position, StreamId, round_up},
    store::{Due, Garbage, Result, Upkeep, columns::Fields, upkeep::producer_key},
};

fn keys(claims: &[Garbage]) -> String {
    json_list(claims.iter().map(|claim| (claim.stream, claim.position, claim.lease)))
}

#[async_trait]
impl Upkeep for Sqlite {
    // On the writer's connection, which has counted every change.
    async fn due(&self) -> Result<Due> {
        let query = sqlx::query(include_str!("sql/due.sql"));
        let first_expiry = self.windows.lock().first_expiry();
        let row = query.bind(now()).bind(first_expiry).bind(self.boot).fetch_one(&self.writer).await?;
        Due::from_row(&row)?.with_home(&row, Due::AFTER)
    }

    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, bool)>> {
        let query = sqlx::query(
            "UPDATE garbage SET due_at = $3
             WHERE (stream_id, position) IN (SELECT stream_id, position FROM garbage WHERE due_at <= $1 ORDER BY due_at LIMIT $2)
             RETURNING stream_id, position, freed_to, due_at, EXISTS (SELECT 1 FROM streams WHERE id = stream_id AND forks > 0)",
        );
        let query = query.bind(now() - grace).bind(limit as i64).bind(now() + Garbage::LEASE);
        query
            .fetch_all(&self.writer)
            .await?
            .iter()
            .map(|row| Ok((Garbage::from_row(row)?, row.flag(4)?)))
            .collect()
    }

    async fn free(
        &self,
        claims: &[(Garbage, Range<Position>)],
        each: usize,
        look_every: Micros,
    ) -> Result<Vec<Garbage>> {
        let claims = json_list(
            claims
                .iter()
                .map(|(claim, range)| (claim.stream, claim.position, claim.lease, range.start, range.end)),
        );
        let query = sqlx::query(include_str!("sql/free_garbage.sql")).bind(claims).bind(each as i64);
        let query = query.bind(each.div_ceil(Garbage::ROWS_PER_SEGMENT) as i64).bind(now() + Garbage::LEASE);
        self.atomically(query.bind(round_up(now(), look_every)))
            .await?
            .iter()
            .map(Garbage::from_row)
            .collect()
    }

    async fn give_up_garbage(&self, claims: &[Garbage], grace: Micros) -> Result<()> {
        let sql = "UPDATE garbage SET due_at = due_at - $2
                   WHERE (stream_id, position, due_at) IN (SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each($1))";
        sqlx::query(sql).bind(keys(claims)).bind(Garbage::LEASE + grace).execute(&self.writer).await?;
        Ok(())
    }

    async fn finish_garbage(&self, claims: &[Garbage]) -> Result<()> {
        self.atomically(sqlx::query(include_str!("sql/finish_garbage.sql")).bind(keys(claims)))
            .await
            .map(drop)
    }

    async fn put_off_garbage(&self, claim: &Garbage) -> Result<()> {
        let sql = "UPDATE garbage SET freed_to = 0, due_at = $3 + $4 WHERE stream_id = $1 AND position = $2 AND due_at = $3;
                   DELETE FROM garbage WHERE changes() > 0 AND stream_id = $1 AND position < $2 AND due_at > $3 + $5";
        let query = sqlx::query(sql).bind(claim.stream).bind(claim.position).bind(claim.lease);
        query.bind(Garbage::PUT_OFF).bind(Garbage::LEASE).execute(&self.writer).await?;
        Ok(())
    }

    async fn inherited_ranges(&self, stream: StreamId, limit: usize) -> Result<Vec<Range<Position>>> {
        let query = sqlx::query_as::<_, (Position, Position)>(
            "WITH RECURSIVE forks (id, start, upto) AS (
                 SELECT id, start, fork_position FROM streams WHERE source_id = $1
                 UNION ALL
                 SELECT s.id, s.start, min(f.upto, s.fork_position) FROM forks f JOIN streams s ON s.source_id = f.id)
             SELECT start, max(upto) FROM forks WHERE start < upto GROUP BY start ORDER BY start LIMIT $2",
        );
        let rows = query.bind(stream).bind(limit as i64).fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(start, end)| start..end).collect())
    }

    async fn idle_producers(
        &self,
        cutoffs: &[(StreamId, Micros)],
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(StreamId, Bytes)>> {
        let query = sqlx::query(
            "SELECT p.stream_id, p.id FROM json_each($1) AS c CROSS JOIN producers p
             ON p.stream_id = c.value ->> 0 AND p.id > iif(c.key = 0, $2, x'') AND p.used_at < c.value ->> 1 LIMIT $3",
        );
        let query = query.bind(json_list(cutoffs.iter().map(|(stream, cutoff)| vec![*stream, *cutoff])));
        query
            .bind(after)
            .bind(limit as i64)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(producer_key)
            .collect()
    }

    async fn free_receipts_and_keys(&self, limit: usize) -> Result<usize> {
        let sql = "DELETE FROM keys WHERE (stream_id, name) IN
                       (SELECT stream_id, name FROM keys WHERE expires_at <= $1 ORDER BY expires_at LIMIT $2)";
        Ok(sqlx::query(sql).bind(now()).bind(limit as i64).execute(&self.writer).await?.rows_affected()
            as usize)
    }

    async fn free_ephemeral(&self, _: &[StreamId], limit: usize) -> Result<usize> {
        Ok(self.windows.lock().sweep(now(), limit))
    }
}
