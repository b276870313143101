//! Runs each kind of background work whenever it is due.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::timeout;

use super::{
    archiving, erasure, garbage, objects, packing, producers, retention,
    steps::{self, HasMore, STEP_TIMEOUT, STREAMS_PER_STEP, Upkeep},
};
use crate::{
    model::{Micros, SECOND, Task},
    store::{self, Due},
    streams::{budget::PerServer, failure::Failure, node::Node, read::Data, write::Writes},
};

/// While nodes have different rules, the queue follows each node's for this long in turn.
const TURN_OF_RULES: Micros = 5 * SECOND;

/// Returns one for each shard, and for the home schema.
pub fn start(node: &Arc<Node>, data: &Arc<Data>, writes: &Arc<Writes>) -> Vec<Arc<Upkeep>> {
    let trims_put_off = Arc::default();
    let of_shard = |shard| Arc::new(Upkeep::new(shard, node, data, writes, Arc::clone(&trims_put_off)));
    let all = Vec::from_iter((0..=node.home()).map(of_shard));
    repeat(
        &all,
        "reaping ended streams",
        |_, due| due.of(Task::Expiry),
        |upkeep| async move { Ok(upkeep.take_turn(Task::Expiry, STREAMS_PER_STEP, steps::reap).await?.has_more) },
    );
    repeat(
        &all,
        "retention",
        |_, due| due.of(Task::Retention),
        |upkeep| async move {
            Ok(upkeep.take_turn(Task::Retention, STREAMS_PER_STEP, retention::trim).await?.has_more)
        },
    );
    repeat(
        &all,
        "forgetting idle producers",
        |_, due| due.of(Task::Producers),
        |upkeep| async move {
            Ok(upkeep.take_turn(Task::Producers, STREAMS_PER_STEP, producers::forget).await?.has_more)
        },
    );
    repeat(
        &all,
        "packing",
        |_, due| due.sweep.or(due.of(Task::Packing)),
        |upkeep| async move { packing::step(&upkeep).await },
    );
    repeat(
        &all,
        "archiving",
        |_, due| due.of(Task::Archiving),
        |upkeep| async move { archiving::step(&upkeep).await },
    );
    repeat(
        &all,
        "erasure",
        |_, due| due.of(Task::Erasure),
        |upkeep| async move {
            Ok(upkeep.take_turn(Task::Erasure, erasure::ERASURES_PER_TURN, erasure::erase).await?.has_more)
        },
    );
    if node.bucket.is_some() {
        repeat(&all, "tidying the archive", objects::how_soon, |upkeep| async move {
            objects::step(&upkeep).await
        });
    }
    repeat(
        &all,
        "freeing deleted data",
        |_, due| garbage::how_soon(due),
        |upkeep| async move { garbage::collect(&upkeep).await },
    );
    repeat(
        &all,
        "freeing ephemeral data",
        |upkeep, due| upkeep.has_full_windows().then_some(0).or(due.ephemeral),
        |upkeep| async move { upkeep.free_ephemeral().await },
    );
    repeat(
        &all,
        "freeing receipts and keys",
        |_, due| due.receipts_and_keys,
        |upkeep| async move { upkeep.free_receipts_and_keys().await },
    );
    all
}

/// The shards on one server take their steps in turn, which bounds memory and connections.
fn repeat<F>(
    all: &[Arc<Upkeep>],
    what: &'static str,
    how_soon: fn(&Upkeep, &Due) -> Option<Micros>,
    step: fn(Arc<Upkeep>) -> F,
) where
    F: Future<Output = Result<HasMore, Failure>> + Send + 'static,
{
    let Some(node) = all.first().map(|upkeep| &upkeep.node) else { return };
    let turns = PerServer::new(&node.shards, 1);
    for upkeep in all {
        let (upkeep, turns) = (upkeep.clone(), turns.clone());
        node.spawn(async move {
            loop {
                upkeep.node.until_due(upkeep.shard, |due| how_soon(&upkeep, due)).await;
                loop {
                    let _turn = turns.of(&*upkeep.store).take(1).await;
                    match timeout(STEP_TIMEOUT, step(upkeep.clone()))
                        .await
                        .unwrap_or(Err(Failure::Unavailable))
                    {
                        Ok(true) => tokio::task::yield_now().await,
                        Ok(false) => break,
                        Err(failure) => {
                            tracing::debug!(%failure, "{what} failed and will be tried again");
                            break upkeep.node.metrics.upkeep_failures.increment(1);
                        }
                    }
                }
            }
        });
    }
}

impl Upkeep {
    /// Asks the store what is due, and has the queue follow this node's rules.
    pub async fn poll(&self) -> store::Result<Due> {
        let mut due = self.store.due().await?;
        if due.rules.is_some_and(|rules| rules != self.rules) {
            let polls = self.polls_under_other_rules.load(Relaxed);
            if self.store.adopt_rules(self.rules, if polls == 0 { 0 } else { TURN_OF_RULES }).await? {
                due.sweep = Some(0);
            }
            self.polls_under_other_rules.store(polls + 1, Relaxed);
            if polls % 600 == 30 && self.shard == 0 {
                tracing::warn!(
                    "another node has other settings for retention, producers, packing or archiving; \
                     background work is slow until all nodes have the same"
                );
            }
        }
        Ok(due)
    }

    /// Those of the shard that is furthest behind.
    pub fn report_lags(&self) {
        let metrics = &self.node.metrics;
        let all = Vec::from_iter((0..=self.node.home()).map(|shard| self.node.due(shard)));
        let least = |wait: &dyn Fn(&Due) -> Option<Micros>| all.iter().filter_map(wait).min();
        let of = |task| least(&|due| due.of(task));
        for (gauge, wait) in [
            (&metrics.expiry_lag, of(Task::Expiry)),
            (
                &metrics.retention_lag,
                [of(Task::Retention), of(Task::Producers), self.trims_put_off.wait()]
                    .into_iter()
                    .flatten()
                    .min(),
            ),
            (&metrics.packing_lag, of(Task::Packing)),
            (&metrics.archiving_lag, of(Task::Archiving)),
            (&metrics.objects_lag, of(Task::Objects).filter(|_| self.node.bucket.is_some())),
            (&metrics.garbage_lag, least(&|due| due.garbage).map(|wait| wait + garbage::GRACE)),
            (&metrics.erasure_lag, of(Task::Erasure)),
            (&metrics.sweep_lag, least(&|due| due.sweep)),
        ] {
            gauge.set(Duration::from_micros(wait.unwrap_or(0).min(0).unsigned_abs()));
        }
    }
}
