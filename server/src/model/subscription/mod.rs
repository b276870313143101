//! Subscriptions: durable cursors over many streams, and the wakes and leases that hand them to workers.

mod definition;
mod keys;
mod lease;
mod link;
mod seal;
mod search;
pub mod target;
#[cfg(test)]
mod tests;
mod view;

pub use definition::{Definition, Delivery, Name, Terms, stream_paths};
pub use keys::{KeyChange, KeyRing, SigningKey, StoredKey};
pub use lease::{Ack, Proof, Signal, Wake};
pub use link::{Cursor, Link};
pub use seal::Seal;
pub use search::Search;
use serde::{Deserialize, Serialize};
pub use view::{MAX_EXPLICIT, MAX_LISTED, Revision, View};

use super::{Micros, StreamPath};

/// Names one life of a subscription: a name that is deleted and used again gets a new id.
pub type SubscriptionId = i64;

#[derive(Debug, Clone, PartialEq)]
pub struct Subscription {
    pub id: SubscriptionId,
    /// Replaced by every change to the subscription or its links.
    pub version: i64,
    pub name: Name,
    pub spec: Spec,
    pub state: State,
    /// When the [`Phase`] next needs attention. `None` only while idle with nothing pending.
    pub due_at: Option<Micros>,
}

/// What is fixed at creation. Stored as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub terms: Terms,
    /// Of the whole definition, to recognise a repeated request.
    pub digest: String,
    /// Signs the tokens of this subscription's wakes.
    pub secret: String,
    pub created_at: Micros,
    /// For a webhook without a pattern, one of its first streams. It says whose it is while it has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_stream: Option<String>,
}

/// Stored as JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub phase: Phase,
    pub generation: i64,
    /// Random, so that a generation which a restored backup hands out again is still a different wake.
    pub wake_id: String,
    /// Wakes in a row that could not be delivered, and why the last one could not.
    pub failures: u32,
    pub last_error: Option<String>,
    /// By which the subscription's creator reached the server.
    pub base_url: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Phase {
    /// Existing streams are being linked at their tails, and those before `from` have been.
    Backfilling { from: String },
    /// Due when there is pending work: at once, or after a failed delivery when the retry is.
    Idle,
    /// A pull-wake waits to be claimed. Due when its event is to be written again.
    Offered,
    /// A webhook is on its way and holds the lease. Due when that ends.
    Delivering,
    /// A worker holds the lease. Due when that ends.
    Held { worker: String },
}

impl Subscription {
    /// Whether the pattern takes in this stream. Never the wake stream, whose events would cause more.
    pub fn matches(&self, path: &StreamPath) -> bool {
        let terms = &self.spec.terms;
        terms.pattern.as_ref().is_some_and(|pattern| pattern.matches(path.as_str()))
            && !terms.wakes_into(path)
    }
}

/// Why a request about a subscription is refused. The messages are shown to clients.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Invalid(String),
    #[error("the webhook URL is refused: {0}")]
    Target(&'static str),
    #[error("there is no subscription with this id")]
    NotFound,
    #[error("the subscription already exists with another configuration")]
    Exists,
    #[error("a subscription can have at most {MAX_EXPLICIT} explicit streams; use a pattern")]
    TooManyStreams,
    #[error("the server has its limit of {0} subscriptions (limits.subscriptions); delete one first")]
    TooMany(usize),
    #[error("this route is for {0} subscriptions")]
    WrongType(&'static str),
    #[error("the token was not issued for this subscription, or the subscription has been deleted")]
    BadToken,
    #[error("this wake is over: it was finished or released, or its lease ran out")]
    Fenced,
    #[error("another worker holds the lease")]
    AlreadyClaimed { holder: String, generation: i64 },
    #[error("no stream of the subscription has pending work")]
    NoPendingWork,
    #[error("the stream {:?} is not part of the subscription", .0.as_str())]
    NotLinked(StreamPath),
}

impl From<Rejection> for super::Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Subscription(rejection)
    }
}
