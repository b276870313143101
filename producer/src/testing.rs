//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// Matches JSON values, some of which only look as if they ended early.
pub const JSON_VALUE: &str = r#"-?[1-9][0-9]{0,20}(\.10)?|"([\],é]|\\")*"|\[ ?(\[\]|1, 2)?\]|\{"a": ?null\}"#;

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4437), failure_persistence: None, ..Config::default() }
}
