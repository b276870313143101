//! Background work, in bounded steps. Every node does all of it, and any step may be repeated.

mod garbage;
mod retention;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashSet;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Failure, Streams};
use crate::model::{Changes, Micros, Op, SECOND, StreamId, Window};

const INTERVAL: Duration = Duration::from_millis(500);
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
const STREAMS_PER_STEP: usize = 256;
const ROWS_PER_STEP: usize = 2000;
/// Past this, ephemeral rows that overflow their window are freed only when they are too old.
const MAX_OVERFLOWING: usize = 100_000;

/// Whether a step left work that should be done at once.
enum Progress {
    More,
    Idle,
}

impl Progress {
    fn after(done: usize, limit: usize) -> Self {
        if done >= limit { Self::More } else { Self::Idle }
    }
}

pub fn start(streams: &Arc<Streams>) {
    repeat(streams, "reaping ended streams", |streams| async move { reap(&streams).await });
    repeat(streams, "freeing deleted data", |streams| async move { garbage::collect(&streams).await });
    let waiting = Arc::new(Mutex::new(VecDeque::new()));
    repeat(streams, "freeing ephemeral data", move |streams| free_ephemeral(streams, waiting.clone()));
    retention::start(streams);
}

fn repeat<F>(streams: &Arc<Streams>, what: &'static str, step: impl Fn(Arc<Streams>) -> F + Send + 'static)
where
    F: Future<Output = Result<Progress, Failure>> + Send,
{
    let owned = streams.clone();
    streams.spawn(async move {
        loop {
            let running = step(owned.clone());
            match timeout(STEP_TIMEOUT, running).await.unwrap_or(Err(Failure::Unavailable)) {
                Ok(Progress::More) => tokio::task::yield_now().await,
                Ok(Progress::Idle) => sleep(INTERVAL).await,
                Err(failure) => {
                    tracing::debug!(%failure, "{what} failed and will be tried again");
                    owned.metrics.upkeep_failures.increment(1);
                    sleep(INTERVAL).await;
                }
            }
        }
    });
}

fn seconds(span: Option<Micros>) -> f64 {
    span.unwrap_or(0).max(0) as f64 / SECOND as f64
}

async fn reap(streams: &Streams) -> Result<Progress, Failure> {
    let ended = streams.store.ended(STREAMS_PER_STEP).await?;
    streams.metrics.expiry_lag.set(seconds(ended.iter().map(|(_, late)| *late).max()));
    for result in join_all(ended.iter().map(|(path, _)| streams.submit(path, Op::Reap, None))).await {
        result?;
    }
    // Ending a fork may have left its source with none.
    Ok(Progress::after(ended.len(), 1))
}

/// Streams to which this node has lately written ephemeral data, whose windows may be over their size.
#[derive(Default)]
pub struct Overflowing(Mutex<HashSet<StreamId>>);

impl Overflowing {
    pub fn note(&self, changes: &Changes) {
        let mut written = changes.streams.iter().filter(|change| !change.ephemeral.is_empty()).peekable();
        if written.peek().is_some() {
            let mut streams = self.0.lock();
            let room = MAX_OVERFLOWING.saturating_sub(streams.len());
            streams.extend(written.map(|change| change.head.id()).take(room));
        }
    }
}

/// Streams, and when the rows that were written to them stop being safe from the size of the window.
type Waiting = Arc<Mutex<VecDeque<(Instant, Vec<StreamId>)>>>;

async fn free_ephemeral(streams: Arc<Streams>, waiting: Waiting) -> Result<Progress, Failure> {
    let written: Vec<_> = streams.overflowing.0.lock().drain().collect();
    let due: Vec<_> = {
        let (mut waiting, now) = (waiting.lock(), Instant::now());
        waiting.push_back((now + Window::MIN_AGE, written));
        std::iter::from_fn(|| waiting.pop_front_if(|(at, _)| *at <= now)).flat_map(|(_, due)| due).collect()
    };
    for group in due.chunks(STREAMS_PER_STEP).chain(due.is_empty().then_some(&[][..])) {
        while streams.store.free_ephemeral(group, ROWS_PER_STEP).await? >= ROWS_PER_STEP {
            tokio::task::yield_now().await;
        }
    }
    Ok(Progress::Idle)
}
