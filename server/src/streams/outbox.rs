//! Feeds the messages that were published from SQL to the write path, as one job for each stream.
//!
//! The outbox is the only record of progress. A save removes its messages, and fails if they are gone. So any node may
//! try any message, and whatever fails is simply found again.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{
    failure::{Failure, in_time},
    live::Hub,
    node::{Node, POLL},
    write::{MAX_BATCH_BYTES, MAX_BATCH_JOBS, Writes},
};
use crate::{
    config::Limits,
    model::{ContentType, Delivered, Op, Outcome, Publish, SECOND, StreamPath},
    store::{Outbox, PublishLimits, Published, StoreError},
};

/// Commits that closely follow a wake-up send none of their own. So a node polls this often after one, and
/// ever more slowly while nothing happens.
const LEAST_INTERVAL: Duration = Duration::from_millis(5);
/// While readers wait and no hints arrive, or messages are waiting for a lock.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a node leaves the work to another that got there first, or to a database that is in trouble.
const GIVE_WAY: Duration = Duration::from_millis(100);
/// No more is taken while this many batches' worth is waiting for locks.
const MAX_WAITING_BATCHES: usize = 4;

pub async fn drain(node: Arc<Node>, writes: Arc<Writes>, hub: Arc<Hub>) {
    let Some(outbox) = node.store.outbox() else { return };
    let (queued, answers) = Default::default();
    let feeder =
        Feeder { node: &node, writes: &writes, outbox, queued, answers, max_messages: MAX_BATCH_JOBS };
    tokio::join!(share_limits(&node, outbox), feeder.run(&hub));
}

async fn share_limits(node: &Node, outbox: &dyn Outbox) {
    let (limits, wait) = (&node.config.limits, node.config.database_wait);
    let limits = PublishLimits {
        message_bytes: limits.max_append_bytes,
        path_bytes: limits.max_path_bytes,
        content_type_bytes: limits.max_header_bytes,
    };
    while let Err(error) = in_time(Instant::now() + wait, outbox.set_limits(limits)).await {
        tracing::warn!(%error, "the limits for tailwater.publish could not be saved");
        sleep(wait.max(POLL)).await;
    }
}

enum Round {
    Empty,
    /// All that could be taken was.
    CaughtUp {
        moved_any: bool,
    },
    Behind,
    Failed,
}

struct Feeder<'a> {
    node: &'a Node,
    writes: &'a Writes,
    outbox: &'a dyn Outbox,
    /// The jobs that have not been answered. Later messages for their streams stay, which keeps them in order.
    queued: HashMap<StreamPath, Arc<[Publish]>>,
    answers: FuturesUnordered<BoxFuture<'static, (StreamPath, Result<Outcome, Failure>)>>,
    /// Halves when the database rejects a job, until the message at fault is alone.
    max_messages: usize,
}

impl Feeder<'_> {
    async fn run(mut self, hub: &Hub) {
        let (mut active_at, mut has_warned) = (Instant::now(), false);
        loop {
            let round = self.round().await.inspect_err(|error| {
                if !has_warned {
                    tracing::warn!(%error, "published messages are waiting for the database");
                }
                self.node.metrics.upkeep_failures.increment(1);
            });
            has_warned = round.is_err();
            let must_poll = match round {
                Ok(Round::Empty) => hub.is_polled(),
                Ok(Round::CaughtUp { moved_any }) => {
                    active_at = if moved_any { Instant::now() } else { active_at };
                    true
                }
                Ok(Round::Behind) => continue,
                Ok(Round::Failed) | Err(_) => {
                    sleep(GIVE_WAY).await;
                    continue;
                }
            };
            let interval = (active_at.elapsed() / 2).max(LEAST_INTERVAL);
            let pause = async {
                match must_poll {
                    true => sleep(interval.min(POLL_INTERVAL)).await,
                    false if interval < POLL => sleep(interval).await,
                    false => {
                        self.node
                            .until_due(self.node.home(), |due| due.published.or(hub.is_polled().then_some(0)))
                            .await
                    }
                }
            };
            tokio::select! {
                () = self.outbox.woken() => active_at = Instant::now(),
                () = pause => {}
            }
        }
    }

    /// Queues the first messages, and waits for the answers, except those that wait for a lock.
    async fn round(&mut self) -> Result<Round, StoreError> {
        let (was_idle, deadline) = (self.queued.is_empty(), Instant::now() + self.node.config.database_wait);
        let queued_bytes: usize = self.queued.values().flat_map(|job| job.iter()).map(Publish::len).sum();
        let has_room = queued_bytes < MAX_WAITING_BATCHES * MAX_BATCH_BYTES
            && self.queued.len() < MAX_WAITING_BATCHES * MAX_BATCH_JOBS;
        let except: Vec<_> = self.queued.keys().map(StreamPath::as_str).collect();
        let max_messages = if has_room { self.max_messages } else { 0 };
        let full = self.full_shards();
        let waiting =
            in_time(deadline, self.outbox.waiting(&except, &full, max_messages, MAX_BATCH_BYTES)).await?;
        self.node.metrics.outbox_lag.set(waiting.lag.unwrap_or(0).max(0) as f64 / SECOND as f64);
        if waiting.lag.is_none() && was_idle {
            return Ok(Round::Empty);
        }
        let bytes: usize = waiting.messages.iter().map(|message| message.data.len()).sum();
        let is_behind = waiting.messages.len() == self.max_messages || bytes >= MAX_BATCH_BYTES;

        let (config, others) = (self.node.config.clone(), self.queued.len());
        let parsed = spawn_blocking(move || parse(waiting.messages, &config.limits)).await;
        let (jobs, mut failed) = parsed.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        for (path, messages) in jobs {
            let messages = Arc::from(messages);
            let answer = self.writes.submit(&path, Op::Publish(Arc::clone(&messages)));
            self.queued.insert(path.clone(), messages);
            self.answers.push(answer.map(|result| (path, result)).boxed());
        }

        let (mut delivered, mut is_outrun) = (Vec::new(), false);
        loop {
            let patience = if self.queued.len() > others { POLL_INTERVAL } else { Duration::ZERO };
            let Ok(Some((path, result))) = timeout(patience, self.answers.next()).await else { break };
            match (result, &*self.queued.remove(&path).unwrap_or_default()) {
                (Ok(Outcome::Published(done)), _) if !done.is_empty() => delivered.extend(done),
                (Err(Failure::Internal(cause)), [alone]) => {
                    failed.push(Delivered {
                        id: alone.id,
                        failure: Some(StoreError::Rejected(cause).to_string()),
                    });
                }
                (Err(Failure::Internal(_)), several) => self.max_messages = several.len().div_ceil(2).max(1),
                _ => is_outrun = true,
            }
        }
        if !delivered.is_empty() {
            self.max_messages = MAX_BATCH_JOBS.min(self.max_messages + self.max_messages.div_ceil(2));
        }
        self.count(&delivered);
        if !failed.is_empty() {
            let deadline = Instant::now() + self.node.config.database_wait;
            let moved = in_time(deadline, self.outbox.fail(&failed)).await?;
            self.count(&moved);
        }
        Ok(match (is_outrun && delivered.is_empty(), is_behind) {
            (true, _) => Round::Failed,
            (_, true) => Round::Behind,
            _ => Round::CaughtUp { moved_any: !delivered.is_empty() },
        })
    }

    /// Those that have their share of the room for waiting jobs, or whose worker has stalled. Their messages stay where they
    /// are, so that those of other shards can pass.
    fn full_shards(&self) -> Vec<usize> {
        let shards = &self.node.shards;
        let mut batches = vec![0.0; shards.sharding.count()];
        for (path, job) in self.queued.iter().filter(|_| shards.are_apart()) {
            let bytes: usize = job.iter().map(Publish::len).sum();
            batches[shards.sharding.of_path(path)] +=
                (bytes as f64 / MAX_BATCH_BYTES as f64).max(1.0 / MAX_BATCH_JOBS as f64);
        }
        let share = MAX_WAITING_BATCHES as f64 / batches.len() as f64;
        shards.sharding.all().filter(|shard| batches[*shard] >= share || shards.is_stalled(*shard)).collect()
    }

    fn count(&self, delivered: &[Delivered]) {
        let failed: Vec<_> = delivered.iter().filter(|message| message.failure.is_some()).collect();
        self.node.metrics.published.increment((delivered.len() - failed.len()) as u64);
        self.node.metrics.publish_failures.increment(failed.len() as u64);
        if let Some(Delivered { id, failure: reason }) = failed.first() {
            let count = failed.len();
            tracing::warn!(count, id, reason, "published messages were moved to tailwater.outbox_failures");
        }
    }
}

/// Returns the messages of each stream, and those that no stream could take. The size is not checked again: the call
/// has promised delivery.
fn parse(messages: Vec<Published>, limits: &Limits) -> (HashMap<StreamPath, Vec<Publish>>, Vec<Delivered>) {
    let parse = |Published { id, path, content_type, data }| {
        let path = StreamPath::new(&path, limits.max_path_bytes).map_err(|refusal| refusal.to_string())?;
        let content_type = ContentType::parse(&content_type)
            .ok_or("the content type must be a media type, such as text/plain")?;
        let publish = Publish::new(id, content_type, data, limits.max_json_depth);
        publish.map(|publish| (path, publish)).map_err(|refusal| refusal.to_string())
    };
    let (mut jobs, mut failed) = (HashMap::<_, Vec<_>>::default(), Vec::new());
    for message in messages {
        let id = message.id;
        match parse(message) {
            Ok((path, publish)) => jobs.entry(path).or_default().push(publish),
            Err(reason) => failed.push(Delivered { id, failure: Some(reason) }),
        }
    }
    (jobs, failed)
}
