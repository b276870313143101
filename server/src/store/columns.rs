//! Heads and rows as columns. Both schemas have the same ones.

use std::{borrow::Cow, sync::Arc};

use sqlx::{ColumnIndex, Decode, Row, Type};

use super::{Result, Snapshot, StoreError};
use crate::model::{
    Ancestor, Changes, ChunkIndex, ContentType, Head, History, Lifetime, Mark, Micros, Mode, Origin,
    Resident, Spec, StreamPath,
};

/// The columns of a head in the order of [`STATE`] and then [`SPEC`], as a literal for `concat!`.
macro_rules! head_columns {
    () => {
        "id, version, tail, tail_tick, tail_messages, producer, ephemeral_bytes, terms, \
         start, start_tick, start_messages, oldest_at, forks, boot, deadline, closed, closed_by, stream_seq, history, \
         path, content_type, ephemeral, created_at, ttl_seconds, expires_at, lifetime_implied, \
         source_id, source_path, fork_position, fork_anchor, fork_sub_offset, lineage"
    };
}
pub(super) use head_columns;

/// The index of the first column that a query selects after a head's.
pub(super) const AFTER_HEAD: usize = STATE.len() + SPEC.len();

/// How to get one column's value from a head.
#[derive(Clone, Copy)]
pub(super) enum Getter {
    Int(fn(&Head) -> Option<i64>),
    Bool(fn(&Head) -> bool),
    Text(fn(&Head) -> Option<&str>),
    Blob(fn(&Head) -> Option<Cow<'_, [u8]>>),
}

use Getter::{Blob, Bool, Int, Text};

/// The id, and all that a batch can change.
pub(super) const STATE: [(&str, Getter); 19] = [
    ("id", Int(|head| Some(head.id()))),
    ("version", Int(|head| Some(head.version))),
    ("tail", Int(|head| Some(head.tail.position))),
    ("tail_tick", Int(|head| Some(head.tail.tick))),
    ("tail_messages", Int(|head| Some(head.tail.messages))),
    ("producer", Blob(|head| Some(head.resident.as_ref()?.encode().into()))),
    ("ephemeral_bytes", Int(|head| Some(head.ephemeral_bytes))),
    ("terms", Int(|head| Some(head.terms))),
    ("start", Int(|head| Some(head.start.position))),
    ("start_tick", Int(|head| Some(head.start.tick))),
    ("start_messages", Int(|head| Some(head.start.messages))),
    ("oldest_at", Int(|head| Some(head.oldest_at))),
    ("forks", Int(|head| Some(head.forks))),
    ("boot", Int(|head| Some(head.boot))),
    ("deadline", Int(|head| head.deadline)),
    ("closed", Bool(|head| head.closed)),
    ("closed_by", Blob(|head| head.closed_by.as_deref().map(Cow::from))),
    ("stream_seq", Blob(|head| head.stream_seq.as_deref().map(Cow::from))),
    ("history", Blob(|head| Some(head.history.encode().into()))),
];

const WITH_TAIL: usize = 5;
const WITH_PRODUCER_OR_EPHEMERAL: usize = 8;

/// All that is fixed at creation.
pub(super) const SPEC: [(&str, Getter); 13] = [
    ("path", Text(|head| Some(head.spec.path.as_str()))),
    ("content_type", Text(|head| Some(head.spec.content_type.as_str()))),
    ("ephemeral", Bool(|head| head.spec.mode == Mode::Ephemeral)),
    ("created_at", Int(|head| Some(head.spec.created_at))),
    ("ttl_seconds", Int(|head| head.spec.lifetime?.ttl_seconds())),
    ("expires_at", Int(|head| head.spec.lifetime?.expires_at())),
    ("lifetime_implied", Bool(|head| head.spec.lifetime_implied)),
    ("source_id", Int(|head| Some(head.lineage().last()?.id))),
    ("source_path", Text(|head| Some(head.spec.origin.as_ref()?.source.as_str()))),
    ("fork_position", Int(|head| Some(head.lineage().last()?.end))),
    ("fork_anchor", Int(|head| Some(head.spec.origin.as_ref()?.anchor))),
    ("fork_sub_offset", Int(|head| Some(head.spec.origin.as_ref()?.sub_offset))),
    ("lineage", Blob(|head| Some(encode_lineage(&head.spec.origin.as_ref()?.lineage).into()))),
];

/// The start of [`STATE`] that holds all that the batch changed in heads that were there before. It comes in only
/// three lengths, which keeps the number of distinct statements small.
pub(super) fn moved_columns(changes: &Changes) -> &'static [(&'static str, Getter)] {
    let needed = |before: &Head, head: &Head| {
        // In full, so that a new field cannot be overlooked.
        let Head {
            spec: _,
            version: _,
            tail: _,
            resident,
            ephemeral_bytes,
            terms,
            start,
            oldest_at,
            forks,
            boot,
            deadline,
            closed,
            closed_by,
            stream_seq,
            history,
        } = before;
        if (start, oldest_at, forks, boot, deadline)
            != (&head.start, &head.oldest_at, &head.forks, &head.boot, &head.deadline)
            || (closed, closed_by, stream_seq, history)
                != (&head.closed, &head.closed_by, &head.stream_seq, &head.history)
        {
            STATE.len()
        } else if (resident, ephemeral_bytes, terms) != (&head.resident, &head.ephemeral_bytes, &head.terms) {
            WITH_PRODUCER_OR_EPHEMERAL
        } else {
            WITH_TAIL
        }
    };
    let each = changes.moved_heads().map(|(before, head)| needed(before, head));
    &STATE[..each.max().unwrap_or(WITH_TAIL)]
}

fn encode_lineage(lineage: &[Ancestor]) -> Vec<u8> {
    lineage.iter().flat_map(|ancestor| [ancestor.id, ancestor.end]).flat_map(i64::to_be_bytes).collect()
}

fn decode_lineage(bytes: &[u8]) -> Vec<Ancestor> {
    let (numbers, _) = bytes.as_chunks();
    let (pairs, _) = numbers.as_chunks();
    pairs
        .iter()
        .map(|[id, end]| Ancestor { id: i64::from_be_bytes(*id), end: i64::from_be_bytes(*end) })
        .collect()
}

/// The few types that the schemas use, from a row of either database.
pub(super) trait Fields {
    fn maybe_int(&self, index: usize) -> Result<Option<i64>>;
    fn flag(&self, index: usize) -> Result<bool>;
    fn maybe_text(&self, index: usize) -> Result<Option<&str>>;
    fn maybe_blob(&self, index: usize) -> Result<Option<&[u8]>>;

    fn int(&self, index: usize) -> Result<i64> {
        self.maybe_int(index)?.ok_or_else(|| damaged("number"))
    }

    fn text(&self, index: usize) -> Result<&str> {
        self.maybe_text(index)?.ok_or_else(|| damaged("text"))
    }

    fn blob(&self, index: usize) -> Result<&[u8]> {
        Ok(self.maybe_blob(index)?.unwrap_or_default())
    }

    /// A position, a tick and a count of messages, in a row.
    fn mark(&self, first: usize) -> Result<Mark> {
        Ok(Mark { position: self.int(first)?, tick: self.int(first + 1)?, messages: self.int(first + 2)? })
    }

    /// From `position, tick, messages, committed_at, bounds`.
    fn chunk_index(&self) -> Result<ChunkIndex> {
        Ok(ChunkIndex { start: self.mark(0)?, committed_at: self.int(3)?, bounds: self.blob(4)?.to_vec() })
    }

    /// From [`head_columns`].
    fn head(&self) -> Result<Head> {
        let origin = match self.maybe_text(27)? {
            Some(source) => Some(Origin {
                source: StreamPath::stored(source),
                anchor: self.int(29)?,
                sub_offset: self.int(30)?,
                lineage: decode_lineage(self.blob(31)?),
            }),
            None => None,
        };
        let spec = Spec {
            id: self.int(0)?,
            path: StreamPath::stored(self.text(19)?),
            content_type: ContentType::parse(self.text(20)?).ok_or_else(|| damaged("content type"))?,
            mode: if self.flag(21)? { Mode::Ephemeral } else { Mode::Durable },
            created_at: self.int(22)?,
            lifetime: self.maybe_int(23)?.map(Lifetime::Idle).or(self.maybe_int(24)?.map(Lifetime::Until)),
            lifetime_implied: self.flag(25)?,
            origin,
        };
        let resident =
            self.maybe_blob(5)?.map(|bytes| Resident::decode(bytes).ok_or_else(|| damaged("producer")));
        Ok(Head {
            spec: Arc::new(spec),
            version: self.int(1)?,
            terms: self.int(7)?,
            tail: self.mark(2)?,
            start: self.mark(8)?,
            oldest_at: self.int(11)?,
            ephemeral_bytes: self.int(6)?,
            forks: self.int(12)?,
            boot: self.int(13)?,
            deadline: self.maybe_int(14)?,
            closed: self.flag(15)?,
            closed_by: self.maybe_blob(16)?.map(bytes::Bytes::copy_from_slice),
            stream_seq: self.maybe_blob(17)?.map(bytes::Bytes::copy_from_slice),
            resident: resident.transpose()?,
            history: History::decode(self.blob(18)?).ok_or_else(|| damaged("history"))?,
        })
    }
}

impl<R: Row> Fields for R
where
    usize: ColumnIndex<R>,
    for<'r> i64: Decode<'r, R::Database> + Type<R::Database>,
    for<'r> bool: Decode<'r, R::Database> + Type<R::Database>,
    for<'r> &'r str: Decode<'r, R::Database> + Type<R::Database>,
    for<'r> &'r [u8]: Decode<'r, R::Database> + Type<R::Database>,
{
    fn maybe_int(&self, index: usize) -> Result<Option<i64>> {
        Ok(self.try_get(index)?)
    }

    fn flag(&self, index: usize) -> Result<bool> {
        Ok(self.try_get(index)?)
    }

    fn maybe_text(&self, index: usize) -> Result<Option<&str>> {
        Ok(self.try_get(index)?)
    }

    fn maybe_blob(&self, index: usize) -> Result<Option<&[u8]>> {
        Ok(self.try_get(index)?)
    }
}

pub(super) fn snapshot(now: Micros, rows: &[impl Fields]) -> Result<Snapshot> {
    Ok(Snapshot { now, heads: rows.iter().map(Fields::head).collect::<Result<_>>()? })
}

fn damaged(what: &str) -> StoreError {
    StoreError::Rejected(format!("a stored {what} is missing or damaged"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn heads_are_read_in_the_order_in_which_they_are_written() {
        let names: Vec<_> = STATE.iter().chain(&SPEC).map(|(name, _)| *name).collect();
        assert_eq!(names.join(", "), head_columns!());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_lineage_round_trips(pairs: Vec<(i64, i64)>) {
            let lineage: Vec<_> = pairs.into_iter().map(|(id, end)| Ancestor { id, end }).collect();
            prop_assert_eq!(decode_lineage(&encode_lineage(&lineage)), lineage);
        }
    }
}
