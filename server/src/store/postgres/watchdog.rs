//! Looks at what keeps this node from writing: a node that has frozen in a transaction, a missing standby, or a worker
//! that is down or has given a shard away.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{OptionFuture, join_all};
use tokio::time::{Instant, sleep};

use super::{hints::in_time, pool::Borrower, shared::Database};
use crate::store::columns::Fields;

const INTERVAL: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

pub(super) async fn run(database: &Database) {
    let workers = database.workers.as_ref().map(|workers| workers.watch(&database.pool));
    tokio::join!(watch_locks(database), OptionFuture::from(workers));
}

async fn watch_locks(database: &Database) {
    let mut may_warn_at = Instant::now();
    loop {
        sleep(INTERVAL).await;
        let mut blocked = database.pools();
        blocked.retain(|pool| pool.was_blocked.swap(false, Relaxed));
        // A worker's rows may be held by a transaction on the coordinator.
        if !blocked.is_empty() && !blocked.iter().any(|pool| Arc::ptr_eq(pool, &database.pool)) {
            blocked.push(database.pool.clone());
        }
        let ended = blocked
            .iter()
            .map(|pool| in_time(pool.fetch_plain(Borrower::Writer, include_str!("sql/end_stalled.sql"))));
        for row in join_all(Vec::from_iter(ended)).await.into_iter().flatten().flatten() {
            let pid = row.int(0).ok();
            if row.flag(1).unwrap_or_default() {
                tracing::warn!(
                    pid,
                    "ended the database connection of a node that stalled while holding locks"
                );
            } else if may_warn_at <= Instant::now() {
                may_warn_at = Instant::now() + WARNING_INTERVAL;
                tracing::warn!(pid, "writes are waiting for a synchronous standby; bring one back");
            }
        }
    }
}
