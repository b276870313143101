//! Holds writes to their tenants' quotas, by counts that the node keeps for a while.
//!
//! Nothing is stored for a quota, so it adds no row to an append.

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use quick_cache::{Weighter, sync::Cache};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::tenant::{Age, Count, RENEW_AFTER, RENEWAL_TIME, Tenant};
use crate::{
    model::{Changes, Outcome, Quota, Refusal, Resource, StreamPath, Usage},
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
    tenants: Cache<Arc<str>, Arc<Tenant>, ByLength>,
    /// Leaves connections to reads, also when every tenant is counted at once after a start.
    counts_at_once: Budget,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<Arc<str>, Arc<Tenant>> for ByLength {
    fn weight(&self, path: &Arc<str>, _: &Arc<Tenant>) -> u64 {
        (path.len() + size_of::<Tenant>() + 256) as u64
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
            self.tenants.get(path).unwrap_or_else(|| {
                let tenant = Arc::new(Tenant::new(path.into(), quota.max));
                self.tenants.insert(tenant.path.clone(), tenant.clone());
                tenant
            })
        };
        Quota::for_path(&self.node.config.quotas, path).into_iter().map(tenant).collect()
    }

    /// Tries a write that may add as much as `wanted`. `submit` is told how much the quotas have left.
    pub async fn write<F: Future<Output = Result<Outcome, Failure>>>(
        self: &Arc<Self>,
        tenants: &[Arc<Tenant>],
        wanted: Usage,
        submit: impl Fn(Usage) -> F,
    ) -> Result<Outcome, Failure> {
        let arrived_at = Instant::now();
        for tenant in tenants {
            match tenant.age(arrived_at, self.heard_of(tenant)) {
                Age::Fresh => {}
                Age::Due => self.renew(tenant),
                Age::TooOld => {
                    let since = arrived_at.checked_sub(RENEW_AFTER).unwrap_or(arrived_at);
                    Box::pin(self.in_time(self.count_since(tenant, since))).await?;
                }
            }
        }
        let reserved = Vec::from_iter(tenants.iter().map(|tenant| tenant.reserve(wanted)));
        let result = submit(reserved.iter().map(|it| it.left).fold(Usage::UNLIMITED, Usage::least)).await;
        if !matches!(result, Err(Failure::Refused(Refusal::OverQuota(_)))) {
            return result;
        }
        drop(reserved);

        // A refusal must rest on what is committed, and not on an estimate.
        let turns = Box::pin(self.in_time(async {
            let mut turns = Vec::new();
            for tenant in tenants {
                self.count_since(tenant, arrived_at).await;
                turns.push(tenant.retrying.lock().await);
            }
            turns
        }));
        let (_turns, _reserved) =
            (turns.await?, Vec::from_iter(tenants.iter().map(|tenant| tenant.reserve(wanted))));
        match submit(tenants.iter().map(|it| it.left()).fold(Usage::UNLIMITED, Usage::least)).await {
            Err(Failure::Refused(Refusal::OverQuota(resource))) => Err(refusal(tenants, resource)),
            result => result,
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

    async fn in_time<T>(&self, waiting: impl Future<Output = T>) -> Result<T, Failure> {
        timeout(self.node.config.database_wait, waiting).await.map_err(|_| Failure::Unavailable)
    }

    fn renew(self: &Arc<Self>, tenant: &Arc<Tenant>) {
        if let Ok(turn) = tenant.counting.clone().try_lock_owned() {
            self.node.spawn(self.clone().count(tenant.clone(), turn));
        }
    }

    /// Returns once there is a count that began at `since` or later. Requests that wait together share one.
    async fn count_since(self: &Arc<Self>, tenant: &Arc<Tenant>, since: Instant) {
        let is_counted = || tenant.last_count().is_some_and(|count| count.began_at >= since);
        while !is_counted() {
            let turn = tenant.counting.clone().lock_owned().await;
            if !is_counted() {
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
        match patiently(wait, || self.node.store.usage(&ranges)).await {
            Ok(usage) => tenant.counted(Count::new(usage, began_at, began_at.elapsed(), heard), added_before),
            Err(failure) => {
                tracing::warn!(%failure, tenant = &*tenant.path, "writes are waiting for a quota's usage to be counted");
                drop(place);
                sleep(RENEWAL_TIME).await;
            }
        }
    }
}

/// Names the tenant that has least of the resource left.
fn refusal(tenants: &[Arc<Tenant>], resource: Resource) -> Failure {
    let of = |usage: Usage| if resource == Resource::Streams { usage.streams } else { usage.bytes };
    let Some(tenant) = tenants.iter().min_by_key(|tenant| of(tenant.left())) else {
        return Failure::Unavailable;
    };
    let (path, max, used) = (&tenant.path, of(tenant.max), of(tenant.max - tenant.left()));
    Failure::OverQuota(match resource {
        Resource::Streams => format!("{path:?} has {used} streams, and its quota is {max}"),
        Resource::Bytes => format!(
            "this write would take {path:?} past its quota of {}, of which {} is used",
            ByteSize(max as u64),
            ByteSize(used.max(0) as u64)
        ),
    })
}
