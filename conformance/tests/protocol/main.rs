//! Tests the `tailwater` binary from outside, as its users meet it.

mod kit;
