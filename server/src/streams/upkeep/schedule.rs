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
    streams::{failure::Failure, node::Node, read::Data, write::Writes},
};

/// While nodes have different rules, the queue follows each node's for this long in turn.
const TURN_OF_RULES: Micros = 5 * SECOND;

impl Upkeep {
    pub fn start(node: &Arc<Node>, data: &Arc<Data>, writes: &Arc<Writes>) -> Arc<Self> {
        let upkeep = Arc::new(Self::new(node, data, writes));
        upkeep.repeat(
            "reaping ended streams",
            |_, due| due.of(Task::Expiry),
            |upkeep| async move {
                Ok(upkeep.take_turn(Task::Expiry, STREAMS_PER_STEP, steps::reap).await?.has_more)
            },
        );
        upkeep.repeat(
            "retention",
            |_, due| due.of(Task::Retention),
            |upkeep| async move {
                Ok(upkeep.take_turn(Task::Retention, STREAMS_PER_STEP, retention::trim).await?.has_more)
            },
        );
        upkeep.repeat(
            "forgetting idle producers",
            |_, due| due.of(Task::Producers),
            |upkeep| async move {
                Ok(upkeep.take_turn(Task::Producers, STREAMS_PER_STEP, producers::forget).await?.has_more)
            },
        );
        upkeep.repeat(
            "packing",
            |_, due| due.sweep.or(due.of(Task::Packing)),
            |upkeep| async move { packing::step(&upkeep).await },
        );
        upkeep.repeat(
            "archiving",
            |_, due| due.of(Task::Archiving),
            |upkeep| async move { archiving::step(&upkeep).await },
        );
        upkeep.repeat(
            "erasure",
            |_, due| due.of(Task::Erasure),
            |upkeep| async move {
                Ok(upkeep
                    .take_turn(Task::Erasure, erasure::ERASURES_PER_TURN, erasure::erase)
                    .await?
                    .has_more)
            },
        );
        if node.bucket.is_some() {
            upkeep.repeat("tidying the archive", objects::how_soon, |upkeep| async move {
                objects::step(&upkeep).await
            });
        }
        upkeep.repeat(
            "freeing deleted data",
            |_, due| garbage::how_soon(due),
            |upkeep| async move { garbage::collect(&upkeep.node).await },
        );
        upkeep.repeat(
            "freeing ephemeral data",
            |upkeep, due| upkeep.has_full_windows().then_some(0).or(due.ephemeral),
            |upkeep| async move { upkeep.free_ephemeral().await },
        );
        upkeep.repeat(
            "freeing receipts and keys",
            |_, due| due.receipts_and_keys,
            |upkeep| async move { upkeep.free_receipts_and_keys().await },
        );
        upkeep
    }

    fn repeat<F>(
        self: &Arc<Self>,
        what: &'static str,
        how_soon: fn(&Self, &Due) -> Option<Micros>,
        step: fn(Arc<Self>) -> F,
    ) where
        F: Future<Output = Result<HasMore, Failure>> + Send + 'static,
    {
        let upkeep = self.clone();
        self.node.spawn(async move {
            loop {
                upkeep.node.until_due(|due| how_soon(&upkeep, due)).await;
                loop {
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

    /// Asks the store what is due, and has the queue follow this node's rules.
    pub async fn poll(&self) -> store::Result<Due> {
        let mut due = self.node.store.due().await?;
        if due.rules.is_some_and(|rules| rules != self.rules) {
            let polls = self.polls_under_other_rules.load(Relaxed);
            if self.node.store.adopt_rules(self.rules, if polls == 0 { 0 } else { TURN_OF_RULES }).await? {
                due.sweep = Some(0);
            }
            self.polls_under_other_rules.store(polls + 1, Relaxed);
            if polls % 600 == 30 {
                tracing::warn!(
                    "another node has other settings for retention, producers, packing or archiving; \
                     background work is slow until all nodes have the same"
                );
            }
        }
        self.report_lags(&due);
        Ok(due)
    }

    fn report_lags(&self, due: &Due) {
        let metrics = &self.node.metrics;
        for (gauge, wait) in [
            (&metrics.expiry_lag, due.of(Task::Expiry)),
            (
                &metrics.retention_lag,
                [due.of(Task::Retention), due.of(Task::Producers), self.trims_put_off.wait()]
                    .into_iter()
                    .flatten()
                    .min(),
            ),
            (&metrics.packing_lag, due.of(Task::Packing)),
            (&metrics.archiving_lag, due.of(Task::Archiving)),
            (&metrics.objects_lag, due.of(Task::Objects).filter(|_| self.node.bucket.is_some())),
            (&metrics.garbage_lag, due.garbage.map(|wait| wait + garbage::GRACE)),
            (&metrics.erasure_lag, due.of(Task::Erasure)),
            (&metrics.sweep_lag, due.sweep),
        ] {
            gauge.set(Duration::from_micros(wait.unwrap_or(0).min(0).unsigned_abs()));
        }
    }
}
