//! A subscription's cursor in one stream.

use serde::Serialize;

use crate::model::{Head, Mark, Micros, Offset, Refusal, StreamId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Link {
    pub explicit: bool,
    /// The life of the stream and the last offset processed in it. `None` while there is no stream.
    pub acked: Option<(StreamId, Offset)>,
    /// Since when the stream has waited for a worker, as far as anyone has looked. It spares a look at
    /// each further append, and gives streams their turns when a wake cannot list them all.
    pub pending_since: Option<Micros>,
}

impl Link {
    /// Whether the link is as a closer look would leave it.
    pub fn is_current(&self, head: &Head) -> bool {
        let at_tail = |(stream, offset): (StreamId, Offset)| {
            stream == head.id() && offset.point.position == head.tail.position
        };
        self.pending_since.is_some() || self.acked.is_some_and(at_tail)
    }
}

/// Where work resumes in this life of the stream, whatever became of the data that `acked` names.
pub(super) fn resume(head: &Head, acked: Option<(StreamId, Offset)>) -> Offset {
    let acked = acked.filter(|(stream, _)| *stream == head.id());
    match acked.map(|(_, offset)| (offset, head.resolve(offset))) {
        Some((offset, Ok(_))) => offset,
        Some((_, Err(Refusal::Trimmed { start }))) => start,
        // What a fork inherits was not appended to it, and so is not its work.
        _ if head.start.position < head.fork_position() => {
            head.offset(Mark { position: head.fork_position(), ..Mark::default() })
        }
        _ => head.offset(head.start),
    }
}

/// A link as the protocol shows it. Both offsets are `-1` while there is no stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Cursor {
    pub path: String,
    pub link_type: &'static str,
    pub acked_offset: String,
    pub tail_offset: String,
    pub has_pending: bool,
}
