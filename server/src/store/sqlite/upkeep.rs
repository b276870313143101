//! Background statements. They share the writer's connection, so each is kept short.

use std::ops::Range;

use async_trait::async_trait;

use super::{Sqlite, json_list, now};
use crate::{
    model::{Micros, Position, StreamId, StreamPath},
    store::{GARBAGE_LEASE, Garbage, Result, Upkeep},
};

#[async_trait]
impl Upkeep for Sqlite {
    async fn ended(&self, limit: usize) -> Result<Vec<(StreamPath, Micros)>> {
        let query = sqlx::query_as::<_, (String, Micros)>(
            "SELECT path, iif(deadline = 0, 0, $1 - max(deadline, created_at)) FROM streams INDEXED BY streams_due
             WHERE (deadline > 0 OR (deadline = 0 AND forks = 0)) AND deadline <= $1 ORDER BY deadline LIMIT $2",
        );
        let rows = query.bind(now()).bind(limit as i64).fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(path, late)| (StreamPath::stored(&path), late)).collect())
    }

    async fn claim_garbage(&self, grace: Micros, limit: usize) -> Result<Vec<(Garbage, Micros)>> {
        let now = now();
        let query = sqlx::query_as::<_, (StreamId, Position, Micros)>(
            "SELECT stream_id, position, $1 - due_at FROM garbage WHERE due_at <= $1 ORDER BY due_at LIMIT $2",
        );
        let rows = query.bind(now - grace).bind(limit as i64).fetch_all(&self.readers).await?;
        if !rows.is_empty() {
            let query = sqlx::query(
                "UPDATE garbage SET due_at = $1
                 WHERE (stream_id, position) IN (SELECT value ->> 0, value ->> 1 FROM json_each($2))",
            );
            let keys = json_list(rows.iter().map(|(stream, position, _)| vec![*stream, *position]));
            query.bind(now + GARBAGE_LEASE).bind(keys).execute(&self.writer).await?;
        }
        Ok(rows.into_iter().map(|(stream, position, late)| (Garbage { stream, position }, late)).collect())
    }

    async fn finish_garbage(&self, garbage: Garbage) -> Result<()> {
        let query = sqlx::query("DELETE FROM garbage WHERE stream_id = $1 AND position <= $2");
        query.bind(garbage.stream).bind(garbage.position).execute(&self.writer).await?;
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

    async fn free_chunks(&self, stream: StreamId, range: Range<Position>, limit: usize) -> Result<usize> {
        let query = sqlx::query(
            "DELETE FROM chunks WHERE rowid IN (
                 SELECT rowid FROM chunks
                 WHERE stream_id = $1 AND position >= $2 AND position < $3 AND position + length(data) <= $3
                 ORDER BY position LIMIT $4)",
        );
        let query = query.bind(stream).bind(range.start).bind(range.end).bind(limit as i64);
        Ok(query.execute(&self.writer).await?.rows_affected() as usize)
    }

    async fn free_producers(&self, cutoffs: &[(StreamId, Micros)], limit: usize) -> Result<usize> {
        let query = sqlx::query(
            "DELETE FROM producers WHERE (stream_id, id) IN (
                 SELECT p.stream_id, p.id FROM json_each($1) AS c
                 CROSS JOIN producers p ON p.stream_id = c.value ->> 0 AND p.used_at < c.value ->> 1 LIMIT $2)",
        );
        let query = query.bind(json_list(cutoffs.iter().map(|(stream, cutoff)| vec![*stream, *cutoff])));
        Ok(query.bind(limit as i64).execute(&self.writer).await?.rows_affected() as usize)
    }

    async fn free_ephemeral(&self, _: &[StreamId], limit: usize) -> Result<usize> {
        Ok(self.windows.lock().sweep(now(), limit))
    }
}
