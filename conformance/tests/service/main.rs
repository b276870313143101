//! Tailwater as a service on a network: access control, overload, and what an operator relies on.

mod browser;
mod credentials;
mod database;
mod drain;
mod grants;
mod identity;
mod limits;
mod openapi;
mod origins;
mod overload;
mod provider;
mod routes;
mod support;
mod telemetry;
mod timeouts;
