//! The clients of a run as a whole: their tasks, their history, and their orderly end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use parking_lot::{Mutex, MutexGuard};
use tailwater_conformance::{Endpoint, JSON, eventually, within};
use tailwater_producer::{Client, RetryPolicy, StreamHandle};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::history::{History, Id};
use super::lives::Action;
use super::workloads::call;

/// One fault of the server can make every later answer wrong.
const MAX_VIOLATIONS: usize = 50;

/// What a client's task is given.
#[derive(Clone)]
pub struct Actor {
    pub name: String,
    pub random: fastrand::Rng,
    history: Arc<Mutex<History>>,
    stopping: CancellationToken,
}

impl Actor {
    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    /// Paces a writer. Returns false when it is to finish what it has begun, and end.
    pub async fn goes_on_after(&mut self, about: Duration) -> bool {
        tokio::time::sleep(about.mul_f64(2.0 * self.random.f64())).await;
        !self.is_stopping()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Fails the run at its end. It is also printed now, beside the fault that caused it.
    pub fn report(&self, violation: String) {
        let violations = &mut self.history().violations;
        if violations.len() < MAX_VIOLATIONS {
            println!("violation: {}: {violation}", self.name);
            violations.push(format!("{}: {violation}", self.name));
        }
    }

    pub fn count(&self, case: &'static str) {
        *self.history().cases.entry(case).or_default() += 1;
    }
}

pub struct Load {
    history: Arc<Mutex<History>>,
    random: fastrand::Rng,
    stopping: CancellationToken,
    writers: JoinSet<()>,
    readers: JoinSet<()>,
    audits: Vec<BoxFuture<'static, ()>>,
}

impl Load {
    pub fn new(seed: u64) -> Self {
        let (history, stopping, writers, readers, audits) = Default::default();
        Self { history, random: fastrand::Rng::with_seed(seed), stopping, writers, readers, audits }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    /// Creates a JSON stream, which is closed and checked at the end.
    pub async fn create(&self, endpoint: &Endpoint, path: &str) {
        endpoint.create(path, JSON).await;
        self.history().stream(path);
    }

    /// The task must record its writes under the actor's name, and get one acknowledged after every fault.
    pub fn writer<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: String,
        task: impl FnOnce(Actor) -> F,
    ) {
        self.history().progress.insert(name.clone(), 0);
        self.occasional_writer(name, task);
    }

    /// A writer with long pauses, for which the next fault does not wait.
    pub fn occasional_writer<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: String,
        task: impl FnOnce(Actor) -> F,
    ) {
        let actor = self.actor(name);
        self.writers.spawn(task(actor));
    }

    /// The task runs once the writers have ended, for as long as it takes.
    pub fn audit<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: String,
        task: impl FnOnce(Actor) -> F,
    ) {
        let actor = self.actor(name);
        self.audits.push(Box::pin(task(actor)));
    }

    /// Some client must [count](Actor::count) each of these cases, or the run has not tested it.
    pub fn require(&self, cases: &[&'static str]) {
        for case in cases {
            self.history().cases.entry(case).or_default();
        }
    }

    /// The task must end once the streams are closed. It fails the run by panicking.
    pub fn reader<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: String,
        task: impl FnOnce(Actor) -> F,
    ) {
        let actor = self.actor(name);
        self.readers.spawn(task(actor));
    }

    fn actor(&mut self, name: String) -> Actor {
        Actor {
            name,
            random: self.random.fork(),
            history: self.history.clone(),
            stopping: self.stopping.clone(),
        }
    }

    /// Waits until every writer has begun a write and had it acknowledged, or any client has ended.
    /// Returns whether all are still running.
    pub async fn flows(&mut self) -> bool {
        let (since, mut has_ended) = (self.history().now(), false);
        eventually("every writer is served again", async || {
            has_ended = self.writers.try_join_next().or_else(|| self.readers.try_join_next()).is_some();
            has_ended || self.history().progress.values().all(|began| *began > since)
        })
        .await;
        !has_ended
    }

    /// Stops the writers, closes the streams, lets the readers reach the end, and reads all once more.
    /// Also returns whether every task ended well.
    pub async fn finish(mut self, endpoint: &Endpoint) -> (History, bool) {
        self.stopping.cancel();
        let mut ended_well = within("the writers end", all_succeed(&mut self.writers)).await;
        let paths: Vec<_> = self.history().streams.keys().cloned().collect();
        for path in &paths {
            let stream = handle(endpoint, path);
            stream.close().await.expect("cannot close a stream");
            let (mut pages, mut stored) = (stream.read().json::<Id>(), Vec::new());
            while let Some(page) = pages.next_batch().await.expect("cannot read a stream back") {
                stored.extend(page.data);
            }
            self.history().stream(path).stored = stored;
        }
        let paths: Vec<_> = self.history().lives.keys().cloned().collect();
        for path in paths {
            let look = call(&endpoint.stream(&path, JSON), Action::Look).await;
            self.history().lives.entry(path).or_default().push(look);
        }
        ended_well &= within("the readers end", all_succeed(&mut self.readers)).await;
        join_all(std::mem::take(&mut self.audits)).await;
        (std::mem::take(&mut *self.history()), ended_well)
    }
}

async fn all_succeed(tasks: &mut JoinSet<()>) -> bool {
    let mut succeeded = true;
    while let Some(ended) = tasks.join_next().await {
        succeeded &= ended.is_ok();
    }
    succeeded
}

/// A stream through our library, which retries quickly so that it is busy again when the next fault comes.
pub fn handle(endpoint: &Endpoint, path: &str) -> StreamHandle {
    let retry =
        RetryPolicy::default().initial_delay(Duration::from_millis(5)).max_delay(Duration::from_millis(100));
    Client::builder(endpoint.url()).retry(retry).build().and_then(|client| client.stream(path)).unwrap()
}
