//! Randomness that must not repeat between processes.

/// From the operating system. Both halves of a UUID have a few fixed bits, but not in the same places.
pub fn number() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}

/// Key material.
pub fn secret() -> [u8; 32] {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).expect("the operating system gives random bytes");
    bytes
}
