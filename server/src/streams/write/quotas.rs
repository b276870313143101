//! What each tenant's quota has left: the store's last count, and what this node has added since.
//!
//! Nothing is stored for a quota, so it adds no row to an append.

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use parking_lot::Mutex;
use quick_cache::{Weighter, sync::Cache};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    model::{Quota, Resource, StreamPath, Usage},
    streams::{
        budget::Budget,
        failure::{Failure, patiently},
        node::Node,
    },
};

/// A count that is older is renewed in the background, and one that is older by [`RENEWAL_TIME`] more is not used.
const RENEW_AFTER: Duration = Duration::from_secs(3);
const RENEWAL_TIME: Duration = Duration::from_secs(2);
/// Between two counts of a tenant whose writes are being refused.
const LEAST_INTERVAL: Duration = Duration::from_millis(100);
/// A tenant is counted for at most one part in so many of the time, however many streams it has.
const REST_AFTER_COUNT: u32 = 10;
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

pub(super) struct Tenant {
    path: Arc<str>,
    max: Usage,
    known: Mutex<Known>,
    /// Held for the length of a count.
    counting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    last_count: Option<Count>,
    /// By this node, since that count began.
    added: Usage,
}

#[derive(Clone, Copy)]
struct Count {
    usage: Usage,
    began_at: Instant,
    took: Duration,
}

impl Count {
    fn next_at(&self, interval: Duration) -> Instant {
        self.began_at + interval.max(self.took * REST_AFTER_COUNT)
    }
}

impl Tenant {
    pub fn add(&self, added: Usage) {
        let mut known = self.known.lock();
        known.added = known.added + added;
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
                let (path, (known, counting)) = (Arc::<str>::from(path), Default::default());
                let tenant = Arc::new(Tenant { path: path.clone(), max: quota.max, known, counting });
                self.tenants.insert(path, tenant.clone());
                tenant
            })
        };
        Quota::for_path(&self.node.config.quotas, path).into_iter().map(tenant).collect()
    }

    /// The least that any of the tenants has left. It misses what other nodes have done in the last few seconds.
    pub async fn estimate(self: &Arc<Self>, tenants: &[Arc<Tenant>]) -> Result<Usage, Failure> {
        let (mut left, now) = (Usage::UNLIMITED, Instant::now());
        for tenant in tenants {
            let Known { last_count, added } = *tenant.known.lock();
            let used = match last_count.map(|count| (count, count.next_at(RENEW_AFTER))) {
                Some((count, renew_at)) if now < renew_at + RENEWAL_TIME.max(count.took * 2) => {
                    if now >= renew_at
                        && let Ok(turn) = tenant.counting.clone().try_lock_owned()
                    {
                        self.node.spawn(self.clone().count(tenant.clone(), turn, None));
                    }
                    count.usage + added
                }
                _ => Box::pin(self.count_since(tenant, now.checked_sub(RENEW_AFTER).unwrap_or(now))).await?,
            };
            left = left.least(tenant.max - used);
        }
        Ok(left)
    }

    /// The same by counts that begin after this call, so that a refusal rests on what is committed.
    pub async fn confirm(self: &Arc<Self>, tenants: &[Arc<Tenant>]) -> Result<Usage, Failure> {
        let (mut left, now) = (Usage::UNLIMITED, Instant::now());
        for tenant in tenants {
            left = left.least(tenant.max - self.count_since(tenant, now).await?);
        }
        Ok(left)
    }

    /// Requests that wait together share a count.
    async fn count_since(self: &Arc<Self>, tenant: &Arc<Tenant>, since: Instant) -> Result<Usage, Failure> {
        let counted = async {
            loop {
                let turn = tenant.counting.clone().lock_owned().await;
                let last_count = tenant.known.lock().last_count;
                if let Some(count) = last_count.filter(|count| count.began_at >= since) {
                    return count.usage;
                }
                let not_before = last_count.map(|count| count.next_at(LEAST_INTERVAL));
                self.node.spawn(self.clone().count(tenant.clone(), turn, not_before));
            }
        };
        timeout(self.node.config.database_wait, counted).await.map_err(|_| Failure::Unavailable)
    }

    /// Runs in a task, so that it ends for those who wait even if the client that began it leaves.
    async fn count(self: Arc<Self>, tenant: Arc<Tenant>, _turn: impl Sized, not_before: Option<Instant>) {
        if let Some(time) = not_before.filter(|time| *time > Instant::now()) {
            sleep_until(time).await;
        }
        let place = self.counts_at_once.take(1).await;
        let (began_at, added_before, ranges) =
            (Instant::now(), tenant.known.lock().added, Quota::ranges_of(&tenant.path));
        let mut tried_at = began_at;
        let counted = patiently(self.node.config.database_wait, || {
            tried_at = Instant::now();
            self.node.store.usage(&ranges)
        });
        match counted.await {
            Ok(usage) => {
                let mut known = tenant.known.lock();
                let last_count = Some(Count { usage, began_at, took: tried_at.elapsed() });
                *known = Known { last_count, added: known.added - added_before };
            }
            Err(failure) => {
                tracing::warn!(%failure, tenant = &*tenant.path, "writes are waiting for a quota's usage to be counted");
                drop(place);
                tokio::time::sleep(RENEWAL_TIME).await;
            }
        }
    }
}

/// Names the tenant that has least of the resource left.
pub(super) fn refusal(tenants: &[Arc<Tenant>], resource: Resource) -> Failure {
    let of = |usage: Usage| if resource == Resource::Streams { usage.streams } else { usage.bytes };
    let figures = tenants.iter().map(|tenant| {
        let used = tenant.known.lock().last_count.map_or(0, |count| of(count.usage));
        (&tenant.path, used, of(tenant.max))
    });
    let Some((path, used, max)) = figures.min_by_key(|(_, used, max)| max - used) else {
        return Failure::Unavailable;
    };
    Failure::OverQuota(match resource {
        Resource::Streams => format!("{path:?} has {used} streams, and its quota is {max}"),
        Resource::Bytes => format!(
            "this write would take {path:?} past its quota of {}, of which {} is used",
            ByteSize(max as u64),
            ByteSize(used as u64)
        ),
    })
}
