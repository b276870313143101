//! Heads and rows as columns. Both schemas have the same ones.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use serde_json::{Map, Value};
use sqlx::{ColumnIndex, Decode, Row, Type};

use super::error::{Result, StoreError};
use crate::model::{
    Ancestor, Block, Chunk, ChunkIndex, ContentType, Head, History, Key, Lifetime, Mark, Micros, Mode,
    Offset, Origin, ProducerState, Producers, Spec, StreamId, StreamPath, UsedKey,
};

/// How many columns the view `heads` has, and so the index of the first that a query selects after them.
pub(super) const AFTER_HEAD: usize = STATE.len() + SPEC.len() + 6;
/// The most rows of one stream in [`NewRows`].
pub(super) const MAX_NEW_ROWS: i64 = 64;

/// Heads as they were at one moment, those of streams that have ended included.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// Meaningless when there are no heads.
    pub now: Micros,
    pub heads: Vec<Head>,
}

/// What a stream holds from some position on.
#[derive(Debug, PartialEq)]
pub struct NewRows {
    pub stream: StreamId,
    pub version: i64,
    /// In order, each with its time. `None` if they were too many or too large.
    pub rows: Option<Vec<(Chunk, Micros)>>,
}

/// How to get one column's value from a head.
#[derive(Clone, Copy)]
pub(super) enum Getter {
    Int(fn(&Head) -> Option<i64>),
    Bool(fn(&Head) -> bool),
    Text(fn(&Head) -> Option<&str>),
    Blob(fn(&Head) -> Option<Cow<'_, [u8]>>),
}

use Getter::{Blob, Bool, Int, Text};

/// The id, and all that a batch can change. The view `heads` and the function `tailwater.save` have this order.
pub(super) const STATE: [(&str, Getter); 22] = [
    ("id", Int(|head| Some(head.id()))),
    ("version", Int(|head| Some(head.version))),
    ("tail", Int(|head| Some(head.tail.position))),
    ("tail_tick", Int(|head| Some(head.tail.tick))),
    ("tail_messages", Int(|head| Some(head.tail.messages))),
    ("start", Int(|head| Some(head.start.position))),
    ("start_tick", Int(|head| Some(head.start.tick))),
    ("start_messages", Int(|head| Some(head.start.messages))),
    ("oldest_at", Int(|head| Some(head.oldest_at))),
    ("ephemeral_bytes", Int(|head| Some(head.ephemeral_bytes))),
    ("forks", Int(|head| Some(head.forks))),
    ("boot", Int(|head| Some(head.boot))),
    ("deadline", Int(|head| head.deadline)),
    ("closed", Bool(|head| head.closed)),
    ("closed_by", Blob(|head| head.closed_by.as_deref().map(Cow::from))),
    ("history", Blob(|head| Some(head.history.encode().into()))),
    ("has_producer_rows", Bool(|head| head.has_producer_rows)),
    ("stream_seq", Blob(|head| head.stream_seq.as_deref().map(Cow::from))),
    ("producer", Blob(|head| Some(head.producers.encode().into()))),
    ("is_queued", Bool(|head| head.is_queued)),
    ("close_reason", Blob(|head| Some(head.close_reason.as_ref()?.as_bytes().into()))),
    ("appended_at", Int(|head| head.appended_at)),
];

/// All that is fixed at creation.
const SPEC: [(&str, Getter); 14] = [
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
    ("idle_close", Int(|head| head.spec.idle_close)),
];

/// A JSON array with an object for each head. Bytes are in hexadecimal, after `hex_prefix`.
pub(super) fn heads_as_json<'a>(heads: impl Iterator<Item = &'a Head>, hex_prefix: &str) -> String {
    let value = |getter, head| match getter {
        Int(get) => Value::from(get(head)),
        Bool(get) => get(head).into(),
        Text(get) => get(head).into(),
        Blob(get) => get(head).map(|bytes| format!("{hex_prefix}{}", hex(&bytes))).into(),
    };
    let columns = || STATE.iter().chain(&SPEC);
    let object =
        |head| Map::from_iter(columns().map(|(name, getter)| ((*name).into(), value(*getter, head))));
    Value::from_iter(heads.map(object)).to_string()
}

pub(super) fn hex(bytes: &[u8]) -> String {
    format!("{:x}", Bytes::copy_from_slice(bytes))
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
    fn chunk_index(&self, first: usize) -> Result<ChunkIndex> {
        let (start, committed_at) = (self.mark(first)?, self.int(first + 3)?);
        Ok(ChunkIndex { start, committed_at, bounds: self.blob(first + 4)?.to_vec() })
    }

    /// From `stream_id, id, epoch, seq`.
    fn producer(&self) -> Result<(StreamId, Bytes, ProducerState)> {
        let state = ProducerState { epoch: self.int(2)?, seq: self.int(3)? };
        Ok((self.int(0)?, Bytes::copy_from_slice(self.blob(1)?), state))
    }

    /// From `stream_id, name, request, tail, closed, expires_at`.
    fn used_key(&self) -> Result<(StreamId, UsedKey)> {
        let digest = |index| self.blob(index)?.try_into().map_err(|_| damaged("key"));
        let key = Key { name: digest(1)?, request: digest(2)? };
        let tail = Offset::parse(self.text(3)?).ok_or_else(|| damaged("offset"))?;
        Ok((self.int(0)?, UsedKey { key, tail, closed: self.flag(4)?, expires_at: self.int(5)? }))
    }

    /// From the view `heads`.
    fn head(&self) -> Result<Head> {
        let origin = match self.maybe_text(30)? {
            Some(source) => Some(Origin {
                source: StreamPath::stored(source),
                anchor: self.int(32)?,
                sub_offset: self.int(33)?,
                lineage: decode_lineage(self.blob(34)?),
            }),
            None => None,
        };
        let spec = Spec {
            id: self.int(0)?,
            path: StreamPath::stored(self.text(22)?),
            content_type: ContentType::parse(self.text(23)?).ok_or_else(|| damaged("content type"))?,
            mode: if self.flag(24)? { Mode::Ephemeral } else { Mode::Durable },
            created_at: self.int(25)?,
            lifetime: self.maybe_int(26)?.map(Lifetime::Idle).or(self.maybe_int(27)?.map(Lifetime::Until)),
            lifetime_implied: self.flag(28)?,
            idle_close: self.maybe_int(35)?,
            origin,
        };
        let last_position = self.maybe_int(36)?;
        let producers = Producers::decode(self.blob(18)?, self.maybe_int(40)?.or(last_position));
        let mut head = Head {
            spec: Arc::new(spec),
            version: self.int(1)?,
            tail: self.mark(2)?,
            start: self.mark(5)?,
            oldest_at: self.int(8)?,
            ephemeral_bytes: self.int(9)?,
            forks: self.int(10)?,
            boot: self.int(11)?,
            deadline: self.maybe_int(12)?,
            appended_at: self.maybe_int(21)?,
            closed: self.flag(13)?,
            close_reason: self.maybe_blob(20)?.map(|reason| String::from_utf8_lossy(reason).into()),
            closed_by: self.maybe_blob(14)?.map(Bytes::copy_from_slice),
            history: History::decode(self.blob(15)?).ok_or_else(|| damaged("history"))?,
            has_producer_rows: self.flag(16)?,
            stream_seq: self.maybe_blob(17)?.map(Bytes::copy_from_slice),
            producers: producers.ok_or_else(|| damaged("producer"))?,
            is_queued: self.flag(19)?,
        };
        if let Some(position) = last_position {
            let start = Mark { position, tick: head.tail.tick, messages: self.int(37)? };
            head.advance_past(start, self.blob(39)?, self.int(38)?);
        }
        Ok(head)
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

/// From the columns of [`Fields::chunk_index`], and then `data, id, version, stream_seq, producers, producers_from`.
/// A stream's rows come together and in order. One that has none has a row of nulls, and `data` is null if the row
/// reaches too far.
pub(super) fn new_rows<R: Fields>(rows: &[R]) -> Result<Vec<NewRows>> {
    let of_stream = |rows: &[R]| {
        let (first, mut found) = (&rows[0], Vec::new());
        for row in rows {
            if let Some(data) = row.maybe_blob(5)? {
                let chunk = Chunk {
                    start: row.mark(0)?,
                    block: Block { bounds: row.blob(4)?.to_vec(), data: data.to_vec() },
                    stream_seq: row.maybe_blob(8)?.map(Bytes::copy_from_slice),
                    producers: row.maybe_blob(9)?.map(<[u8]>::to_vec),
                    producers_from: row.maybe_int(10)?,
                };
                found.push((chunk, row.int(3)?));
            }
        }
        let is_all = first.maybe_int(0)?.is_none()
            || (found.len() == rows.len() && found.len() < MAX_NEW_ROWS as usize);
        Ok(NewRows { stream: first.int(6)?, version: first.int(7)?, rows: is_all.then_some(found) })
    };
    rows.chunk_by(|a, b| a.int(6).ok() == b.int(6).ok()).map(of_stream).collect()
}

fn damaged(what: &str) -> StoreError {
    StoreError::Rejected(format!("a stored {what} is missing or damaged"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_lineage_round_trips(pairs: Vec<(i64, i64)>) {
            let lineage: Vec<_> = pairs.into_iter().map(|(id, end)| Ancestor { id, end }).collect();
            prop_assert_eq!(decode_lineage(&encode_lineage(&lineage)), lineage);
        }
    }
}
