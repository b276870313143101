//! Starts real servers on loopback, for the tests and the benchmark.
//!
//! Everything here panics on failure, with the logs of the process concerned, and stops what it
//! started when it is dropped or when the test process dies.
//!
//! ```no_run
//! use tailwater_conformance::{Deployment, Setup, TEXT, on_each_setup};
//!
//! on_each_setup!(appends_are_read_back);
//!
//! async fn appends_are_read_back(setup: Setup) {
//!     let server = Deployment::start(setup).await;
//!     let stream = server.create("greeting", TEXT).await;
//!     stream.append("hello").await;
//!     assert_eq!(stream.get("offset=-1").await.expect(200).text(), "hello");
//! }
//! # fn main() {}
//! ```

mod bucket;
mod bucket_proxy;
mod citus;
mod client;
mod database;
mod database_proxy;
mod deployment;
mod lossy_proxy;
mod nginx;
mod node;
mod pooler;
mod port;
mod postgres;
mod process;
mod reply;
mod sse;
mod switch;
mod tools;
mod wait;

pub use bucket::{AT_ONCE, Bucket};
pub use bucket_proxy::Trouble;
pub use citus::Citus;
pub use client::{BINARY, Endpoint, JSON, Request, Stream, TEXT};
pub use database::Database;
pub use database_proxy::{Caught, DatabaseProxy, Step};
pub use deployment::{Deployment, HURRY, SHARDS, Setup};
pub use lossy_proxy::LossyProxy;
pub use nginx::Nginx;
pub use node::{Node, NodeBuilder};
pub use pooler::Pooler;
pub use port::Port;
pub use postgres::{Postgres, PostgresBuilder};
pub use process::Process;
pub use reply::Reply;
pub use sse::{Event, Sse};
pub use switch::Switch;
pub use tools::{example, javascript, output_of, python, tailwater};
pub use wait::{PATIENCE, eventually, eventually_some, within};
