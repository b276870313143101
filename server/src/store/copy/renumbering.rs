//! New ids for streams that go into shards, where an id must tell its shard. No offset holds an id.

use futures_util::TryStreamExt;

use super::{
    source::Source,
    tables::{Column, Kind, Row, Shape, Table, Value},
};
use crate::{
    model::{Sharding, StreamId, StreamPath, Task},
    store::OpenError,
};

/// Deleted streams count until their data has been freed.
static ALL_STREAMS: Table = Table {
    name: "streams",
    key: &["id"],
    is_of_streams: true,
    made_by: Some((
        "(SELECT id, path FROM streams UNION ALL SELECT stream_id, path FROM garbage) AS known",
        &["id", "path"],
    )),
};

/// The streams keep their order, and so do the rows of each shard. The new ids are far below those that nodes hand out.
pub struct Renumbering {
    sharding: Sharding,
    /// In order.
    old_ids: Vec<StreamId>,
    shards: Vec<u8>,
}

pub enum Destination {
    Home,
    Shard(usize),
    /// The row belongs to a stream that is gone.
    Nowhere,
}

impl Renumbering {
    pub async fn read(source: &mut Source, sharding: Sharding) -> Result<Self, OpenError> {
        let columns =
            [("id", Kind::Int), ("path", Kind::Text)].map(|(name, kind)| Column { name: name.into(), kind });
        let shape = Shape { table: &ALL_STREAMS, columns: columns.into() };
        let (mut rows, mut old_ids, mut shards) = (source.rows(&shape), Vec::new(), Vec::new());
        while let Some(row) = rows.try_next().await? {
            let id = row[0].int().unwrap_or_default();
            if old_ids.last() != Some(&id) {
                old_ids.push(id);
                shards.push(0);
            }
            // Garbage from format 1 has no path.
            if let Some((path, shard)) = row[1].text().zip(shards.last_mut()) {
                *shard = sharding.of_path(&StreamPath::stored(path)) as u8;
            }
        }
        Ok(Self { sharding, old_ids, shards })
    }

    /// 0, which no stream has, for one that is gone.
    fn new_id(&self, old: StreamId) -> StreamId {
        let new =
            |rank: usize| ((rank + 1) * self.sharding.count() + usize::from(self.shards[rank])) as StreamId;
        self.old_ids.binary_search(&old).map_or(0, new)
    }

    /// Puts the new ids in a row.
    pub fn apply(&self, shape: &Shape, row: &mut Row) -> Destination {
        let Table { name, is_of_streams, .. } = *shape.table;
        if name == "work" && row[1].int() >= Some(Task::Objects as i64) {
            return Destination::Home;
        }
        for (index, (column, value)) in shape.columns.iter().zip(row.iter_mut()).enumerate() {
            match (&*column.name, value) {
                ("stream_id" | "source_id" | "fork_id", Value::Int(Some(id))) => *id = self.new_id(*id),
                (_, Value::Int(Some(id))) if index == 0 && is_of_streams => *id = self.new_id(*id),
                // Each ancestor's id, and then where its part ends.
                ("lineage", Value::Bytes(Some(lineage))) => {
                    for id in lineage.as_chunks_mut().0.iter_mut().step_by(2) {
                        *id = self.new_id(i64::from_be_bytes(*id)).to_be_bytes();
                    }
                }
                _ => {}
            }
        }
        match row[0].int() {
            _ if !is_of_streams => Destination::Home,
            Some(id @ 1..) => Destination::Shard(self.sharding.of(id)),
            _ => Destination::Nowhere,
        }
    }
}
