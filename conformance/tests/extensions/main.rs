//! Tests what Tailwater adds to the protocol, on one node and across two.

mod bounded;
mod conditional;
mod listing;
mod outbox;
mod publishing;
