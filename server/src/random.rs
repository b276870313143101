//! Randomness that must not repeat between processes.

/// From the operating system. Both halves of a UUID have a few fixed bits, but not in the same places.
pub fn number() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}
