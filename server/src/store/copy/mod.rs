//! Copies a stopped deployment from SQLite to PostgreSQL, row for row.
//!
//! No record is kept of how far a copy has come. Each page of rows is compared with the target, and is written only if
//! it is not there. So a copy goes on where it stopped, and ends up whole even if the source was used in between.

mod tables;

use std::{path::Path, pin::pin, time::Duration};

use futures_util::{Stream, TryStreamExt};
pub(super) use tables::{Column, Kind, Row, Shape, TABLES, Table, Value};

use super::{OpenError, postgres::Import, sqlite::Export};

const PAGE_ROWS: usize = 2000;
const PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Default, Clone, Copy)]
pub struct Progress {
    pub streams: u64,
    pub all_rows: u64,
    /// Those that the target has been seen to hold.
    pub verified_rows: u64,
    /// Those among them that an earlier run had not written.
    pub written_rows: u64,
}

/// Calls `report` after each page. No node starts on the target until this has succeeded.
pub async fn copy(
    directory: &Path,
    url: &str,
    connect_timeout: Duration,
    report: impl Fn(Progress),
) -> Result<Progress, OpenError> {
    let mut source = Export::open(directory).await?;
    let mut target = Import::begin(url, connect_timeout).await?;
    let mut progress = Progress { streams: source.count("streams").await?, ..Progress::default() };
    for table in &TABLES {
        progress.all_rows += source.count(table.name).await?;
    }
    for table in &TABLES {
        let copied = copy_table(&mut source, &mut target, table, &mut progress, &report).await;
        copied.map_err(|error| {
            error.within(format_args!("the copy stopped at the table {}, and can be run again", table.name))
        })?;
    }
    target.finish().await?;
    source.close().await;
    Ok(progress)
}

async fn copy_table(
    source: &mut Export,
    target: &mut Import,
    table: &'static Table,
    progress: &mut Progress,
    report: &impl Fn(Progress),
) -> Result<(), OpenError> {
    let shape = target.shape(table, source.columns(table).await?).await?;
    let mut rows = pin!(source.rows(&shape));
    let (mut last, mut is_writing) = (None, false);
    while let page @ [_, ..] = &mut next_page(&mut rows).await?[..] {
        if !is_writing && !target.holds(&shape, last.as_ref(), page).await? {
            // All that follows goes, or a stream that was created again would find its path taken.
            target.remove_after(&shape, last.as_ref()).await?;
            is_writing = true;
        }
        if is_writing {
            target.add(&shape, last.as_ref(), page).await?;
            progress.written_rows += page.len() as u64;
        }
        progress.verified_rows += page.len() as u64;
        report(*progress);
        last = page.last_mut().map(std::mem::take);
    }
    target.remove_after(&shape, last.as_ref()).await
}

async fn next_page(
    rows: &mut (impl Stream<Item = Result<Row, OpenError>> + Unpin),
) -> Result<Vec<Row>, OpenError> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < PAGE_ROWS
        && bytes < PAGE_BYTES
        && let Some(row) = rows.try_next().await?
    {
        bytes += row.iter().filter_map(Value::bytes).map(<[u8]>::len).sum::<usize>();
        bytes += row.iter().filter_map(Value::text).map(str::len).sum::<usize>();
        page.push(row);
    }
    Ok(page)
}
