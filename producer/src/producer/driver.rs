//! The task that gives the [`Machine`] a network and a clock, and the state that it shares with handles.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{HeaderValue, Method, StatusCode, header::CONTENT_TYPE};
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::Instant,
};

use super::{
    idle_check::{self, Finding},
    machine::{Accepted, Attempt, Machine},
    ticket::{Ledger, Ticket, abandoned},
};
use crate::{
    Error, ErrorKind, Message, Outcome, Result, StreamHandle,
    create::OrCreate,
    transport::{Request, Response},
    wire::{self, Facts},
};

pub struct State {
    pub machine: Machine,
    pub ledger: Ledger,
    /// No more messages are taken, and the task ends after the last verdict.
    pub closed: bool,
    /// The request to close the stream, with its last message.
    pub stream_close: Option<(Option<Message>, Ticket)>,
    /// The reason that goes with `stream_close`.
    pub close_reason: Option<HeaderValue>,
    /// The last answer that said that the stream is closed.
    closure: Option<Facts>,
}

impl State {
    /// Why a new message would be refused.
    pub fn refusal(&self) -> Option<Error> {
        match self.machine.failure() {
            Some(failure) => Some(failure.clone().with_outcome(Outcome::NotStored)),
            None => self.closed.then(|| Error::new(ErrorKind::ProducerClosed, "")),
        }
    }

    fn is_finished(&self) -> bool {
        self.closed && self.ledger.is_empty()
    }

    fn stop_cause(&self) -> Option<Error> {
        match (self.machine.failure(), &self.closure) {
            (Some(failure), _) => Some(failure.clone()),
            _ if !self.is_finished() => None,
            (None, Some(facts)) => Some(Error::from_facts(ErrorKind::StreamClosed, facts.clone())),
            (None, None) => self.refusal(),
        }
    }
}

pub struct Shared {
    state: Mutex<State>,
    /// One permit for each free byte of the buffer. Closed once no more messages are taken.
    pub room: Semaphore,
    pub wake: Notify,
    /// Why the producer has stopped. Each receiver is a caller who waits for that.
    pub stop: watch::Sender<Option<Error>>,
    started: Instant,
}

impl Shared {
    pub fn new(machine: Machine, buffer_bytes: usize) -> Self {
        let state = State {
            machine,
            ledger: Ledger::default(),
            closed: false,
            stream_close: None,
            close_reason: None,
            closure: None,
        };
        Self {
            state: Mutex::new(state),
            room: Semaphore::new(buffer_bytes),
            wake: Notify::new(),
            stop: watch::Sender::new(None),
            started: Instant::now(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Takes no more messages, and sends those that wait without linger.
    pub fn close(&self, state: &mut State) {
        state.closed = true;
        state.machine.batcher.flush();
        self.room.close();
        self.wake.notify_one();
    }

    fn hand_out_verdicts(&self, state: &mut State) {
        if state.machine.failure().is_some() {
            state.closed = true;
            self.room.close();
        }
        while let Some(verdict) = state.machine.next_verdict() {
            self.room.add_permits(state.ledger.settle(verdict));
        }
        if let Some(cause) = state.stop_cause() {
            self.stop.send_replace(Some(cause));
        }
    }
}

pub struct Driver {
    pub shared: Arc<Shared>,
    pub stream: StreamHandle,
    pub id: HeaderValue,
    pub content_type: HeaderValue,
    pub create: Option<OrCreate>,
}

impl Driver {
    pub async fn run(self) {
        let shared = &self.shared;
        let mut attempts = FuturesUnordered::new();
        // Holds at most one.
        let mut checks = FuturesUnordered::new();
        let mut next_check = Duration::ZERO;
        loop {
            let wakeup = {
                let mut state = shared.lock();
                while let Some(attempt) = state.machine.next_attempt(shared.now()) {
                    attempts.push(self.send(attempt));
                    // The attempt's answer is newer, and settles the batch too.
                    checks.clear();
                }
                shared.hand_out_verdicts(&mut state);
                if state.is_finished() {
                    break;
                }
                let mut wakeup = state.machine.next_wakeup().unwrap_or(Duration::MAX);
                if state.machine.is_idle() && checks.is_empty() && shared.stop.receiver_count() > 0 {
                    if next_check <= shared.now() {
                        checks.push(idle_check::check(&self.stream, &self.id, state.machine.epoch()));
                    } else {
                        wakeup = wakeup.min(next_check);
                    }
                }
                wakeup
            };
            tokio::select! {
                Some((seq, answer)) = attempts.next() => {
                    self.on_answer(seq, answer);
                    next_check = shared.now() + idle_check::INTERVAL;
                }
                Some(finding) = checks.next() => match finding {
                    Finding::Stopped(cause) => self.on_stopped(cause),
                    Finding::AskAgainIn(pause) => next_check = shared.now().saturating_add(pause),
                },
                () = shared.wake.notified() => {}
                () = tokio::time::sleep(wakeup.saturating_sub(shared.now())) => {}
            }
        }
        let (failure, progress) = {
            let state = shared.lock();
            (state.machine.failure().cloned(), state.ledger.progress)
        };
        if let Some(error) = failure {
            tracing::warn!(stream = self.stream.url(), %error, ?progress, "the producer has stopped");
        }
    }

    fn on_answer(&self, seq: u64, answer: Result<Accepted>) {
        let mut state = self.shared.lock();
        let facts = answer.as_ref().map_or_else(Error::facts, |accepted| &accepted.facts);
        if facts.closed {
            state.closure = Some(facts.clone());
        }
        state.machine.on_answer(seq, answer, self.shared.now());
    }

    fn on_stopped(&self, cause: Error) {
        let mut state = self.shared.lock();
        // A close that is about to be sent may still succeed.
        if !state.closed {
            state.machine.abort(cause);
        }
    }

    async fn send(&self, Attempt { batch, epoch, seq }: Attempt) -> (u64, Result<Accepted>) {
        let mut request = self.stream.request(Method::POST);
        request.body = batch.body;
        request.headers.insert(CONTENT_TYPE, self.content_type.clone());
        wire::set_producer(&mut request.headers, self.id.clone(), epoch, seq);
        wire::set_durability(&mut request.headers, batch.durability);
        if batch.closes {
            wire::set_closed(&mut request.headers, self.shared.lock().close_reason.clone());
        }
        let create = self.create.as_ref().filter(|_| batch.seq == 0);
        if let Some(create) = create {
            create.add_to(&mut request.headers);
        }
        let answer = self.post(&request, create).await.map(|response| Accepted {
            duplicate: response.status() == StatusCode::NO_CONTENT,
            facts: response.facts(),
        });
        if let Some(error) = answer.as_ref().err().filter(|error| error.is_temporary()) {
            tracing::debug!(stream = self.stream.url(), batch = batch.seq, %error, "an attempt failed");
        }
        (batch.seq, answer)
    }

    async fn post(&self, request: &Request, create: Option<&OrCreate>) -> Result<Response> {
        match (self.stream.transport.send(request).await, create) {
            (Err(missing), Some(create)) if missing.status() == Some(404) => {
                // Boxed, or every attempt would carry its size.
                Box::pin(create.create_separately()).await?;
                self.stream.transport.send(request).await
            }
            (answer, _) => answer,
        }
    }
}

impl Drop for Driver {
    /// If the runtime ends the task early, every ticket still gets a true answer.
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        if !state.is_finished() {
            state.machine.abort(abandoned());
        }
        self.shared.hand_out_verdicts(&mut state);
    }
}
