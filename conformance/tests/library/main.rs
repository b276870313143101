//! The client library against real servers: Tailwater, and the protocol's reference server from npm.

mod closing;
mod extensions;
mod producing;
mod reading;
mod seeking;
mod servers;
mod single_steps;
mod streams;
