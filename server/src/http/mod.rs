//! HTTP: connections, routes, headers and status codes. No SQL and no decisions of the protocol.
//!
//! A request passes through `connection`, then `site`, then a handler such as `stream`. All share one [`App`].

mod app;
mod auth;
mod body;
mod compression;
mod connection;
mod cors;
mod error;
mod fields;
mod headers;
mod health;
mod list;
mod openapi;
mod query;
mod site;
mod stream;
mod subscriptions;
mod tenants;
mod ui;

pub use app::{App, Surface};
pub use connection::{Listener, OVERFLOW_CONNECTIONS};
