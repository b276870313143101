//! A [Durable Streams](https://github.com/durable-streams/durable-streams) server on PostgreSQL or SQLite.
//!
//! Most people run the `tailwater` command. This library starts the same server inside a process, so that
//! tests can use the real thing:
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let directory = tempfile::tempdir()?;
//! let server = tailwater::Server::builder().data_dir(directory.path()).start().await?;
//! assert!(server.url().starts_with("http://127.0.0.1:"));
//! server.shutdown().await;
//! # Ok(())
//! # }
//! ```

// Dependencies point one way, http -> streams -> store, and all of them use model.
mod access;
mod cli;
mod config;
mod http;
mod model;
mod quiet;
mod random;
mod server;
mod store;
mod streams;
mod telemetry;

#[doc(hidden)]
pub use cli::main;
pub use server::{Server, ServerBuilder, StartError};
