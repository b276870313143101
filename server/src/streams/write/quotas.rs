//! Holds writes to their tenants' quotas, by counts that the node keeps for a while.
//!
//! Nothing is stored for a quota, so it adds no row to an append.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytesize::ByteSize;
use quick_cache::{Weighter, sync::Cache};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::tenant::{Age, Count, RENEW_AFTER, RENEWAL_TIME, Tenant};
use crate::{
    model::{Changes, Outcome, Quota, Refusal, Resource, StreamPath, Usage},
    store::Reach,
    streams::{
        budget::Budget,
        failure::{Failure, patiently},
        node::Node,
    },
};

/// Between two counts of a tenant whose writes are being refused.
const LEAST_INTERVAL: Duration = Duration::from_millis(100);
const CACHE_BYTES: u64 = 32 << 20;

pub(super) struct Quotas {
    node: Arc<Node>,
    tenants: Cache<String, Arc<Tenant>, ByLength>,
    /// Leaves connections to reads, also when every tenant is counted at once after a start.
    counts_at_once: Budget,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<String, Arc<Tenant>> for ByLength {
    fn weight(&self, path: &String, _: &Arc<Tenant>) -> u64 {
        (2 * path.len() + size_of::<Tenant>() + 256) as u64
    }
}

impl Quotas {
    pub fn new(node: &Arc<Node>) -> Arc<Self> {
        Arc::new(Self {
            node: node.clone(),
            tenants: Cache::with_weighter(10_000, CACHE_BYTES, ByLength),
            counts_at_once: Budget::new(node.config.database.pool_size.div_ceil(2)),
        })
    }

    pub fn tenants_of(&self, path: &StreamPath) -> Vec<Arc<Tenant>> {
        let tenant = |(path, quota): (&str, &Quota)| {
            let new = || Ok::<_, Infallible>(Arc::new(Tenant::new(path.into(), quota.max)));
            let Ok(tenant) = self.tenants.get_or_insert_with(path, new);
            tenant
        };
        Quota::for_path(&self.node.config.quotas, path).into_iter().map(tenant).collect()
    }

    /// Tries a write that is expected to add `wanted`. `submit` is told how much it may add.
    pub async fn write<F: Future<Output = Result<Outcome, Failure>>>(
        self: &Arc<Self>,
        tenants: &[Arc<Tenant>],
        mut wanted: Usage,
        submit: impl Fn(Usage) -> F,
    ) -> Result<Outcome, Failure> {
        let arrived_at = Instant::now();
        let deadline = arrived_at + self.node.config.database_wait;
        for tenant in tenants {
            match tenant.age(arrived_at, self.heard_of(tenant)) {
                Age::Fresh => {}
                Age::Due => self.renew(tenant),
                Age::TooOld => {
                    let since = arrived_at.checked_sub(RENEW_AFTER).unwrap_or(arrived_at);
                    Box::pin(self.count_since(tenant, since, deadline)).await?;
                }
            }
        }
        // What was stored at some time between the request's arrival and its last try. A refusal rests on that alone.
        let mut stored: Vec<(&Tenant, Usage)> = Vec::new();
        loop {
            let tried_at = Instant::now();
            let reserved = Vec::from_iter(tenants.iter().map(|tenant| tenant.reserve(wanted)));
            let (resource, needed) =
                match submit(reserved.iter().map(|it| it.amount).fold(wanted, Usage::least)).await {
                    Err(Failure::Refused(Refusal::OverQuota(resource, needed))) => (resource, needed),
                    result => return result,
                };
            drop(reserved);
            if let Some((tenant, usage)) =
                stored.iter().find(|(tenant, usage)| needed > (tenant.max - *usage)[resource])
            {
                return Err(refusal(tenant, resource, usage[resource]));
            }
            // The estimate may have been wrong, or other writes may have held room that they did not use.
            wanted[resource] = needed;
            stored.clear();
            for tenant in tenants {
                stored.push((tenant, Box::pin(self.count_since(tenant, tried_at, deadline)).await?));
            }
        }
    }

    /// Counts all that a commit has added, also messages from SQL and writes whose clients have left.
    pub fn note(&self, changes: &Changes) {
        for change in changes.streams.iter().filter(|change| change.growth() != Usage::default()) {
            for tenant in self.tenants_of(&change.head.spec.path) {
                if tenant.add(change.growth())
                    && let Some(peers) = self.node.store.peers()
                {
                    peers.announce_growth(tenant.hash);
                }
            }
        }
    }

    fn heard_of(&self, tenant: &Tenant) -> Option<u32> {
        self.node.store.peers().map_or(Some(0), |peers| peers.growth_heard(tenant.hash))
    }

    fn renew(self: &Arc<Self>, tenant: &Arc<Tenant>) {
        if let Ok(turn) = tenant.counting.clone().try_lock_owned() {
            self.node.spawn(self.clone().count(tenant.clone(), turn));
        }
    }

    /// The result of a count that began at `since` or later. Requests that wait together share one.
    async fn count_since(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        since: Instant,
        deadline: Instant,
    ) -> Result<Usage, Failure> {
        let counted = || tenant.last_count().filter(|count| count.began_at >= since);
        loop {
            if let Some(count) = counted() {
                return Ok(count.usage);
            }
            let turn = timeout_at(deadline, tenant.counting.clone().lock_owned())
                .await
                .map_err(|_| Failure::Unavailable)?;
            if counted().is_none() {
                self.node.spawn(self.clone().count(tenant.clone(), turn));
            }
        }
    }

    /// Runs in a task, so that it ends for those who wait even if the client that began it leaves.
    async fn count(self: Arc<Self>, tenant: Arc<Tenant>, _turn: impl Sized) {
        let wait = self.node.config.database_wait;
        let rested_at =
            tenant.last_count().map(|last| last.began_at + last.rest().max(LEAST_INTERVAL).min(wait / 2));
        if let Some(time) = rested_at.filter(|time| *time > Instant::now()) {
            sleep_until(time).await;
        }
        let place = self.counts_at_once.take(1).await;
        let (began_at, added_before, heard) = (Instant::now(), tenant.added(), self.heard_of(&tenant));
        let ranges = Quota::ranges_of(&tenant.path);
        // A worker that is down must not stop the writes to others. Without its share, a refusal is still true.
        match patiently(wait, || self.node.shards.usage(Reach::ThoseUp, &ranges)).await {
            Ok(usage) => tenant.counted(Count::new(usage, began_at, began_at.elapsed(), heard), added_before),
            Err(failure) => {
                tracing::warn!(%failure, tenant = &*tenant.path, "writes are waiting for a quota's usage to be counted");
                drop(place);
                sleep(RENEWAL_TIME).await;
            }
        }
    }
}

fn refusal(tenant: &Tenant, resource: Resource, used: i64) -> Failure {
    let (path, max) = (&tenant.path, tenant.max[resource]);
    Failure::OverQuota(match resource {
        Resource::Streams => format!("{path:?} has {used} streams, and its quota is {max}"),
        Resource::Bytes => format!(
            "this write would take {path:?} past its quota of {}, of which {} is used",
            ByteSize(max as u64),
            ByteSize(used as u64)
        ),
    })
}
