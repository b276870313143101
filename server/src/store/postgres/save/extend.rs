//! The form of the statement that saves appends at whatever tail each stream has by now.

use sqlx::{Postgres, QueryBuilder};

use super::{BatchId, Statement, rows_of};
use crate::model::{Changes, Head, Resident};

/// Every change must only grow its stream.
pub(in super::super) fn extension(changes: &Changes, batch: BatchId) -> QueryBuilder<Postgres> {
    let mut sql = Statement::new(changes, true);
    sql.grow_heads(changes);
    sql.insert_chunks_before_tails(changes);
    sql.finish(batch, "(SELECT tails || tail_messages FROM grown)")
}

impl Statement {
    fn grow_heads(&mut self, changes: &Changes) {
        let heads = || changes.moved_heads();
        let renews = heads().any(|(before, head)| before.deadline != head.deadline);
        let has_producers = heads().any(|(before, head)| before.resident != head.resident);

        self.0.push(
            ", moved AS (UPDATE tailwater.streams s
             SET version = new.version, tail = s.tail + new.bytes, tail_messages = s.tail_messages + new.messages",
        );
        self.0.push(if renews { ", deadline = greatest(s.deadline, new.deadline)" } else { "" });
        self.0.push(if has_producers { ", producer = coalesce(new.producer, s.producer)" } else { "" });
        self.0.push(" FROM settings, (SELECT ");
        self.column("id", heads().map(|(_, head)| head.id()))
            .column("version", heads().map(|(_, head)| head.version))
            .column("terms", heads().map(|(before, _)| before.terms))
            .column("bytes", heads().map(|(before, head)| head.tail.position - before.tail.position))
            .column("messages", heads().map(|(before, head)| head.tail.messages - before.tail.messages));
        if renews {
            self.column("deadline", heads().map(|(_, head)| head.deadline));
        }
        if has_producers {
            self.column(
                "follows",
                heads().map(|(before, head)| Some(if_other(before, head)?.encode_state())),
            )
            .column("producer", heads().map(|(before, head)| Some(if_other(head, before)?.encode())));
        }
        self.0.push("NULL) AS new WHERE s.id = new.id AND s.terms = new.terms").push(Self::IS_CURRENT);
        if has_producers {
            self.0.push(
                " AND (new.follows IS NULL OR substring(s.producer FOR length(new.follows)) = new.follows)",
            );
        }
        self.0.push(
            " RETURNING s.id, s.tail, s.tail_messages),
             grown AS (SELECT array_agg(id) AS ids, array_agg(tail) AS tails, array_agg(tail_messages) AS tail_messages
                       FROM (SELECT * FROM moved ORDER BY id) AS in_order)",
        );
        self.find_missed(changes);
    }

    /// `width_bucket` is a binary search, where a join would compare each row with each head.
    /// Rows get the statement's time, since that of the decision could be well before the rows that they follow.
    fn insert_chunks_before_tails(&mut self, changes: &Changes) {
        let rows = || rows_of(changes, |change| change.chunks.iter().map(|chunk| (change.head.tail, chunk)));
        self.0.push(
            ", chunks AS (INSERT INTO tailwater.chunks (stream_id, position, tick, messages, bounds, data, committed_at)
             SELECT stream_id,
                    (SELECT tails FROM grown)[width_bucket(stream_id, (SELECT ids FROM grown))] - bytes_to_tail,
                    tick,
                    (SELECT tail_messages FROM grown)[width_bucket(stream_id, (SELECT ids FROM grown))] - messages_to_tail,
                    bounds, data, (SELECT now FROM settings)
             FROM (SELECT ",
        );
        self.column("stream_id", rows().map(|(stream, _)| stream))
            .column("bytes_to_tail", rows().map(|(_, (tail, row))| tail.position - row.start.position))
            .column("messages_to_tail", rows().map(|(_, (tail, row))| tail.messages - row.start.messages))
            .column("tick", rows().map(|(_, (_, row))| row.start.tick))
            .column("bounds", rows().map(|(_, (_, row))| &row.block.bounds[..]))
            .column("data", rows().map(|(_, (_, row))| &row.block.data[..]))
            .unless_missed(changes);
        self.0.push(")");
    }
}

/// The head's resident, unless the other head has the same.
fn if_other<'a>(head: &'a Head, other: &Head) -> Option<&'a Resident> {
    head.resident.as_ref().filter(|_| head.resident != other.resident)
}
