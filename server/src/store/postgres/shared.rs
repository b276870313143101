//! What the store's parts share. Each of the others adds its own statements.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    connect::Connector,
    hints::Hints,
    outbox::PgOutbox,
    pool::{Borrower, Pool, Query},
    start,
    url::Target,
};
use crate::{
    model::{Micros, Task},
    store::{OpenError, Result, columns::Fields},
};

#[derive(Clone)]
pub struct Settings {
    pub url: String,
    /// A direct connection for LISTEN, where `url` leads to a transaction pooler.
    pub listen_url: Option<String>,
    pub pool_size: usize,
    pub writers: usize,
    pub connect_timeout: Duration,
}

pub struct Postgres {
    pub(super) pool: Arc<Pool>,
    pub(super) hints: Arc<Hints>,
    pub(super) outbox: PgOutbox,
    pub(super) queue_start: Mutex<QueueStart>,
}

/// Where searches of the queues that are ordered by time begin.
///
/// While any session holds a snapshot, finished entries pile up at the front of each queue, and a search from the
/// very beginning passes over them all. Once that gets slow, most searches begin just before the first entry that
/// is still waiting. An entry that is added even earlier is found by the next whole search.
#[derive(Clone, Copy)]
pub(super) struct QueueStart {
    pub time: Micros,
    /// Each task has its own, since one that waits for the bucket keeps its first entry for long.
    pub tasks: [Micros; Task::ALL.len()],
    pub whole_search_at: tokio::time::Instant,
}

impl QueueStart {
    pub fn at_the_beginning(whole_search_at: tokio::time::Instant) -> Self {
        // Before every entry, with room to subtract from it.
        let time = Micros::MIN / 2;
        Self { time, tasks: [time; _], whole_search_at }
    }
}

impl Postgres {
    /// Connects, and brings the schema up to date.
    pub async fn open(settings: &Settings) -> Result<Self, OpenError> {
        let target = Target::parse(&settings.url, "the database URL")?;
        let listen_target = match &settings.listen_url {
            Some(url) => Target::parse(url, "the database URL for LISTEN")?,
            None => target.clone(),
        };
        let connector = Connector::new(target);
        start::prepare(&connector, settings.connect_timeout).await?;
        // Two more for writes that wait for locks, and for the hints.
        let pool = Pool::new(connector, settings.pool_size, settings.writers + 2);
        let hints = Arc::new(Hints::new(pool.clone(), listen_target));
        let queue_start = QueueStart::at_the_beginning(tokio::time::Instant::now());
        Ok(Self {
            outbox: PgOutbox::new(pool.clone(), hints.clone()),
            pool,
            hints,
            queue_start: Mutex::new(queue_start),
        })
    }

    /// Runs a statement that calls `tailwater.begin_write`, and returns a number for each thing that it saved.
    pub(super) async fn write(&self, query: Query<'_>) -> Result<Vec<i64>> {
        let sent_at = tokio::time::Instant::now();
        let saved = self.pool.rows(query, |row| row.int(0)).await?;
        self.pool.check_commit(Borrower::Reader, sent_at).await?;
        Ok(saved)
    }

    pub(super) fn queue_start(&self) -> Micros {
        self.queue_start.lock().time
    }
}
