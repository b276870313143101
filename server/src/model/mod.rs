//! Offsets, heads and every decision of the protocol, as pure functions. No I/O and no clock.

mod append;
mod batch;
mod bounds;
mod change;
mod content_type;
mod create;
pub mod cursor;
mod filter;
mod glob;
mod grant;
mod head;
mod history;
mod idempotency;
mod lifecycle;
mod object;
mod offset;
mod packing;
mod path;
mod payload;
mod prefix;
mod producer;
mod publish;
mod quota;
mod refusal;
pub mod rfc3339;
mod rows;
mod rules;
mod scope;
mod segment;
mod sharding;
pub mod subscription;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod utf8;
mod way;
mod work;

pub use append::{Append, Appended, Precondition, TrimBefore};
pub use batch::{Batch, Moment, Op, Outcome, Verdict};
pub use change::{Change, Changes};
pub use content_type::{ContentType, Format};
pub use create::{Create, Fork, ForkPoint};
pub use filter::Filter;
pub use glob::Glob;
pub use grant::{Grant, Permission, Template, text_claim};
pub use head::{Ancestor, CloseReason, Head, Lifetime, Mode, Origin, Spec};
pub use history::{History, OldToken};
pub use idempotency::{Digest, Key, UsedKey};
pub use lifecycle::{IdleProducers, Trim};
pub use object::{Fate, Marker, Object, ObjectId};
pub use offset::{Mark, Offset, Point, Position, Start};
pub use packing::{Layout, Packing, Unpacked};
pub use path::{MAX_PATH_BYTES, StreamPath};
pub use payload::Payload;
pub use prefix::Prefix;
pub use producer::{KnownProducer, Producer, ProducerState, Producers};
pub use publish::{Delivered, Publish};
pub use quota::{Quota, Resource, Usage};
pub use refusal::Refusal;
pub use rows::{Block, Chunk, ChunkIndex, EphemeralRow};
pub use rules::{Matcher, Policy, Retention, Rule, Rules, Window};
pub use scope::Scope;
pub use segment::{
    Contents, Damaged, Frame, Run, SEGMENT_BYTES, Segment, compress, decompress, indexed_rows,
};
pub use sharding::Sharding;
pub use way::{Way, way};
pub use work::{Task, Work, round_up};

/// Microseconds since 1970 on the database's clock, or a span of them.
pub type Micros = i64;
pub const SECOND: Micros = 1_000_000;

/// Names one life of a stream: a path that is deleted and created again gets a new id.
pub type StreamId = i64;

/// Caps a span at about 3,000 years, so that adding it to a time cannot overflow.
pub fn micros(span: std::time::Duration) -> Micros {
    span.as_micros().min(100_000_000_000 * SECOND as u128) as Micros
}
