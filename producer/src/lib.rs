#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod append;
mod client;
mod create;
mod error;
mod list;
mod message;
mod offset;
mod producer;
mod reader;
mod refusal;
mod retry;
mod secrets;
mod stream;
mod tenants;
#[cfg(test)]
mod testing;
mod transport;
mod webhook;
mod wire;
mod worker;

pub use append::{Append, Appended, Novelty};
pub use client::{Client, ClientBuilder, HeaderRequest};
pub use create::{Create, Created};
pub use error::{Error, ErrorKind, Outcome, Result};
pub use list::{List, ListPage, ListedStream};
pub use message::{Durability, Message};
pub use offset::Offset;
pub use producer::{Ack, Producer, ProducerBuilder, Progress, Ticket};
pub use reader::{Batch, Read, ReadMode, Reader, Start};
pub use retry::RetryPolicy;
pub use stream::{Closed, StreamHandle, StreamInfo};
pub use tenants::{Erase, Erasure, Usage};
pub use webhook::WebhookKeys;
pub use worker::{Work, Worker};
