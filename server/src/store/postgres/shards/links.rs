//! Finds the streams that subscriptions are linked to and that have gone. Without shards, a join does that.

use std::{collections::BTreeMap, ops::Range};

use foldhash::HashSet;

use crate::{
    model::StreamId,
    store::{Reach, Result, columns::Fields, postgres::shard::PgShard},
};

const PAGE: usize = 1000;

/// About `limit` of them, at these paths. It passes over shards that are down.
pub async fn to_gone_streams(home: &PgShard, paths: Range<&str>, limit: usize) -> Result<Vec<StreamId>> {
    let (mut gone, mut from) = (Vec::new(), Some(paths.start.to_owned()));
    while let Some(start) = from.take().filter(|_| gone.len() < limit) {
        let query = home.query(
            "SELECT DISTINCT path, stream_id FROM tailwater.links
             WHERE path >= $1 AND path < $2 AND stream_id IS NOT NULL ORDER BY path LIMIT $3",
        );
        let rows = home.pool().fetch(query.bind(start).bind(paths.end).bind(PAGE as i64)).await?;
        from = rows.get(PAGE - 1).map(|last| last.text(0).map(|path| format!("{path}\u{1}"))).transpose()?;

        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        for row in &rows {
            by_shard.entry(home.database.sharding.of(row.int(1)?)).or_default().push(row.int(1)?);
        }
        for (index, linked) in by_shard {
            let shard = home.sibling(index);
            let query = shard.query(
                "SELECT id FROM tailwater.streams WHERE id = ANY ($1) AND deadline IS DISTINCT FROM 0",
            );
            if let Some(alive) =
                Reach::ThoseUp.ask(&shard, shard.pool().rows(query.bind(&linked), |row| row.int(0))).await?
            {
                let alive = HashSet::from_iter(alive);
                gone.extend(linked.into_iter().filter(|stream| !alive.contains(stream)));
            }
        }
    }
    Ok(gone)
}
