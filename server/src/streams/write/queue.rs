//! Jobs, and the bounded queues that hand them out in batches.

use std::{collections::VecDeque, sync::Arc};

use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::Instant,
};

use crate::{
    model::{Op, Outcome, StreamPath, Usage},
    streams::{budget::Permit, failure::Failure},
};

pub const MAX_BATCH_JOBS: usize = 2048;
/// A batch takes no further job once it has this much, since sending it copies it several times.
pub const MAX_BATCH_BYTES: usize = 4 << 20;
/// Waiting for more than this many jobs leaves the database idle for longer than it saves.
const WORTHWHILE_BATCH: usize = 64;

pub struct Job {
    pub path: StreamPath,
    pub op: Op,
    /// The sources that a fork, or the end of one, must also change.
    pub also_needs: Vec<StreamPath>,
    /// The room that it has reserved, if the stream has a quota.
    pub quota_room: Option<Usage>,
    pub deadline: Instant,
    pub reply: oneshot::Sender<Result<Outcome, Failure>>,
    /// The memory of the body, which stays taken even if the client has gone.
    pub _memory: Option<Arc<Permit>>,
    /// A copy of one that all jobs share, by which they are counted.
    pub _counted: Arc<()>,
}

impl Job {
    pub fn paths(&self) -> impl Iterator<Item = &StreamPath> {
        std::iter::once(&self.path).chain(&self.also_needs)
    }

    pub fn answer(self, result: Result<Outcome, Failure>) {
        self.reply.send(result).ok();
    }

    /// Refuses the job if the queue is full.
    pub fn send_to(self, queue: &mpsc::Sender<Job>) {
        match queue.try_send(self) {
            Ok(()) => {}
            Err(mpsc::error::TrySendError::Full(job)) => {
                job.answer(Err(Failure::Overloaded("too many writes are queued")))
            }
            Err(mpsc::error::TrySendError::Closed(job)) => job.answer(Err(Failure::Unavailable)),
        }
    }
}

pub struct Queue {
    pub sender: mpsc::Sender<Job>,
    receiver: mpsc::Receiver<Job>,
    /// Part of the last batch, to be tried again before anything else.
    again: VecDeque<Job>,
    last_batch_was_shared: bool,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        let (sender, receiver) = mpsc::channel(capacity);
        Self { sender, receiver, again: VecDeque::new(), last_batch_was_shared: false }
    }

    pub async fn wait_for_a_job(&mut self) {
        if self.again.is_empty() {
            self.again.extend(self.receiver.recv().await);
        }
    }

    /// Takes all jobs that are waiting. Refuses those whose time has run out, so it may return none.
    pub async fn next_batch(&mut self, max_jobs: usize) -> Vec<Job> {
        if self.last_batch_was_shared {
            self.let_others_join().await;
        }
        let mut jobs = Vec::with_capacity(max_jobs.min(self.receiver.len() + 1));
        self.fill(&mut jobs, max_jobs, &|_| true);
        self.last_batch_was_shared = jobs.len() > 1;
        jobs
    }

    /// Adds waiting jobs to a batch, until it is full or the next one does not fit.
    pub fn fill(&mut self, jobs: &mut Vec<Job>, max_jobs: usize, fits: &dyn Fn(&Job) -> bool) {
        let (mut bytes, now) = (jobs.iter().map(|job| job.op.len()).sum::<usize>(), Instant::now());
        while jobs.len() < max_jobs && bytes < MAX_BATCH_BYTES {
            let Some(job) = self.again.pop_front().or_else(|| self.receiver.try_recv().ok()) else { break };
            if job.deadline <= now {
                job.answer(Err(Failure::Unavailable));
            } else if fits(&job) {
                bytes += job.op.len();
                jobs.push(job);
            } else {
                return self.again.push_front(job);
            }
        }
    }

    /// Lets requests that have already reached the node go first, since a commit costs as much as some thirty
    /// appends in it. It sets no timer, so it holds nothing back once the node has no other work.
    async fn let_others_join(&mut self) {
        while let waiting @ ..WORTHWHILE_BATCH = self.receiver.len() {
            yield_now().await;
            if self.receiver.len() == waiting {
                break;
            }
        }
    }

    pub fn put_back(&mut self, jobs: Vec<Job>) {
        jobs.into_iter().rev().for_each(|job| self.again.push_front(job));
    }
}

/// A node's queues for one shard, each served by a writer of its own. A job moves down this list when it would hold others up.
pub struct Queues {
    /// For saves without a lock. A stream always takes the same one, so that its appends share batches.
    pub unlocked: Vec<Queue>,
    /// For saves under lock, which wait a moment for a head that another node holds.
    pub locked: Queue,
    /// For large writes, and those whose head was still busy after that moment.
    pub slow: Queue,
    /// In a store with shards, for writes that also change the outbox.
    pub publishing: Queue,
    /// The same for those that also change a stream of another shard. Apart, since that shard may keep them waiting.
    pub spanning: Queue,
}
