//! When the parts of a page were committed.

use super::{Data, Page, page::Part};
use crate::{
    model::{Micros, indexed_rows},
    store::Located,
    streams::Failure,
};

/// Some bytes of a page that follow each other, and were committed together.
pub struct Commit {
    pub len: i64,
    /// `None` for ephemeral data, whose time is not kept.
    pub time: Option<Micros>,
}

impl Data {
    /// The first `most` commits of a page that was planned for one reader, and not filtered. Each can cost a query.
    pub async fn commits(&self, page: &Page, most: usize) -> Result<Vec<Commit>, Failure> {
        let mut commits = Vec::new();
        for part in &page.parts {
            let mut range = match part {
                Part::Stored(range) => range.clone(),
                Part::Loaded(data) => {
                    commits.push(Commit { len: data.len() as i64, time: None });
                    continue;
                }
            };
            while !range.is_empty() && commits.len() < most {
                // A source's rows may reach past the fork point.
                let (start, end) = (range.start, range.end.min(page.head.holder(range.start).end));
                let rows = match self.holding(&page.head, start).await? {
                    Located::Row(row) => vec![row],
                    Located::Segment(segment, stored) => {
                        let index = self.index(segment, stored).await?;
                        indexed_rows(&index)
                            .skip_while(|row| row.end().position <= start)
                            .take(most)
                            .collect()
                    }
                };
                for row in rows.iter().take_while(|row| row.start.position < end) {
                    let row_end = row.end().position.min(end);
                    commits.push(Commit { len: row_end - range.start, time: Some(row.committed_at) });
                    range.start = row_end;
                }
                if range.start == start {
                    return Err(Failure::Vanished);
                }
            }
        }
        commits.truncate(most);
        Ok(commits)
    }
}
