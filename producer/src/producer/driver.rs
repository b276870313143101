//! The task that gives the [`Machine`] a network and a clock, and the state that it shares with handles.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{HeaderValue, Method, StatusCode, header::CONTENT_TYPE};
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

use super::{
    machine::{Accepted, Attempt, Machine},
    ticket::{Ledger, Ticket, abandoned},
};
use crate::{Error, ErrorKind, Message, Outcome, Result, StreamHandle, wire};

pub struct State {
    pub machine: Machine,
    pub ledger: Ledger,
    /// No more messages are taken, and the task ends after the last verdict.
    pub closed: bool,
    /// The request to close the stream, with its last message.
    pub stream_close: Option<(Option<Message>, Ticket)>,
}

impl State {
    /// Why a new message would be refused.
    pub fn refusal(&self) -> Option<Error> {
        match self.machine.failure() {
            Some(failure) => Some(failure.clone().with_outcome(Outcome::NotStored)),
            None => self.closed.then(|| Error::new(ErrorKind::ProducerClosed, "")),
        }
    }
}

pub struct Shared {
    state: Mutex<State>,
    /// One permit for each free byte of the buffer. Closed once no more messages are taken.
    pub room: Semaphore,
    pub wake: Notify,
    started: Instant,
}

impl Shared {
    pub fn new(machine: Machine, buffer_bytes: usize) -> Self {
        let state = State { machine, ledger: Ledger::default(), closed: false, stream_close: None };
        Self {
            state: Mutex::new(state),
            room: Semaphore::new(buffer_bytes),
            wake: Notify::new(),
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
    }
}

pub struct Driver {
    pub shared: Arc<Shared>,
    pub stream: StreamHandle,
    pub id: HeaderValue,
    pub content_type: HeaderValue,
}

impl Driver {
    pub async fn run(self) {
        let shared = &self.shared;
        let mut attempts = FuturesUnordered::new();
        loop {
            let wakeup = {
                let mut state = shared.lock();
                while let Some(attempt) = state.machine.next_attempt(shared.now()) {
                    attempts.push(self.send(attempt));
                }
                shared.hand_out_verdicts(&mut state);
                if state.closed && state.ledger.is_empty() {
                    break;
                }
                state.machine.next_wakeup().unwrap_or(Duration::MAX)
            };
            tokio::select! {
                Some((seq, answer)) = attempts.next() => shared.lock().machine.on_answer(seq, answer, shared.now()),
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

    async fn send(&self, Attempt { batch, epoch, seq }: Attempt) -> (u64, Result<Accepted>) {
        let mut request = self.stream.request(Method::POST);
        request.body = batch.body;
        request.headers.insert(CONTENT_TYPE, self.content_type.clone());
        wire::set_producer(&mut request.headers, self.id.clone(), epoch, seq);
        wire::set_durability(&mut request.headers, batch.durability);
        if batch.closes {
            request.headers.insert(wire::CLOSED, wire::TRUE);
        }
        let answer = self.stream.transport.send(&request).await.map(|response| Accepted {
            duplicate: response.status() == StatusCode::NO_CONTENT,
            facts: response.facts(),
        });
        if let Some(error) = answer.as_ref().err().filter(|error| error.is_temporary()) {
            tracing::debug!(stream = self.stream.url(), batch = batch.seq, %error, "an attempt failed");
        }
        (batch.seq, answer)
    }
}

impl Drop for Driver {
    /// If the runtime ends the task early, every ticket still gets a true answer.
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        if !(state.closed && state.ledger.is_empty()) {
            state.machine.abort(abandoned());
            self.shared.hand_out_verdicts(&mut state);
        }
    }
}
