//! Transactions that reach past one shard: a fork and its source, or a stream and the outbox.
//!
//! They run on the coordinator, which passes each statement on and commits in two phases.

use std::{borrow::Cow, collections::BTreeMap};

use sqlx::AssertSqlSafe;

use crate::{
    model::{Changes, Moment, StreamPath},
    store::{
        Result,
        postgres::{
            connect::{PLANS_FOR_SHARDS, SESSION},
            pool::{Borrower, Checkout},
            shard::PgShard,
        },
    },
};

/// Begins one, with these `SET LOCAL` commands.
pub async fn begin(shard: &PgShard, settings: &str) -> Result<Checkout> {
    let database = &shard.database;
    if !database.workers.as_ref().is_some_and(|workers| workers.is_citus) {
        return database.pool.begin(Borrower::Writer, settings).await;
    }
    // Citus takes two phases only if it has seen writes on two servers, and it does not see those to a plain table such as
    // the outbox. So there is a write to a table on the coordinator that it does manage.
    let first = "DELETE FROM tailwater.two_phase_commit; SET LOCAL citus.propagate_set_commands = local";
    let mut checkout = database.pool.begin(Borrower::Writer, first).await?;
    // Citus passes on the whole message that holds a SET, so these go apart. The time-out frees the heads on one worker if
    // the coordinator is left waiting for another. What `begin_write` sets reaches no worker, and each worker's half must be
    // safe before the coordinator decides to commit.
    let for_workers = SESSION.into_iter().chain([
        PLANS_FOR_SHARDS,
        ("idle_in_transaction_session_timeout", "5s"),
        ("synchronous_commit", "on"),
    ]);
    let for_workers =
        String::from_iter(for_workers.map(|(name, value)| format!("SET LOCAL {name} = '{value}';")));
    match sqlx::raw_sql(AssertSqlSafe(for_workers + settings)).execute(checkout.connection()).await {
        Ok(_) => Ok(checkout),
        Err(error) => Err(checkout.fail(error).await),
    }
}

/// In one order everywhere, so that two transactions cannot deadlock. `own` is always among them.
pub fn paths_by_shard(own: &PgShard, paths: &[StreamPath]) -> Vec<(PgShard, Vec<StreamPath>)> {
    let mut groups = BTreeMap::from([(own.index, Vec::new())]);
    paths
        .iter()
        .for_each(|path| groups.entry(own.database.sharding.of_path(path)).or_default().push(path.clone()));
    groups.into_iter().map(|(index, paths)| (own.sibling(index), paths)).collect()
}

/// What a batch changes in one shard, on that shard's clock. `is_only` says that the batch has locked no other.
pub fn part_of<'a>(changes: &'a Changes, shard: &PgShard, moment: Moment, is_only: bool) -> Cow<'a, Changes> {
    if is_only {
        return Cow::Borrowed(changes);
    }
    let is_in_shard = |stream: &i64| shard.database.sharding.of(*stream) == shard.index;
    Cow::Owned(Changes {
        moment,
        save_by: changes.save_by.saturating_add(moment.now - changes.moment.now),
        must_flush: changes.must_flush,
        streams: changes.streams.iter().filter(|change| is_in_shard(&change.head.id())).cloned().collect(),
        removed: changes.removed.iter().copied().filter(is_in_shard).collect(),
        released: changes.released.iter().copied().filter(is_in_shard).collect(),
        unforked: Vec::new(),
        delivered: Vec::new(),
    })
}
