//! The write path. Every change to a head is queued for a writer, which commits all that is waiting.

mod cache;
mod hold;
mod lane;
mod outbox;

use std::{hash::BuildHasher, sync::Arc};

pub use hold::Holds;
pub use lane::Lane;
pub use outbox::drain_outbox;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{Failure, Room, Streams};
use crate::model::{Changes, Create, Head, Op, Outcome, StreamPath};

pub struct Job {
    path: StreamPath,
    op: Op,
    /// The sources that a fork, or the end of one, must also change.
    also_needs: Vec<StreamPath>,
    deadline: Instant,
    reply: oneshot::Sender<Result<Outcome, Failure>>,
    /// The memory of the body, which stays taken even if the client has gone.
    _room: Option<Room>,
    _counted: Arc<()>,
}

impl Job {
    fn paths(&self) -> impl Iterator<Item = &StreamPath> {
        std::iter::once(&self.path).chain(&self.also_needs)
    }

    fn len(&self) -> usize {
        match &self.op {
            Op::Append(append) => append.len(),
            Op::Create(create) => create.body.as_ref().map_or(0, |body| body.len()),
            _ => 0,
        }
    }

    fn answer(self, result: Result<Outcome, Failure>) {
        self.reply.send(result).ok();
    }
}

/// One queue for each writer. A stream always takes the same one, so its appends share batches.
pub struct Queues {
    senders: Vec<mpsc::Sender<Job>>,
    hasher: foldhash::quality::RandomState,
    /// Each job holds a copy, so that those which a writer has taken or set aside are counted too.
    jobs: Arc<()>,
}

impl Queues {
    pub fn new(writers: usize, capacity: usize) -> (Self, Vec<mpsc::Receiver<Job>>) {
        let (senders, receivers) = (0..writers).map(|_| mpsc::channel(capacity.div_ceil(writers))).unzip();
        (Self { senders, hasher: Default::default(), jobs: Arc::default() }, receivers)
    }

    pub fn depth(&self) -> usize {
        Arc::strong_count(&self.jobs) - 1
    }

    fn push(&self, job: Job) -> Result<(), Failure> {
        let lane = self.hasher.hash_one(&job.path) as usize % self.senders.len();
        self.senders[lane].try_send(job).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => Failure::Overloaded("too many writes are queued"),
            mpsc::error::TrySendError::Closed(_) => Failure::Unavailable,
        })
    }
}

impl Streams {
    /// Returns the head, and whether the stream is new. For a fork, see [`Streams::fork_point`].
    pub async fn create(
        &self,
        path: &StreamPath,
        create: Create,
        room: Option<Room>,
    ) -> Result<(Head, bool), Failure> {
        match self.submit(path, Op::Create(Arc::new(create)), room).await? {
            Outcome::Created { head, new } => Ok((*head, new)),
            _ => Err(Failure::Internal),
        }
    }

    pub async fn delete(&self, path: &StreamPath) -> Result<(), Failure> {
        self.submit(path, Op::Delete, None).await.map(drop)
    }

    /// Queues the write at once. It goes ahead whether or not the future is awaited.
    pub(super) fn submit(
        &self,
        path: &StreamPath,
        op: Op,
        room: Option<Room>,
    ) -> impl Future<Output = Result<Outcome, Failure>> + use<> {
        let (reply, answer) = oneshot::channel();
        let deadline = Instant::now() + self.config.database_wait;
        let queued = self.queues.push(Job {
            path: path.clone(),
            op,
            also_needs: Vec::new(),
            deadline,
            reply,
            _room: room,
            _counted: self.queues.jobs.clone(),
        });
        let answer = queued.map(|()| answer);
        async move { answer?.await.unwrap_or(Err(Failure::OutcomeUnknown)) }
    }

    /// Tells all who care about a batch that has been committed. `sent_at` is from before the commit.
    pub(super) fn after_commit(&self, changes: &Changes, sent_at: Instant) {
        self.hub.committed(changes, sent_at, self.config.limits.page_messages as i64);
        if let Some(peers) = self.store.peers() {
            let changed = changes.streams.iter().map(|change| change.head.id());
            peers.announce(&mut changed.chain(changes.removed.iter().copied()));
        }
        self.holds.wake(changes);
        self.overflowing.note(changes);
        self.wakers.note(changes);
    }
}
