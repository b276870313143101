//! Background statements. They skip or lease what they work on, so every node may run them at once.

use std::ops::Range;

use async_trait::async_trait;
use sqlx::{
    postgres::{PgArguments, PgBindIterExt},
    query::Query,
};

use super::Postgres;
use crate::{
    model::{Micros, Position, StreamId, StreamPath},
    store::{GARBAGE_LEASE, Garbage, Result, Upkeep},
};

impl Postgres {
    async fn delete(&self, query: Query<'_, sqlx::Postgres, PgArguments>) -> Result<usize> {
        Ok(query.execute(&mut *self.connection().await?).await?.rows_affected() as usize)
    }
}

#[async_trait]
impl Upkeep for Postgres {
    async fn ended(&self, limit: usize) -> Result<Vec<(StreamPath, Micros)>> {
        let query = sqlx::query_as::<_, (String, Micros)>(concat!(
            "SELECT path, CASE WHEN deadline = 0 THEN 0 ELSE ",
            now!(),
            " - greatest(deadline, created_at) END FROM tailwater.streams
             WHERE (deadline > 0 OR (deadline = 0 AND forks = 0)) AND deadline <= ",
            now!(),
            " ORDER BY deadline LIMIT $1"
        ));
        let rows = query.bind(limit as i64).fetch_all(&mut *self.connection().await?).await?;
        Ok(rows.into_iter().map(|(path, late)| (StreamPath::stored(&path), late)).collect())
    }

    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, Micros)>> {
        let query = sqlx::query_as::<_, (StreamId, Position, Micros)>(concat!(
            "WITH due AS MATERIALIZED (SELECT * FROM tailwater.garbage WHERE due_at <= ",
            now!(),
            " - $3 ORDER BY due_at LIMIT $1 FOR UPDATE SKIP LOCKED)
             UPDATE tailwater.garbage g SET due_at = $2 + ",
            now!(),
            " FROM due WHERE g.stream_id = due.stream_id AND g.position = due.position
             RETURNING g.stream_id, g.position, g.due_at - $2 - $3 - due.due_at"
        ));
        let query = query.bind(limit as i64).bind(GARBAGE_LEASE).bind(grace);
        let rows = query.fetch_all(&mut *self.connection().await?).await?;
        Ok(rows.into_iter().map(|(stream, position, late)| (Garbage { stream, position }, late)).collect())
    }

    async fn finish_garbage(&self, garbage: Garbage) -> Result<()> {
        let query = sqlx::query(
            "DELETE FROM tailwater.garbage WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tailwater.garbage WHERE stream_id = $1 AND position <= $2 FOR UPDATE SKIP LOCKED))",
        );
        self.delete(query.bind(garbage.stream).bind(garbage.position)).await.map(drop)
    }

    async fn inherited_ranges(&self, stream: StreamId, limit: usize) -> Result<Vec<Range<Position>>> {
        let query = sqlx::query_as::<_, (Position, Position)>(
            "WITH RECURSIVE forks (id, start, upto) AS (
                 SELECT id, start, fork_position FROM tailwater.streams WHERE source_id = $1
                 UNION ALL
                 SELECT s.id, s.start, least(f.upto, s.fork_position)
                 FROM forks f JOIN tailwater.streams s ON s.source_id = f.id)
             SELECT start, max(upto) FROM forks WHERE start < upto GROUP BY start ORDER BY start LIMIT $2",
        );
        let rows = query.bind(stream).bind(limit as i64).fetch_all(&mut *self.connection().await?).await?;
        Ok(rows.into_iter().map(|(start, end)| start..end).collect())
    }

    async fn free_chunks(&self, stream: StreamId, range: Range<Position>, limit: usize) -> Result<usize> {
        let query = sqlx::query(
            "DELETE FROM tailwater.chunks WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tailwater.chunks
                 WHERE stream_id = $1 AND position >= $2 AND position < $3 AND position + length(data) <= $3
                 ORDER BY position LIMIT $4))",
        );
        // Without SKIP LOCKED: a short count must mean that no row is left.
        self.delete(query.bind(stream).bind(range.start).bind(range.end).bind(limit as i64)).await
    }

    async fn free_producers(&self, cutoffs: &[(StreamId, Micros)], limit: usize) -> Result<usize> {
        let query = sqlx::query(
            "DELETE FROM tailwater.producers WHERE ctid = ANY (ARRAY(
                 SELECT idle.ctid FROM unnest($1::bigint[], $2::bigint[]) AS c (stream_id, cutoff),
                 LATERAL (SELECT ctid FROM tailwater.producers WHERE stream_id = c.stream_id AND used_at < c.cutoff
                          FOR UPDATE SKIP LOCKED) AS idle
                 LIMIT $3))",
        );
        let query = query.bind(cutoffs.iter().map(|(stream, _)| *stream).bind_iter());
        self.delete(query.bind(cutoffs.iter().map(|(_, cutoff)| *cutoff).bind_iter()).bind(limit as i64))
            .await
    }

    async fn free_ephemeral(&self, streams: &[StreamId], limit: usize) -> Result<usize> {
        let expired = sqlx::query(concat!(
            "DELETE FROM tailwater.ephemeral WHERE ctid = ANY (ARRAY(
                 SELECT ctid FROM tailwater.ephemeral WHERE expires_at <= ",
            now!(),
            " ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))"
        ));
        let freed = self.delete(expired.bind(limit as i64)).await?;
        if streams.is_empty() {
            return Ok(freed);
        }
        // Everything before a stream's first kept row, so that the rows in its window are not visited.
        let overflow = sqlx::query(concat!(
            "DELETE FROM tailwater.ephemeral WHERE ctid = ANY (ARRAY(
                 SELECT dropped.ctid FROM unnest($1::bigint[]) AS c (id) LEFT JOIN tailwater.streams s USING (id),
                 LATERAL (SELECT ctid FROM tailwater.ephemeral WHERE stream_id = c.id AND last_tick < coalesce(
                              (SELECT last_tick FROM tailwater.ephemeral
                               WHERE stream_id = s.id AND (kept_until_bytes >= s.ephemeral_bytes OR safe_until > ",
            now!(),
            ") ORDER BY last_tick LIMIT 1), 9223372036854775807) FOR UPDATE SKIP LOCKED) AS dropped
                 LIMIT $2))"
        ));
        Ok(freed + self.delete(overflow.bind(streams).bind((limit - freed) as i64)).await?)
    }
}
