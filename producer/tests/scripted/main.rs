//! The library against a server whose every answer the test dictates.

mod client;
mod extensions;
#[cfg(feature = "gzip")]
mod gzip;
mod mock;
mod producer_answers;
mod producer_handles;
mod producer_stopped;
mod reader;
mod secrets;
mod worker;
