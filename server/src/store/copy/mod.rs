//! Copies a stopped deployment from SQLite or PostgreSQL to PostgreSQL or its shards, row for row.
//!
//! No record is kept of how far a copy has come. Each page of rows is compared with the target, and is written only if
//! it is not there. So a copy goes on where it stopped, and ends up whole even if the source was used in between.

mod renumbering;
mod source;
mod tables;

use std::time::Duration;

use futures_util::TryStreamExt;
use renumbering::{Destination, Renumbering};
use source::Source;
#[cfg(test)]
pub(super) use tables::TABLES;
pub(super) use tables::{Column, Kind, Row, Shape, Table, Value};

use super::{OpenError, postgres::Import};

const PAGE_ROWS: usize = 2000;
const PAGE_BYTES: usize = 4 << 20;
/// Each shard has a page of its own.
const ALL_PAGES_BYTES: usize = 64 << 20;

#[derive(Debug, Default, Clone, Copy)]
pub struct Progress {
    pub streams: u64,
    pub all_rows: u64,
    /// Those that the target has been seen to hold.
    pub verified_rows: u64,
    /// Those among them that an earlier run had not written.
    pub written_rows: u64,
}

/// `from` is a URL or a data directory. Calls `report` after each page. No node starts on the target until this has succeeded.
pub async fn copy(
    from: &str,
    url: &str,
    connect_timeout: Duration,
    report: impl Fn(Progress),
) -> Result<Progress, OpenError> {
    let mut source = Source::open(from, connect_timeout).await?;
    let mut target = Import::begin(url, connect_timeout).await?;
    let (mut tables, mut renumbering) = (source.tables(), None);
    if let Some(sharding) = target.sharding {
        tables.push(&tables::ONLY_IN_SHARDS);
        renumbering = Some(Renumbering::read(&mut source, sharding).await?);
    }
    let mut progress = Progress { streams: source.count(tables[0]).await?, ..Progress::default() };
    for table in &tables {
        progress.all_rows += source.count(table).await?;
    }
    for table in tables {
        let copied =
            copy_table(&mut source, &mut target, renumbering.as_ref(), table, &mut progress, &report).await;
        copied.map_err(|error| {
            error.within(format_args!("the copy stopped at the table {}, and can be run again", table.name))
        })?;
    }
    target.finish(source.last_published().await?).await?;
    source.close().await;
    Ok(progress)
}

async fn copy_table(
    source: &mut Source,
    target: &mut Import,
    renumbering: Option<&Renumbering>,
    table: &'static Table,
    progress: &mut Progress,
    report: &impl Fn(Progress),
) -> Result<(), OpenError> {
    let shape = target.shape(table, source.columns(table).await?).await?;
    let shards =
        target.sharding.filter(|_| table.is_of_streams).into_iter().flat_map(|sharding| sharding.all());
    let home = table.made_by.is_none().then_some(None);
    let mut parts =
        Vec::from_iter(shards.map(Some).chain(home).map(|shard| Part { shard, ..Part::default() }));
    let (mut rows, page_bytes) = (source.rows(&shape), PAGE_BYTES.min(ALL_PAGES_BYTES / parts.len()));
    while let Some(mut row) = rows.try_next().await? {
        let index = match renumbering.map_or(Destination::Home, |ids| ids.apply(&shape, &mut row)) {
            Destination::Home => parts.len() - 1,
            Destination::Shard(shard) => shard,
            Destination::Nowhere => {
                progress.all_rows -= 1;
                continue;
            }
        };
        let part = &mut parts[index];
        part.bytes += row.iter().filter_map(Value::bytes).map(<[u8]>::len).sum::<usize>();
        part.bytes += row.iter().filter_map(Value::text).map(str::len).sum::<usize>();
        part.page.push(row);
        if part.page.len() == PAGE_ROWS || part.bytes >= page_bytes {
            part.store_page(target, &shape, progress).await?;
            report(*progress);
        }
    }
    for mut part in parts {
        part.store_page(target, &shape, progress).await?;
        target.remove_after(part.shard, &shape, part.last.as_ref()).await?;
        report(*progress);
    }
    Ok(())
}

/// What one schema of the target gets of a table.
#[derive(Default)]
struct Part {
    /// `None` for the home schema.
    shard: Option<usize>,
    page: Vec<Row>,
    bytes: usize,
    /// The row before the page.
    last: Option<Row>,
    is_writing: bool,
}

impl Part {
    async fn store_page(
        &mut self,
        target: &mut Import,
        shape: &Shape,
        progress: &mut Progress,
    ) -> Result<(), OpenError> {
        let (mut page, last) = (std::mem::take(&mut self.page), self.last.as_ref());
        if page.is_empty() {
            return Ok(());
        }
        if !self.is_writing && !target.holds(self.shard, shape, last, &page).await? {
            // All that follows goes, or a stream that was created again would find its path taken.
            target.remove_after(self.shard, shape, last).await?;
            self.is_writing = true;
        }
        if self.is_writing {
            target.add(self.shard, shape, last, &page).await?;
            progress.written_rows += page.len() as u64;
        }
        progress.verified_rows += page.len() as u64;
        (self.last, self.bytes) = (page.pop(), 0);
        Ok(())
    }
}
