//! Turns writes into jobs, and waits for their answers.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{
    queue::{Job, Queue, Queues},
    quotas::Quotas,
};
use crate::{
    model::{Append, Appended, Changes, Create, Head, Op, Outcome, Refusal, StreamId, StreamPath, Usage},
    streams::{
        budget::{Budget, PerServer, Permit, SMALL_BODY},
        failure::Failure,
        node::Node,
    },
};

/// A write of this many bytes would noticeably delay the small ones in its batch.
pub(super) const LARGE_WRITE: usize = 256 << 10;

/// A producer's append that has overtaken at most so many others is held for at most so long, until they arrive.
const MAX_GAP: i64 = 16;
const MAX_HOLD: Duration = Duration::from_secs(2);
/// One that went to another node is found by asking again, at first after this long.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Charged beside the body, which also bounds how many small appends are held.
const HOLD_OVERHEAD: usize = 8 << 10;

/// The queues that a job may start in.
struct Entrances {
    unlocked: Vec<mpsc::Sender<Job>>,
    slow: mpsc::Sender<Job>,
    publishing: mpsc::Sender<Job>,
}

pub struct Writes {
    node: Arc<Node>,
    /// By shard.
    entrances: Vec<Entrances>,
    jobs: Arc<()>,
    quotas: Arc<Quotas>,
    /// Apart from the memory for bodies, so that held appends never take that of the ones that they wait for.
    held: Budget,
    /// With shards, half of the memory for small bodies and for large ones. So a worker that stalls leaves some to the others.
    shares: [Arc<PerServer>; 2],
    /// Told when a producer moves on. Producers share these by hash, and a needless wake-up costs one more try.
    signals: Box<[Notify]>,
    hasher: foldhash::quality::RandomState,
}

impl Writes {
    pub(in crate::streams) fn new(node: &Arc<Node>) -> (Arc<Self>, Vec<Queues>) {
        let limits = &node.config.limits;
        // A store that only one node can use also commits only one batch at a time.
        let writers = if node.store.peers().is_some() { node.config.database.writers } else { 1 };
        let writers = writers.div_ceil(node.shards.sharding.count());
        let queues = Vec::from_iter(node.shards.sharding.all().map(|_| Queues {
            unlocked: (0..writers).map(|_| Queue::new(limits.queued_appends.div_ceil(writers))).collect(),
            locked: Queue::new(limits.queued_appends),
            slow: Queue::new(limits.queued_appends),
            publishing: Queue::new(limits.queued_appends),
            spanning: Queue::new(limits.queued_appends),
        }));
        let entrances = queues.iter().map(|queues| Entrances {
            unlocked: queues.unlocked.iter().map(|queue| queue.sender.clone()).collect(),
            slow: queues.slow.sender.clone(),
            publishing: queues.publishing.sender.clone(),
        });
        let writes = Self {
            node: node.clone(),
            entrances: entrances.collect(),
            shares: [
                (limits.bytes_in_flight / 8).max(SMALL_BODY),
                (limits.bytes_in_flight / 8 * 3).max(limits.max_append_bytes + SMALL_BODY),
            ]
            .map(|bytes| PerServer::new(&node.shards, bytes)),
            jobs: Arc::default(),
            quotas: Quotas::new(node),
            held: Budget::new((limits.bytes_in_flight / 2).max(2 * limits.max_append_bytes)),
            signals: (0..1024).map(|_| Notify::new()).collect(),
            hasher: Default::default(),
        };
        (Arc::new(writes), queues)
    }

    /// How many jobs have not been answered.
    pub fn depth(&self) -> usize {
        Arc::strong_count(&self.jobs) - 1
    }

    /// Queues a write that no quota can refuse, at once. It goes ahead whether or not the future is awaited.
    pub(in crate::streams) fn submit(
        &self,
        path: &StreamPath,
        op: Op,
    ) -> impl Future<Output = Result<Outcome, Failure>> + use<> {
        self.enqueue(path, op, None, None)
    }

    fn share_for(&self, path: &StreamPath, bytes: usize) -> Result<Permit, Failure> {
        let shard = &self.node.shards.with_home[self.node.shards.sharding.of_path(path)];
        let share = self.shares[usize::from(bytes > SMALL_BODY)].of(&**shard).try_take(bytes);
        share.ok_or(Failure::Overloaded("too many bytes are waiting for this stream's worker"))
    }

    /// Submits a client's create or append. The decision applies the quotas, since only it can tell a duplicate.
    async fn request(&self, path: &StreamPath, op: Op, memory: Option<Permit>) -> Result<Outcome, Failure> {
        let _share = self.node.shards.are_apart().then(|| self.share_for(path, op.len())).transpose()?;
        let (tenants, memory) = (self.quotas.tenants_of(path), memory.map(Arc::new));
        if tenants.is_empty() {
            return self.enqueue(path, op, None, memory).await;
        }
        let may_create = !matches!(&op, Op::Append(append) if append.create.is_none());
        let wanted = Usage { streams: may_create.into(), bytes: op.len() as i64 };
        let submit = |room| self.enqueue(path, op.clone(), Some(room), memory.clone());
        Box::pin(self.quotas.write(&tenants, wanted, submit)).await
    }

    fn enqueue(
        &self,
        path: &StreamPath,
        op: Op,
        quota_room: Option<Usage>,
        memory: Option<Arc<Permit>>,
    ) -> impl Future<Output = Result<Outcome, Failure>> + use<> {
        let Entrances { unlocked, slow, publishing } =
            &self.entrances[self.node.shards.sharding.of_path(path)];
        let queue = match &op {
            Op::Publish(_) if self.node.shards.are_apart() => publishing,
            _ if op.len() >= LARGE_WRITE => slow,
            _ => &unlocked[self.hasher.hash_one(path) as usize % unlocked.len()],
        };
        let ((reply, answer), deadline) =
            (oneshot::channel(), Instant::now() + self.node.config.database_wait);
        let (path, also_needs) = (path.clone(), Vec::new());
        Job {
            path,
            op,
            also_needs,
            quota_room,
            deadline,
            reply,
            _memory: memory,
            _counted: self.jobs.clone(),
        }
        .send_to(queue);
        async move { answer.await.unwrap_or(Err(Failure::OutcomeUnknown)) }
    }

    /// Returns the head, and whether the stream is new. For a fork, see [`crate::streams::Data::fork_point`].
    pub async fn create(
        &self,
        path: &StreamPath,
        create: Create,
        memory: Option<Permit>,
    ) -> Result<(Head, bool), Failure> {
        match self.request(path, Op::Create(Arc::new(create)), memory).await? {
            Outcome::Created { head, new } => Ok((*head, new)),
            other => Err(Failure::Internal(format!("a create ended as {other:?}"))),
        }
    }

    pub async fn delete(&self, path: &StreamPath, if_id: Option<StreamId>) -> Result<(), Failure> {
        self.submit(path, if_id.map_or(Op::Delete, Op::DeleteIf)).await.map(drop)
    }

    pub async fn append(
        &self,
        path: &StreamPath,
        append: impl Into<Arc<Append>>,
        memory: Option<Permit>,
    ) -> Result<Appended, Failure> {
        let (append, metrics) = (append.into(), &self.node.metrics);
        let mut result = self.request(path, Op::Append(append.clone()), memory).await;
        if is_early(&result) {
            result = Box::pin(self.hold(path, &append, result)).await;
        }
        if matches!(result, Err(Failure::Refused(Refusal::Fenced { .. }))) {
            metrics.fencings.increment(1);
        }
        match result? {
            Outcome::Appended(appended) => {
                if appended.duplicate && appended.producer.is_some() {
                    metrics.duplicates.increment(1);
                }
                Ok(appended)
            }
            other => Err(Failure::Internal(format!("an append ended as {other:?}"))),
        }
    }

    async fn hold(
        &self,
        path: &StreamPath,
        append: &Arc<Append>,
        mut result: Result<Outcome, Failure>,
    ) -> Result<Outcome, Failure> {
        let memory = self.held.try_take(append.len() + HOLD_OVERHEAD);
        let (Some(producer), Some(_memory)) = (&append.producer, memory) else { return result };
        let signal = self.signal(path, &producer.id);
        let (until, mut pause) = (Instant::now() + MAX_HOLD, FIRST_PAUSE);
        let mut moved = signal.notified();
        while is_early(&result) && Instant::now() < until {
            if timeout_at(until.min(Instant::now() + pause), moved).await.is_err() {
                pause = LONGEST_PAUSE.min(pause * 2);
            }
            moved = signal.notified();
            result = self.request(path, Op::Append(append.clone()), None).await;
        }
        result
    }

    fn signal(&self, path: &StreamPath, producer: &[u8]) -> &Notify {
        &self.signals[self.hasher.hash_one((path, producer)) as usize % self.signals.len()]
    }

    pub(in crate::streams) fn committed(&self, changes: &Changes) {
        self.quotas.note(changes);
        self.wake_held(changes);
    }

    fn wake_held(&self, changes: &Changes) {
        if self.held.used() == 0 {
            return;
        }
        for change in &changes.streams {
            let before = change.before.as_ref().map(|before| before.producers.clone()).unwrap_or_default();
            for moved in change.head.producers.changed_since(&before) {
                self.signal(&change.head.spec.path, &moved.id).notify_waiters();
            }
        }
    }
}

fn is_early(result: &Result<Outcome, Failure>) -> bool {
    let Err(Failure::Refused(refusal)) = result else { return false };
    refusal.missing_seqs().is_some_and(|missing| missing.end - missing.start <= MAX_GAP)
}
