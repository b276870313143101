//! Tests the `tailwater` binary from outside, as its users meet it.

mod bad_input;
mod balancer;
mod browsers;
mod caching;
mod chat_example;
mod cleanup;
mod command;
mod concurrency;
mod fuzz;
mod hints;
mod json;
mod kit;
mod lifetime;
mod official;
mod offsets;
mod paths;
mod producers;
mod sse;
mod startup;
mod stock_clients;
mod stock_packages;
mod wire;
