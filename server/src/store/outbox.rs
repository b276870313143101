//! The queue of messages that applications publish from SQL, in a store that has one.

use async_trait::async_trait;

use super::{Result, Writer};
use crate::model::Micros;

/// One call of a publishing function, as it was made.
#[derive(Debug)]
pub struct Published {
    pub id: i64,
    pub path: String,
    pub content_type: String,
    pub data: Vec<u8>,
}

/// What the publishing functions refuse at the call.
#[derive(Debug, Clone, Copy)]
pub struct PublishLimits {
    pub message_bytes: usize,
    pub path_bytes: usize,
    pub content_type_bytes: usize,
}

#[async_trait]
pub trait Outbox: Send + Sync {
    async fn set_limits(&self, limits: PublishLimits) -> Result<()>;

    /// Returns at a hint that something was published. Commits in the 20 ms after one send none.
    async fn woken(&self);

    /// The age of the first message, if any is waiting.
    async fn lag(&self) -> Result<Option<Micros>>;

    fn writer(&self) -> Box<dyn OutboxWriter>;
}

/// A writer whose transactions begin with [`OutboxWriter::take`], and go on with [`Writer::lock`].
#[async_trait]
pub trait OutboxWriter: Writer {
    /// The first messages for paths other than `except`, in order of id. Stops at `max_rows`, or after the
    /// one that reaches `max_bytes`. `None` while another node has the turn. Without messages, no
    /// transaction is left open.
    async fn take(
        &mut self,
        except: &[&str],
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Option<Vec<Published>>>;

    /// Takes messages out of the outbox. Those paired with a reason go to the table of failures.
    async fn remove(&mut self, messages: &[(i64, Option<String>)]) -> Result<()>;
}
