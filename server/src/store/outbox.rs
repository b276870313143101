//! The queue of messages that applications publish from SQL, in a store that has one.

use async_trait::async_trait;

use super::error::Result;
use crate::model::{Delivered, Micros};

/// One call of a publishing function, as it was made.
#[derive(Debug)]
pub struct Published {
    pub id: i64,
    pub path: String,
    pub content_type: String,
    pub data: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Waiting {
    /// The age of the first message, if there is any.
    pub lag: Option<Micros>,
    /// In order of id.
    pub messages: Vec<Published>,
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

    /// The first messages for paths other than `except`, outside `except_shards`. Stops at `max_rows`, or after the one that reaches
    /// `max_bytes`. They stay in the outbox until a save removes them, which fails if another has done so.
    async fn waiting(
        &self,
        except: &[&str],
        except_shards: &[usize],
        max_rows: usize,
        max_bytes: usize,
    ) -> Result<Waiting>;

    /// Moves messages that no stream could take to the table of failures. Returns those that another node had not
    /// moved already.
    async fn fail(&self, messages: &[Delivered]) -> Result<Vec<Delivered>>;
}
