//! A batch as the parameters of the statements that save it.

use super::{pool::Query, shard::PgShard};
use crate::{
    model::{Change, Changes},
    store::{
        Garbage,
        columns::{Getter, STATE, heads_as_json},
    },
};

/// Binds one array for each closure, which gets its value from a row.
macro_rules! bind_columns {
    ($query:expr, $rows:expr, $($value:expr),+ $(,)?) => {
        $query$(.bind($crate::store::postgres::statements::array($rows.map($value))))+
    };
}
pub(super) use bind_columns;

/// Null in place of an array with nothing but nulls, or nothing at all. Unnested beside others it gives the same, and
/// it costs less.
pub(super) fn array<T>(values: impl Iterator<Item = Option<T>>) -> Option<Vec<Option<T>>> {
    Some(Vec::from_iter(values)).filter(|values| values.iter().any(Option::is_some))
}

pub(super) fn save<'q>(shard: &PgShard, changes: &'q Changes, writer: i64, batch: i64) -> Query<'q> {
    let Changes { moment, save_by, must_flush, streams, .. } = changes;
    let query = shard.query(include_str!("sql/save.sql")).bind(writer).bind(batch);
    let query = query.bind(moment.boot).bind(save_by).bind(must_flush);
    let query = bind_columns!(
        query,
        changes.rows(|change| &change.before),
        |(stream, _)| Some(stream),
        |(_, seen)| Some(seen.version),
        |(_, seen)| Some(seen.tail.position),
    );

    let mut new =
        streams.iter().filter(|change| change.before.is_none()).map(|change| &change.head).peekable();
    let mut query = query.bind(new.peek().is_some().then(|| heads_as_json(new, "\\x")));
    let rewritten = streams.iter().filter(|change| change.rewrites_head && change.before.is_some());
    let rewritten: Vec<_> = rewritten.map(|change| &change.head).collect();
    for (_, getter) in STATE {
        let heads = rewritten.iter().copied();
        query = match getter {
            Getter::Int(get) => query.bind(array(heads.map(get))),
            Getter::Bool(get) => query.bind(array(heads.map(|head| Some(get(head))))),
            Getter::Text(get) => query.bind(array(heads.map(get))),
            Getter::Blob(get) => query.bind(array(heads.map(|head| get(head).map(Vec::from)))),
        };
    }

    let query = bind_columns!(
        query,
        changes.rows(|change| &change.chunks),
        |(stream, _)| Some(stream),
        |(_, row)| Some(row.start.position),
        |(_, row)| Some(row.start.tick),
        |(_, row)| Some(row.start.messages),
        |(_, row)| Some(&row.block.bounds[..]),
        |(_, row)| Some(&row.block.data[..]),
        |(_, row)| row.stream_seq.as_deref(),
        |(_, row)| row.producers.as_deref(),
        |(_, row)| row.producers_from,
    );
    let query = bind_columns!(
        query,
        changes.rows(|change| &change.ephemeral),
        |(stream, _)| Some(stream),
        |(_, row)| Some(row.last_tick),
        |(_, row)| Some(row.start.position),
        |(_, row)| Some(row.start.tick),
        |(_, row)| Some(row.start.messages),
        |(_, row)| Some(row.safe_until),
        |(_, row)| Some(row.expires_at),
        |(_, row)| Some(row.kept_until_bytes),
        |(_, row)| Some(&row.block.bounds[..]),
        |(_, row)| Some(&row.block.data[..]),
    );
    bind_columns!(
        query,
        changes.rows(|change| &change.work),
        |(stream, _)| Some(stream),
        |(_, (task, _))| Some(*task as i64),
        |(_, (_, due_at))| Some(*due_at),
    )
}

/// `None` if the batch has nothing for it.
pub(super) fn save_locked<'q>(shard: &PgShard, changes: &'q Changes) -> Option<Query<'q>> {
    let garbage = Garbage::left_by(changes);
    let has_rows = |change: &Change| {
        !(change.evicted.is_empty()
            && change.forgotten.is_empty()
            && change.old_tokens.is_empty()
            && change.keys.is_empty())
    };
    if garbage.is_empty() && changes.released.is_empty() && !changes.streams.iter().any(has_rows) {
        return None;
    }
    let query = shard.query(include_str!("sql/save_locked.sql")).bind(changes.moment.now);
    let query = bind_columns!(query, changes.removed.iter(), |stream| Some(*stream));
    let query = bind_columns!(query, changes.released.iter(), |stream| Some(*stream));
    let query = bind_columns!(
        query,
        garbage.iter(),
        |(stream, _)| Some(*stream),
        |(_, range)| Some(range.start),
        |(_, range)| Some(range.end)
    );
    let query = bind_columns!(
        query,
        changes.rows(|change| &change.evicted),
        |(stream, _)| Some(stream),
        |(_, known)| Some(&known.id[..]),
        |(_, known)| Some(known.state.epoch),
        |(_, known)| Some(known.state.seq),
        |(_, known)| Some(known.used_at),
    );
    let forgotten = || changes.rows(|change| &change.forgotten);
    let query = bind_columns!(
        query,
        forgotten(),
        |(stream, _)| Some(stream),
        |(_, (id, _))| Some(&id[..]),
        |(_, (_, cutoff))| Some(*cutoff)
    );
    let old_tokens = || changes.rows(|change| &change.old_tokens);
    let query = bind_columns!(
        query,
        old_tokens(),
        |(stream, _)| Some(stream),
        |(_, old)| Some(old.token as i64),
        |(_, old)| Some(old.upto)
    );
    Some(bind_columns!(
        query,
        changes.rows(|change| &change.keys),
        |(stream, _)| Some(stream),
        |(_, used)| Some(&used.key.name[..]),
        |(_, used)| Some(&used.key.request[..]),
        |(_, used)| Some(used.tail.to_string()),
        |(_, used)| Some(used.closed),
        |(_, used)| Some(used.expires_at),
    ))
}
