//! Makes sure that a standby has what an answer tells of, where a commit's own success does not show that.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    pool::{Borrower, Pool},
    shard::PgShard,
};
use crate::store::Result;

/// Somebody may have cancelled a commit that has waited this long.
const SLOW_COMMIT: Duration = Duration::from_millis(500);

impl Pool {
    /// One of the node's few ids for writes outside the batches. With several, those writes can share a flush.
    pub fn writer_id(&self) -> i64 {
        self.id ^ if self.is_short_of_slots() { 0 } else { fastrand::i64(0..4) }
    }
}

impl PgShard {
    /// Returns once all that has been committed is as safe as the database is set to make it.
    pub async fn wait_until_safe(&self, borrower: Borrower) -> Result<()> {
        loop {
            let query = self.query("SELECT tailwater.wait_until_safe($1)").bind(self.pool().writer_id());
            let mut checkout = self.for_a_write(borrower).await?;
            let sent_at = Instant::now();
            let done = query.execute(checkout.connection()).await;
            checkout.finish(done).await?;
            if sent_at.elapsed() < SLOW_COMMIT {
                return Ok(());
            }
        }
    }

    /// A commit whose wait for a standby is cancelled reports success, with a warning that the driver drops.
    pub async fn check_commit(&self, borrower: Borrower, sent_at: Instant) -> Result<()> {
        if sent_at.elapsed() < SLOW_COMMIT { Ok(()) } else { self.wait_until_safe(borrower).await }
    }
}
