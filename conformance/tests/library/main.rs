//! The client library against real servers: Tailwater, and the protocol's reference server from npm.

mod extensions;
mod producing;
mod reading;
mod servers;
mod streams;
