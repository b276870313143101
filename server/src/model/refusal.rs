//! Every reason for which the protocol says no. The messages are shown to clients.

use std::{ops::Range, time::Duration};

use super::{CloseReason, ContentType, Offset, ProducerState, Resource, subscription::Rejection};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no stream at this path")]
    NotFound,
    #[error("the stream was deleted or has expired, and is kept only for its forks")]
    Deleted,
    #[error("the stream already exists with {0}")]
    Exists(String),
    #[error("the path belongs to a deleted stream that is kept for its forks; delete those first")]
    PathHeldByForks,
    #[error("the stream in Stream-If-Id is no longer the one at this path")]
    Replaced,
    #[error("the stream is closed")]
    Closed { tail: Offset, reason: Option<CloseReason>, producer: Option<ProducerState> },
    #[error("the stream's content type is {stream}, not {sent}")]
    ContentTypeMismatch { stream: ContentType, sent: ContentType },
    #[error("Stream-Seq must be greater, byte by byte, than the last one that the stream accepted")]
    SeqConflict,
    #[error("the producer was fenced by epoch {current}")]
    Fenced { current: i64 },
    #[error("the producer's next seq is {expected}, not {received}")]
    SeqGap { expected: i64, received: i64 },
    /// A gap before seq 0, on a stream whose rule forgets idle producers.
    #[error(
        "the producer's next seq is 0, not {received}: it is new, or was forgotten after {} idle (producer_max_age)",
        humantime::format_duration(*max_age)
    )]
    UnknownProducer { received: i64, max_age: Duration, tail: Offset },
    #[error("a new epoch must start with seq 0, not {received}")]
    EpochStart { received: i64 },
    #[error("the offset in If-Match is not the end of the stream's durable data")]
    OffsetMismatch { tail: Offset },
    #[error("{0} cannot be used on an ephemeral append; add Stream-Durability: durable")]
    NeedsDurable(&'static str),
    #[error(
        "the Idempotency-Key was used before with another body, or with other headers; nothing was stored"
    )]
    KeyConflict,
    /// With how much of it the write needs.
    #[error("a quota has been reached")]
    OverQuota(Resource, i64),

    #[error("{0}")]
    InvalidPath(&'static str),
    #[error("the path is longer than {max_bytes} bytes")]
    PathTooLong { max_bytes: usize },
    #[error("the body is not valid JSON: {0}")]
    InvalidJson(String),
    #[error("a JSON message is nested more than {max_depth} levels deep")]
    JsonTooDeep { max_depth: usize },
    #[error("an empty JSON array holds no message; send [[]] to append one")]
    EmptyArray,

    #[error("{0}")]
    InvalidOffset(&'static str),
    #[error("the offset belongs to data that this stream does not hold: it was re-created or restored")]
    StaleOffset,
    #[error("the data at this place has been trimmed; the stream now starts at {start}")]
    Trimmed { start: Offset },
    #[error("{0} works on messages, so it needs a stream of application/json")]
    NeedsJson(&'static str),
    #[error("from-message is past the end of the stream, whose next message will be number {next}")]
    NoSuchMessage { next: i64 },
    #[error("from-byte could cut a message of a JSON stream; use from-message")]
    BytesOfJson,
    #[error("from-byte is past the end of the stream, whose next byte will be number {next}")]
    NoSuchByte { next: i64 },

    #[error("the stream in Stream-Forked-From does not exist")]
    SourceNotFound,
    #[error("the stream in Stream-Forked-From was deleted or has expired")]
    SourceDeleted,
    #[error("Stream-Fork-Sub-Offset reaches past the append that follows the fork offset")]
    SubOffsetOvershoots,
    #[error("a chain of forks can be at most {max_depth} long")]
    ForkTooDeep { max_depth: usize },

    #[error(transparent)]
    Subscription(Rejection),
}

impl Refusal {
    /// For a producer's batch that may only have overtaken earlier ones: from the seq that is due to its own.
    pub fn missing_seqs(&self) -> Option<Range<i64>> {
        match *self {
            Self::SeqGap { expected, received } => Some(expected..received),
            Self::UnknownProducer { received, .. } | Self::EpochStart { received } => Some(0..received),
            _ => None,
        }
    }
}
