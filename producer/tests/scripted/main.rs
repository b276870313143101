//! The library against a server whose every answer the test dictates.

mod client;
mod mock;
mod producer_answers;
mod producer_handles;
mod reader;
mod secrets;
mod worker;
