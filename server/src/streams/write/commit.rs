//! The commit loop: take all that is waiting, load, decide, save, and only then answer.

use std::{sync::Arc, time::Duration};

use backon::ExponentialBackoff;
use foldhash::HashSet;
use tokio::{
    sync::mpsc,
    task::spawn_blocking,
    time::{Instant, sleep, sleep_until},
};

use super::{
    load::{self, State},
    memory::Memory,
    queue::{Job, MAX_BATCH_JOBS, Queue, Queues},
    submit::LARGE_WRITE,
};
use crate::{
    model::{Batch, Changes, Op, Outcome, StreamPath, Usage, Verdict, micros},
    store::{Receipt, StoreError, Writer},
    streams::{
        budget::PerServer,
        failure::{Failure, in_time, pauses},
        node::Node,
    },
};

/// How long the two writers that lock wait for a head. The slow one outlasts another node's largest append, and so
/// keeps its place in line.
const BRIEF_WAIT: Duration = Duration::from_millis(100);
const LONG_WAIT: Duration = Duration::from_secs(2);
/// An attempt gets this long even if one of its jobs is about to run out of time.
const LEAST_ATTEMPT: Duration = Duration::from_secs(1);

/// Each takes one of the few connections to the coordinator.
const SPANNING_AT_ONCE: usize = 4;

/// Told of each batch that has been committed, with its shard and a time from before the commit.
pub type AfterCommit = Arc<dyn Fn(usize, &Changes, Instant) + Send + Sync>;

pub fn start_writers(node: &Arc<Node>, queues: Vec<Queues>, after_commit: AfterCommit) {
    let memory_bytes =
        node.config.limits.head_cache_bytes / queues.iter().map(|it| it.unlocked.len()).sum::<usize>();
    let [unlocked_turns, locked_turns, slow_turns, publishing_turns] =
        [node.shards.sharding.writers(node.config.database.writers), 1, 1, 1]
            .map(|turns| PerServer::new(&node.shards, turns));
    let spanning_turns = PerServer::shared(&node.shards, SPANNING_AT_ONCE);
    for (shard, Queues { unlocked, locked, slow, publishing, spanning }) in queues.into_iter().enumerate() {
        let store = &node.shards.with_home[shard];
        let [to_locked, to_slow, to_publishing, to_spanning] =
            [&locked, &slow, &publishing, &spanning].map(|queue| queue.sender.clone());
        let start =
            |queue, writer, lock_wait: Option<Duration>, turns: &Arc<PerServer>, next: &mpsc::Sender<Job>| {
                let committer = Committer {
                    node: node.clone(),
                    shard,
                    writer,
                    turns: turns.clone(),
                    queue,
                    lock_wait,
                    next: next.clone(),
                    spanning: Some(to_spanning.clone()).filter(|spanning| !spanning.same_channel(next)),
                    memory: Memory::new(if lock_wait.is_none() { memory_bytes } else { 0 }),
                    after_commit: after_commit.clone(),
                    max_jobs: MAX_BATCH_JOBS,
                    outage: None,
                };
                node.spawn(committer.run());
            };
        unlocked
            .into_iter()
            .for_each(|queue| start(queue, store.writer(), None, &unlocked_turns, &to_locked));
        start(locked, store.writer(), Some(BRIEF_WAIT), &locked_turns, &to_slow);
        start(slow, store.writer(), Some(LONG_WAIT), &slow_turns, &to_slow);
        if let (Some(publisher), Some(writer)) = (store.spanning_writer(), store.spanning_writer()) {
            start(publishing, publisher, Some(BRIEF_WAIT), &publishing_turns, &to_publishing);
            start(spanning, writer, Some(BRIEF_WAIT), &spanning_turns, &to_spanning);
        }
    }
}

struct Committer {
    node: Arc<Node>,
    shard: usize,
    writer: Box<dyn Writer>,
    /// Shared with the other shards' writers of this kind. It bounds the connections, and batches grow while they wait.
    turns: Arc<PerServer>,
    queue: Queue,
    /// `None` if it saves without locks.
    lock_wait: Option<Duration>,
    /// The queue for jobs that would hold up this one.
    next: mpsc::Sender<Job>,
    /// The queue for jobs that need another shard, unless this is it.
    spanning: Option<mpsc::Sender<Job>>,
    memory: Memory,
    after_commit: AfterCommit,
    /// Halves when the database rejects a batch, until the job at fault fails alone.
    max_jobs: usize,
    /// The pauses between tries, while the database is unavailable.
    outage: Option<ExponentialBackoff>,
}

impl Committer {
    async fn run(mut self) {
        loop {
            self.queue.wait_for_a_job().await;
            let turn = self.turns.of(&*self.node.shards.with_home[self.shard]).take(1).await;
            let mut jobs = self.queue.next_batch(self.max_jobs).await;
            if self.spanning.is_none() {
                self.keep_those_that_span_alike(&mut jobs);
            }
            let committed = self.commit(&mut jobs).await;
            drop(turn);
            if let Err(error) = committed {
                self.failed(jobs, error).await;
            }
        }
    }

    fn other_shards(&self, job: &Job) -> impl Iterator<Item = usize> {
        let shards = job.also_needs.iter().map(|path| self.node.shards.sharding.of_path(path));
        shards.filter(|shard| *shard != self.shard)
    }

    /// A batch across shards holds its heads until all their workers have answered. So it takes only jobs that need the same
    /// shards, and refuses those that need a stalled one.
    fn keep_those_that_span_alike(&mut self, jobs: &mut Vec<Job>) {
        let is_stalled = |shard| self.node.shards.is_stalled(shard);
        let is_stuck = |job: &mut Job| self.other_shards(job).chain([self.shard]).any(is_stalled);
        jobs.extract_if(.., is_stuck).for_each(|job| job.answer(Err(Failure::Unavailable)));
        let first = Vec::from_iter(jobs.iter().take(1).flat_map(|job| self.other_shards(job)));
        let later = jobs.extract_if(.., |job| !self.other_shards(job).eq(first.iter().copied())).collect();
        self.queue.put_back(later);
    }

    /// After an error, nothing was stored for the jobs that are left.
    async fn commit(&mut self, jobs: &mut Vec<Job>) -> Result<(), StoreError> {
        let started = Instant::now();
        let Some(first_deadline) = jobs.iter().map(|job| job.deadline).min() else { return Ok(()) };
        let deadline = first_deadline.max(started + LEAST_ATTEMPT);

        let loaded = self.load(jobs, deadline).await;
        self.note_outage(started, &loaded);
        let (state, read) = loaded?;
        let (verdicts, mut changes) = self.decide(jobs, state).await?;

        let sent_at = Instant::now();
        // A client that has been told "outcome unknown" may look and write again, so the save must not begin after the
        // deadline. This gives that time on the database's clock, erring on the early side.
        changes.save_by = changes.save_by.min(changes.moment.now + micros(deadline - sent_at));
        let saved = in_time(deadline, self.writer.save(&changes)).await;
        self.note_outage(sent_at, &saved);
        let receipt = match saved {
            Err(error) if self.writer.in_doubt() => match self.settle(jobs).await {
                Ok(receipt) => receipt.ok_or(error)?,
                Err(error) => {
                    tracing::error!(%error, writes = jobs.len(), "the outcome of a commit is unknown");
                    // Settling can fail at once, while a save that holds no lock could still begin.
                    if self.lock_wait.is_none() {
                        sleep_until(deadline).await;
                    }
                    jobs.drain(..).for_each(|job| job.answer(Err(Failure::OutcomeUnknown)));
                    return Ok(());
                }
            },
            saved => saved?,
        };

        if receipt.now.is_some() && self.outage.take().is_some() {
            tracing::info!("writes succeed again");
        }
        let unchecked = self.take_unchecked(jobs, &mut changes, &receipt, &read);
        if let done @ 1.. = jobs.iter().filter(|job| !unchecked.contains(&job.path)).count() {
            self.node.metrics.batch_size.record(done as f64);
            self.node.metrics.commit_seconds.record(started.elapsed());
            self.max_jobs = MAX_BATCH_JOBS.min(self.max_jobs * 2);
        }
        if let Some(now) = receipt.now {
            changes.saved_at(now);
            self.memory.set_clock(changes.moment, sent_at);
        }
        (self.after_commit)(self.shard, &changes, sent_at);
        self.answer(jobs, verdicts, &unchecked);
        if self.lock_wait.is_none() {
            changes.streams.into_iter().for_each(|change| self.memory.note_saved(change.head));
        }
        Ok(())
    }

    /// The slow queue's waits are normal, and a spanning batch may have waited for another server.
    fn note_outage<T>(&self, started: Instant, result: &Result<T, StoreError>) {
        if self.lock_wait != Some(LONG_WAIT) && self.spanning.is_some() {
            self.node.note_outage(self.shard, started, result);
        }
    }

    /// Also returns the paths whose heads were read without a lock.
    async fn load(
        &mut self,
        jobs: &mut Vec<Job>,
        deadline: Instant,
    ) -> Result<(State, HashSet<StreamPath>), StoreError> {
        let (writer, mut passed_on) = (&mut *self.writer, Vec::new());
        self.memory.end_old_contests(Instant::now());
        let loaded = match self.lock_wait {
            None => {
                in_time(
                    deadline,
                    load::unlocked(
                        &*self.node.shards.with_home[self.shard],
                        writer,
                        &mut self.memory,
                        jobs,
                        &mut passed_on,
                    ),
                )
                .await
            }
            Some(wait) => {
                // Streams whose heads have just stayed busy for a whole wait are tried apart, and briefly.
                let is_stuck = |job: &Job| self.memory.is_contested(&job.path);
                let are_stuck = jobs.first().is_some_and(is_stuck);
                self.queue.put_back(jobs.extract_if(.., |job| is_stuck(job) != are_stuck).collect());
                let wait = if are_stuck { BRIEF_WAIT } else { wait };
                // Half, so that the streams which are free can still be saved.
                let wait = wait.min((deadline - Instant::now()) / 2);
                let more_jobs =
                    |jobs: &mut _, fits: &dyn Fn(&Job) -> bool| self.queue.fill(jobs, self.max_jobs, fits);
                let state =
                    in_time(deadline, load::locked(writer, wait, more_jobs, jobs, &mut passed_on)).await;
                passed_on.iter().for_each(|job| self.memory.note_contested(&job.path));
                state.map(|state| (state, HashSet::default()))
            }
        };
        passed_on.into_iter().for_each(|job| job.send_to(&self.next));
        loaded
    }

    async fn decide(&mut self, jobs: &[Job], state: State) -> Result<(Vec<Verdict>, Changes), StoreError> {
        let quotas =
            Vec::from_iter(jobs.iter().filter_map(|job| job.quota_room.map(|room| (job.path.clone(), room))));
        if jobs.iter().all(|job| job.op.len() < LARGE_WRITE) {
            let ops: Vec<_> = jobs.iter().map(|job| (&job.path, &job.op)).collect();
            return Ok(decide(&self.node, self.shard, state, quotas, &ops));
        }
        // Cutting millions of messages into rows would block the thread that serves other requests.
        let ops: Vec<_> = jobs.iter().map(|job| (job.path.clone(), job.op.clone())).collect();
        let (node, shard) = (self.node.clone(), self.shard);
        let deciding = move || {
            decide(&node, shard, state, quotas, &Vec::from_iter(ops.iter().map(|(path, op)| (path, op))))
        };
        spawn_blocking(deciding).await.map_err(|error| StoreError::Unavailable(error.to_string()))
    }

    /// Finds out whether a commit whose reply was lost took effect, for as long as any of its jobs may wait.
    async fn settle(&mut self, jobs: &[Job]) -> Result<Option<Receipt>, StoreError> {
        let deadline = jobs.iter().map(|job| job.deadline).fold(Instant::now() + LEAST_ATTEMPT, Instant::max);
        let mut pauses = pauses();
        loop {
            match in_time(deadline, self.writer.settle()).await {
                Err(error) if error.is_transient() && Instant::now() < deadline => {
                    sleep(pauses.next().unwrap_or_default()).await;
                }
                settled => return settled,
            }
        }
    }

    /// Drops the changes that the save skipped, and returns the streams whose verdicts the database has not borne
    /// out: those, and any that were decided from memory and had nothing to save.
    fn take_unchecked(
        &mut self,
        jobs: &[Job],
        changes: &mut Changes,
        receipt: &Receipt,
        read: &HashSet<StreamPath>,
    ) -> HashSet<StreamPath> {
        if self.lock_wait.is_some() {
            return HashSet::default();
        }
        let missed: HashSet<_> = receipt.missed.iter().collect();
        let missed = changes.streams.extract_if(.., |change| missed.contains(&change.head.id()));
        let mut unchecked: HashSet<_> = missed.map(|change| change.head.spec.path.clone()).collect();
        unchecked.intersection(read).for_each(|path| self.memory.note_contested(path));

        let saved: HashSet<_> = changes.streams.iter().map(|change| &change.head.spec.path).collect();
        let paths = jobs.iter().map(|job| &job.path);
        unchecked.extend(paths.filter(|path| !saved.contains(path) && !read.contains(*path)).cloned());
        unchecked.iter().for_each(|path| self.memory.doubt(path));
        unchecked
    }

    fn answer(&mut self, jobs: &mut Vec<Job>, verdicts: Vec<Verdict>, unchecked: &HashSet<StreamPath>) {
        let mut again = Vec::new();
        for (mut job, verdict) in jobs.drain(..).zip(verdicts) {
            match verdict {
                _ if unchecked.contains(&job.path) => again.push(job),
                Verdict::Accepted(outcome) => job.answer(Ok(outcome)),
                Verdict::Refused(refusal) => job.answer(Err(refusal.into())),
                Verdict::AlsoNeeds(path) => {
                    job.also_needs.push(path);
                    match self.spanning.as_ref().filter(|_| self.other_shards(&job).next().is_some()) {
                        Some(spanning) => job.send_to(spanning),
                        None => again.push(job),
                    }
                }
            }
        }
        self.queue.put_back(again);
    }

    async fn failed(&mut self, mut jobs: Vec<Job>, error: StoreError) {
        self.memory.forget_clock();
        match error {
            StoreError::Outdated => {}
            // A busy head never fails a batch, so a mere append is not the cause. Another node was creating the same stream,
            // freeing its garbage or delivering the same published messages. Those must be looked for again.
            StoreError::Contended => {
                let only_appends =
                    |op: &Op| matches!(op, Op::Append(it) if it.create.is_none() && it.trim.is_none());
                for job in jobs.extract_if(.., |job| !only_appends(&job.op)) {
                    match job.op {
                        Op::Publish(_) => job.answer(Ok(Outcome::Published(Vec::new()))),
                        _ => job.send_to(&self.next),
                    }
                }
            }
            _ if error.is_transient() => {
                let outage = self.outage.get_or_insert_with(|| {
                    tracing::warn!(%error, "writes are waiting for the database");
                    pauses()
                });
                sleep(outage.next().unwrap_or_default()).await;
            }
            _ if jobs.len() > 1 => self.max_jobs = jobs.len() / 2,
            _ => {
                if matches!(error, StoreError::DiskFull(_)) {
                    tracing::error!(%error, "a write was refused");
                }
                let failure = Failure::from(error);
                return jobs.into_iter().for_each(|job| job.answer(Err(failure.clone())));
            }
        }
        self.queue.put_back(jobs);
    }
}

fn decide(
    node: &Node,
    shard: usize,
    state: State,
    quotas: Vec<(StreamPath, Usage)>,
    ops: &[(&StreamPath, &Op)],
) -> (Vec<Verdict>, Changes) {
    let mut batch = Batch::new(&node.config.rules, state.moment, crate::random::number());
    (batch.writable_for, batch.sharding) = (node.writable_for(shard), node.shards.sharding);
    batch.other_clocks = state.other_clocks;
    batch.reserve(state.heads.len());
    state.heads.into_iter().for_each(|(path, head)| batch.load(path, head));
    state.producers.into_iter().for_each(|(stream, id, state)| batch.load_producer(stream, id, state));
    state.keys.into_iter().for_each(|(stream, used)| batch.load_key(stream, used));
    quotas.into_iter().for_each(|(path, room)| batch.load_quota(path, room));
    let verdicts = batch.decide_all(ops);
    let mut changes = batch.finish();

    // A duplicate or a refusal tells of an earlier commit, which a standby may not have yet.
    let is_new_append = |verdict: &Verdict| matches!(verdict, Verdict::Accepted(Outcome::Appended(appended)) if !appended.duplicate);
    if ops.iter().zip(&verdicts).any(|((_, op), verdict)| op.is_a_request() && !is_new_append(verdict)) {
        changes.must_flush |= state.has_standby || !changes.is_empty();
    }
    (verdicts, changes)
}
