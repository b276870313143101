//! Allowances of memory or of places, which never wait: work that finds no room shrinks or is refused.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;

#[derive(Debug, Clone)]
pub struct Budget(Arc<Allowance>);

#[derive(Debug)]
struct Allowance {
    used: AtomicUsize,
    size: usize,
}

/// A share of a budget, given back when dropped.
#[derive(Debug)]
pub struct Room {
    budget: Budget,
    size: usize,
}

impl Budget {
    pub fn new(size: usize) -> Self {
        Self(Arc::new(Allowance { used: AtomicUsize::new(0), size }))
    }

    pub fn try_take(&self, size: usize) -> Option<Room> {
        self.charge(size).then(|| Room { budget: self.clone(), size })
    }

    pub fn used(&self) -> usize {
        self.0.used.load(Relaxed)
    }

    pub fn free(&self) -> usize {
        self.0.size.saturating_sub(self.used())
    }

    fn charge(&self, size: usize) -> bool {
        let charged = |used: usize| used.checked_add(size).filter(|used| *used <= self.0.size);
        self.0.used.fetch_update(Relaxed, Relaxed, charged).is_ok()
    }
}

impl Room {
    #[must_use]
    pub fn try_grow(&mut self, by: usize) -> bool {
        let grown = self.budget.charge(by);
        self.size += if grown { by } else { 0 };
        grown
    }

    /// Keeps the room until the last copy of the bytes is gone, which for a response is when it is sent.
    pub fn attach(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Charged<T> {
            bytes: T,
            _room: Room,
        }
        impl<T: AsRef<[u8]>> AsRef<[u8]> for Charged<T> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Charged { bytes, _room: self })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.budget.0.used.fetch_sub(self.size, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_held_until_the_last_copy_of_its_bytes_is_dropped() {
        let budget = Budget::new(10);
        let mut room = budget.try_take(6).unwrap();
        assert!(budget.try_take(5).is_none());
        assert!(!room.try_grow(usize::MAX));
        assert!(room.try_grow(4));
        let part = room.attach(vec![0; 10]).slice(..1);
        assert_eq!(budget.free(), 0);
        drop(part);
        assert_eq!(budget.free(), 10);
    }
}
