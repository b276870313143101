//! Allowances of memory or of places. Most work that finds none left shrinks or is refused, and does not wait.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::store::{Shard, Shards};

/// Up to this size a request's body has memory set apart, so that large uploads cannot crowd it out.
pub const SMALL_BODY: usize = 64 << 10;

#[derive(Debug, Clone)]
pub struct Budget {
    free: Arc<Semaphore>,
    size: usize,
}

/// A share of a budget, given back when dropped.
#[derive(Debug)]
pub struct Permit(OwnedSemaphorePermit);

impl Budget {
    pub fn new(size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    pub fn try_take(&self, size: usize) -> Option<Permit> {
        try_take(&self.free, size).map(Permit)
    }

    /// Waits for room. `None` if there can never be enough.
    pub async fn take(&self, size: usize) -> Option<Permit> {
        let size = u32::try_from(size).ok().filter(|_| size <= self.size)?;
        self.free.clone().acquire_many_owned(size).await.ok().map(Permit)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn used(&self) -> usize {
        self.size - self.free()
    }

    pub fn free(&self) -> usize {
        self.free.available_permits()
    }
}

/// A budget of places for each of the database's servers, so that the work on a slow one keeps no other waiting.
pub(super) struct PerServer(Vec<Budget>);

impl PerServer {
    pub fn new(shards: &Shards, size: usize) -> Arc<Self> {
        Arc::new(Self(shards.with_home.iter().map(|_| Budget::new(size)).collect()))
    }

    /// One budget that all servers draw on.
    pub fn shared(shards: &Shards, size: usize) -> Arc<Self> {
        Arc::new(Self(vec![Budget::new(size); shards.with_home.len()]))
    }

    pub fn of(&self, shard: &dyn Shard) -> &Budget {
        &self.0[shard.server()]
    }
}

fn try_take(free: &Arc<Semaphore>, size: usize) -> Option<OwnedSemaphorePermit> {
    free.clone().try_acquire_many_owned(size.try_into().ok()?).ok()
}

impl Permit {
    #[must_use]
    pub fn try_grow(&mut self, by: usize) -> bool {
        try_take(self.0.semaphore(), by).map(|more| self.0.merge(more)).is_some()
    }

    /// Keeps the permit until the last copy of the bytes is gone, which for a response is when it is sent.
    pub fn attach(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Charged<T> {
            bytes: T,
            _permit: Permit,
        }
        impl<T: AsRef<[u8]>> AsRef<[u8]> for Charged<T> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Charged { bytes, _permit: self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permit_is_held_until_the_last_copy_of_its_bytes_is_dropped() {
        let budget = Budget::new(10);
        let mut permit = budget.try_take(6).unwrap();
        assert!(budget.try_take(5).is_none());
        assert!(!permit.try_grow(usize::MAX));
        assert!(permit.try_grow(4));
        let part = permit.attach(vec![0; 10]).slice(..1);
        assert_eq!(budget.free(), 0);
        drop(part);
        assert_eq!(budget.free(), 10);
    }
}
