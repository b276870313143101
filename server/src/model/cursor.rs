//! The cursors that keep a CDN from answering a live read with the same response for ever.

use super::{Micros, SECOND};

/// 2024-10-09T00:00:00Z, as the protocol defines.
const EPOCH: Micros = 1_728_432_000 * SECOND;
const INTERVAL_SECONDS: u64 = 20;
pub const MAX_JITTER_SECONDS: u64 = 3600;

pub fn current(now: Micros) -> u64 {
    ((now - EPOCH).max(0) / SECOND) as u64 / INTERVAL_SECONDS
}

/// The cursor for a client that sent `echoed`: always greater than it.
pub fn next(now: Micros, echoed: Option<u64>, jitter_seconds: u64) -> u64 {
    match echoed {
        Some(echoed) if echoed >= current(now) => {
            echoed.saturating_add(jitter_seconds.div_ceil(INTERVAL_SECONDS).max(1))
        }
        _ => current(now),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_follows_the_clock_and_always_passes_the_echoed_one() {
        let now = EPOCH + 205 * SECOND;
        assert_eq!(next(now, None, 100), 10);
        assert_eq!(next(now, Some(9), 100), 10);
        assert_eq!(next(now, Some(10), 1), 11);
        assert_eq!(next(now, Some(50), 100), 55);
        assert_eq!(next(now, Some(u64::MAX), 100), u64::MAX);
    }
}
