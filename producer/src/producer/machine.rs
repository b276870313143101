//! The producer's logic: what to send, and what each answer proves. No I/O and no clock.
//!
//! It rests on two things. The server stores seq `n` of an epoch only after seq `n - 1`. And an attempt
//! that got no answer may still arrive at any later time, so doubt ends only with proof.

use std::{collections::VecDeque, time::Duration};

use super::batcher::{Batch, Batcher};
use crate::{
    Ack, Error, ErrorKind, Offset, Outcome, Result, RetryPolicy,
    retry::Backoff,
    wire::{Facts, MAX_NUMBER},
};

/// A claim adds up to this much to the highest epoch known, so that rivals do not pick the same one.
const MAX_EPOCH_STEP: u64 = 1 << 24;

/// A seq that no producer reaches. The server refuses it, and its refusal tells what epoch it has.
pub const PROBE_SEQ: u64 = MAX_NUMBER;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// `None` claims a fresh one.
    pub epoch: Option<u64>,
    pub max_in_flight: usize,
    pub deadline: Duration,
    pub retry: RetryPolicy,
}

/// A request to make. Exactly one [`Machine::on_answer`] must follow, with the batch's seq.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub batch: Batch,
    pub epoch: u64,
    /// The batch's place in the epoch, or [`PROBE_SEQ`].
    pub seq: u64,
}

/// A 2xx answer.
pub struct Accepted {
    /// 204: the server says that it had this seq already.
    pub duplicate: bool,
    pub facts: Facts,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Due(Duration),
    /// It overtook an earlier batch, and waits until it is the oldest.
    Parked,
    Probing,
    /// Answers overtake each other too, so this one is judged by what was known when it was asked for.
    Sent {
        stored_below: u64,
    },
}

/// A batch between its first attempt and its verdict.
struct Flight {
    batch: Batch,
    step: Step,
    /// An earlier attempt was not definitely refused.
    in_doubt: bool,
    first_sent_at: Duration,
    deadline: Duration,
    backoff: Backoff,
    last_error: Option<Error>,
}

impl Flight {
    fn may_be_stored(&self) -> bool {
        self.in_doubt || matches!(self.step, Step::Sent { .. })
    }
}

/// Times are durations since any fixed moment.
pub struct Machine {
    pub batcher: Batcher,
    settings: Settings,
    rng: fastrand::Rng,
    /// `None` until the probe is answered.
    epoch: Option<u64>,
    /// The batch that is the epoch's seq 0. The server counts from there; all else here counts from the first batch.
    epoch_start: u64,
    /// The server has forgotten the producer. A new epoch begins once every attempt in the old one is answered.
    needs_new_epoch: bool,
    /// When the last acknowledged batch was first sent, and the offset that it got.
    last_stored: (Duration, Option<Offset>),
    /// Consecutive batches, oldest first.
    window: VecDeque<Flight>,
    /// Attempts without an answer yet, including those of batches that a later answer has settled.
    in_flight: usize,
    /// The server has said that it stored every seq below this.
    stored_below: u64,
    /// Once set, nothing more is sent. The verdicts wait for the answers that are on their way.
    failure: Option<Error>,
    verdicts: VecDeque<Result<Ack>>,
}

impl Machine {
    pub fn new(batcher: Batcher, settings: Settings, seed: u64) -> Self {
        Self {
            batcher,
            settings,
            rng: fastrand::Rng::with_seed(seed),
            epoch: None,
            epoch_start: 0,
            needs_new_epoch: false,
            last_stored: (Duration::ZERO, None),
            window: VecDeque::new(),
            in_flight: 0,
            stored_below: 0,
            failure: None,
            verdicts: VecDeque::new(),
        }
    }

    pub fn epoch(&self) -> Option<u64> {
        self.epoch
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether every batch that was sent has its verdict, so that no answer will bring news.
    pub fn is_idle(&self) -> bool {
        self.window.is_empty()
    }

    /// Every batch gets one verdict, in the order of their seqs.
    pub fn next_verdict(&mut self) -> Option<Result<Ack>> {
        self.verdicts.pop_front()
    }

    /// Call until it gives `None`: after a push, after an answer, and at [`next_wakeup`](Self::next_wakeup).
    pub fn next_attempt(&mut self, now: Duration) -> Option<Attempt> {
        self.enforce_deadline(now);
        if self.needs_new_epoch && self.in_flight == 0 && self.failure.is_none() {
            self.begin_new_epoch(now);
        }
        if !self.may_send() {
            return None;
        }
        if self.has_room() && self.batcher.next_due().is_some_and(|due| due <= now) {
            self.admit(now);
        }
        let flight =
            self.window.iter_mut().find(|flight| matches!(flight.step, Step::Due(at) if at <= now))?;
        let batch = flight.batch.clone();
        self.in_flight += 1;
        Some(if let Some(epoch) = self.epoch {
            flight.step = Step::Sent { stored_below: self.stored_below };
            Attempt { epoch, seq: batch.seq - self.epoch_start, batch }
        } else {
            // The probe carries the first batch, since servers look at the body before the numbers.
            flight.step = Step::Probing;
            Attempt { epoch: self.settings.epoch.unwrap_or(0), seq: PROBE_SEQ, batch }
        })
    }

    pub fn next_wakeup(&self) -> Option<Duration> {
        let retries = self.window.iter().filter_map(|flight| match flight.step {
            Step::Due(at) => Some(at),
            _ => None,
        });
        let sends = retries.chain(self.batcher.next_due().filter(|_| self.has_room()));
        sends.filter(|_| self.may_send()).chain(self.window.front().map(|flight| flight.deadline)).min()
    }

    pub fn on_answer(&mut self, seq: u64, answer: Result<Accepted>, now: Duration) {
        self.in_flight -= 1;
        let Some(index) = self.window.iter().position(|flight| flight.batch.seq == seq) else { return };
        let Flight { step, batch, .. } = &self.window[index];
        let (step, only_closes) = (*step, batch.body.is_empty());
        match answer {
            // A close with no data is done once the stream is closed, whoever closed it.
            Ok(Accepted { facts, .. }) if only_closes && facts.closed => {
                self.acknowledge(seq, facts.next_offset)
            }
            Err(error) if only_closes && error.kind() == ErrorKind::StreamClosed => {
                self.acknowledge(seq, error.next_offset().cloned());
            }
            Ok(_) if step == Step::Probing => {
                self.window[index].in_doubt = true;
                self.abort(Error::protocol("the server ignores producer headers, so it cannot deduplicate"));
            }
            Ok(accepted) => self.on_accepted(index, accepted),
            Err(error) => {
                let flight = &mut self.window[index];
                flight.step = Step::Due(now);
                flight.in_doubt |= step != Step::Probing && error.outcome() == Outcome::Unknown;
                match step {
                    _ if error.is_temporary() => self.retry_later(index, error, now),
                    Step::Sent { stored_below } => self.on_refused(index, stored_below, error, now),
                    _ => self.on_probe_refused(error),
                }
            }
        }
        self.review();
    }

    /// Gives every verdict now, without waiting for answers. The first failure is the one reported.
    pub fn abort(&mut self, error: Error) {
        self.fail(error);
        self.conclude(false, None);
    }

    fn may_send(&self) -> bool {
        self.failure.is_none() && !self.needs_new_epoch && self.in_flight < self.settings.max_in_flight
    }

    /// The first batch is the claim and travels alone. So does the close, since a closed stream no longer
    /// confirms the batches before it.
    fn has_room(&self) -> bool {
        self.window.front().is_none_or(|oldest| {
            oldest.batch.seq > self.epoch_start
                && !self.batcher.next_closes()
                && self.window.len() < self.settings.max_in_flight
        })
    }

    fn admit(&mut self, now: Duration) {
        self.window.extend(self.batcher.take().map(|batch| Flight {
            batch,
            step: Step::Due(now),
            in_doubt: false,
            first_sent_at: now,
            deadline: now.saturating_add(self.settings.deadline),
            backoff: self.settings.retry.backoff(self.rng.u64(..)),
            last_error: None,
        }));
    }

    fn enforce_deadline(&mut self, now: Duration) {
        let Some(oldest) = self.window.front().filter(|oldest| oldest.deadline <= now) else { return };
        let reason = format!("no acknowledgement within {:?}", self.settings.deadline);
        self.abort(match &oldest.last_error {
            Some(last) => last.leads_to(
                ErrorKind::DeadlineExceeded,
                format!("{reason}; {}: {}", last.kind(), last.reason()),
            ),
            None => Error::new(ErrorKind::DeadlineExceeded, reason),
        });
    }

    fn retry_later(&mut self, index: usize, error: Error, now: Duration) {
        let flight = &mut self.window[index];
        flight.step = Step::Due(now.saturating_add(flight.backoff.next_delay(error.retry_after())));
        flight.last_error = Some(error);
    }

    fn on_probe_refused(&mut self, error: Error) {
        let expected = error.facts().expected_seq;
        // A gap, or 400 for a new epoch that does not start at 0, shows that no higher epoch is stored.
        let none_higher = expected.is_some() || error.status() == Some(400);
        match self.settings.epoch {
            None if none_higher => self.claim_above(0),
            None if error.kind() == ErrorKind::Fenced => self.claim_above(error.current_epoch().unwrap_or(0)),
            Some(epoch) if expected > Some(0) => {
                let reason = format!("epoch {epoch} has been written to before: use a higher one");
                self.fail(error.leads_to(ErrorKind::EpochReused, reason));
            }
            Some(epoch) if none_higher => self.epoch = Some(epoch),
            _ => self.fail(error),
        }
    }

    fn claim_above(&mut self, highest: u64) {
        match MAX_EPOCH_STEP.min(MAX_NUMBER - highest) {
            0 => self.fail(Error::new(ErrorKind::Fenced, "this id is at the highest epoch there is")),
            room => self.epoch = Some(highest + self.rng.u64(1..=room)),
        }
    }

    fn on_accepted(&mut self, index: usize, Accepted { duplicate, facts }: Accepted) {
        let Flight { batch, in_doubt, .. } = &self.window[index];
        let seq = batch.seq;
        // Our own close would have left the stream closed.
        if duplicate && (!in_doubt || (batch.closes && !facts.closed)) {
            return self.disown();
        }
        let highest = facts.highest_seq.map_or(seq, |highest| self.epoch_start + highest);
        self.stored_below = self.stored_below.max(highest.max(seq) + 1);
        if !self.has_foreign_batch() {
            self.acknowledge(seq, facts.next_offset);
        }
    }

    fn on_refused(&mut self, index: usize, known_stored: u64, error: Error, now: Duration) {
        let Flight { batch, in_doubt, last_error, .. } = &self.window[index];
        let (seq, facts) = (batch.seq, error.facts());
        let may_claim_again = seq == 0 && !in_doubt && self.settings.epoch.is_none();
        let epoch_unknown = error.status() == Some(400) && error.reason().to_lowercase().contains("epoch")
            || error.code() == Some("PRODUCER_EPOCH_START");
        let expected = facts.expected_seq.or(Some(0).filter(|_| epoch_unknown && seq > self.epoch_start));
        let may_have_expired = facts.max_age.is_some_and(|max_age| now - self.last_stored.0 >= max_age);
        match (error.kind(), expected.map(|expected| self.epoch_start + expected)) {
            (ErrorKind::Fenced, _) if may_claim_again => {
                let contested = last_error.is_some();
                self.claim_above(facts.epoch.max(self.epoch).unwrap_or(0));
                if contested {
                    self.retry_later(index, error, now);
                } else {
                    self.window[index].last_error = Some(error);
                }
            }
            (ErrorKind::StreamClosed, _) => self.on_closed(error),
            (_, Some(expected)) if expected < known_stored && may_have_expired => self.on_expired(error),
            (_, Some(expected)) if expected < known_stored => {
                let reason =
                    format!("it expects batch {expected}, after confirming batch {}", known_stored - 1);
                self.stored_below = 0;
                self.abort(error.leads_to(ErrorKind::DataLost, reason));
            }
            (_, Some(expected)) if expected < seq => {
                self.stored_below = self.stored_below.max(expected);
                if index > 0 {
                    self.window[index].step = Step::Parked;
                }
            }
            _ => self.fail(error),
        }
    }

    /// A stream that still ends with our last acknowledged batch has lost nothing, holds nothing that is in doubt,
    /// and has had no other producer under this id. Otherwise going on could hide a loss, or undo a fencing.
    fn on_expired(&mut self, error: Error) {
        // The offset of a repeated batch can also cover later ones, which are then still in the window.
        let is_unchanged = error.next_offset().is_some_and(|tail| Some(tail) == self.last_stored.1.as_ref())
            && self.window.iter().all(|flight| flight.batch.seq >= self.stored_below);
        let obstacle = if !is_unchanged {
            "the stream has changed since its last acknowledgement"
        } else if self.settings.epoch.is_some() || self.epoch == Some(MAX_NUMBER) {
            "it needs a new epoch"
        } else {
            self.needs_new_epoch = true;
            return;
        };
        let reason = format!("it was idle for longer than the stream's producer_max_age, and {obstacle}");
        self.fail(error.leads_to(ErrorKind::ProducerExpired, reason));
    }

    /// The higher epoch fences whatever is still on its way under the old seqs.
    fn begin_new_epoch(&mut self, now: Duration) {
        self.needs_new_epoch = false;
        let Some(oldest) = self.window.front().map(|flight| flight.batch.seq) else { return };
        (self.epoch, self.epoch_start) = (self.epoch.map(|epoch| epoch + 1), oldest);
        for flight in &mut self.window {
            flight.step = if flight.batch.seq == oldest { Step::Due(now) } else { Step::Parked };
        }
    }

    /// Tailwater says how far this producer got. As nothing follows a close, that settles every batch.
    fn on_closed(&mut self, error: Error) {
        let Facts { epoch, highest_seq, next_offset, .. } = error.facts().clone();
        self.fail(error);
        match highest_seq {
            Some(highest) if epoch == self.epoch => {
                self.stored_below = self.stored_below.max(self.epoch_start + highest + 1);
            }
            Some(_) if epoch.is_some() && epoch < self.epoch => {}
            _ => return,
        }
        if !self.has_foreign_batch() {
            self.conclude(true, next_offset);
        }
    }

    /// Confirms `seq`, and with it every batch before it.
    fn acknowledge(&mut self, seq: u64, offset: Option<Offset>) {
        while let Some(flight) = self.window.pop_front_if(|flight| flight.batch.seq <= seq) {
            self.last_stored = (flight.first_sent_at, offset.clone());
            self.verdicts.push_back(Ok(Ack { offset: offset.clone() }));
        }
        if let Some(oldest) = self.window.front_mut().filter(|oldest| oldest.step == Step::Parked) {
            oldest.step = Step::Due(Duration::ZERO);
        }
    }

    fn review(&mut self) {
        if self.has_foreign_batch() {
            self.disown();
        } else if !self.window.iter().any(|flight| matches!(flight.step, Step::Sent { .. })) {
            self.conclude(false, None);
        }
    }

    /// Whether the server has a seq of this epoch that no attempt of ours can have stored.
    fn has_foreign_batch(&self) -> bool {
        self.stored_below > self.batcher.taken()
            || self
                .window
                .iter()
                .any(|flight| flight.batch.seq < self.stored_below && !flight.may_be_stored())
    }

    /// Another writer shares the epoch, or a proxy repeats requests. Either way, seqs now prove nothing.
    fn disown(&mut self) {
        self.stored_below = 0;
        self.window.iter_mut().for_each(|flight| flight.in_doubt = true);
        self.abort(Error::new(ErrorKind::EpochReused, "the server already had a batch that is new here"));
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// After a failure, gives the remaining verdicts. `rest_refused`: nothing unconfirmed can be stored.
    fn conclude(&mut self, mut rest_refused: bool, final_offset: Option<Offset>) {
        let Some(failure) = &self.failure else { return };
        for flight in self.window.drain(..) {
            // What follows a batch that is never stored cannot be stored either.
            rest_refused |= !flight.may_be_stored();
            self.verdicts.push_back(if flight.batch.seq < self.stored_below {
                Ok(Ack { offset: final_offset.clone() })
            } else {
                Err(failure.clone().with_outcome(if rest_refused {
                    Outcome::NotStored
                } else {
                    Outcome::Unknown
                }))
            });
        }
        while self.batcher.take().is_some() {
            self.verdicts.push_back(Err(failure.clone().with_outcome(Outcome::NotStored)));
        }
    }
}
