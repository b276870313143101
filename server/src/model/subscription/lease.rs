//! Wakes, claims and acks: who may work on a subscription, and until when.

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{Cursor, Delivery, Phase, Rejection, Subscription, View};
use crate::model::{Micros, Offset, Refusal, SECOND, StreamPath};

/// After this, a wake event that was not seen to be written is written again.
const WRITE_WAIT: Micros = 3 * SECOND;
/// An unclaimed wake is announced again this often, in case its event was trimmed or deleted.
const REMINDER: Micros = 60 * SECOND;
const MAX_BACKOFF: Micros = 60 * SECOND;
/// How long a webhook waits when too many others are in flight, give or take a half.
const POSTPONEMENT: Micros = 4 * SECOND;

/// One generation, as its holder gets it.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Wake {
    pub wake_id: String,
    pub generation: i64,
    pub token: String,
    pub streams: Vec<Cursor>,
    pub lease_ttl_ms: i64,
}

/// What must be sent once the decision is saved.
#[derive(Debug, Clone, PartialEq)]
pub enum Signal {
    Webhook(Wake),
    /// For the wake stream. It names the stream that has waited longest.
    Event {
        stream: String,
        at: Micros,
    },
}

/// What a callback, an ack or a release shows to be let in.
#[derive(Debug, Clone)]
pub struct Proof {
    pub token: String,
    pub wake_id: String,
    pub generation: i64,
}

#[derive(Debug, Clone)]
pub struct Ack {
    pub stream: StreamPath,
    /// `None` for the start of the stream, which acknowledges nothing.
    pub offset: Option<Offset>,
}

impl Subscription {
    /// `<generation>.<wake id>.<signature>`. It holds no expiry, since it ends with the stored lease.
    fn sign(&self, wake: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.spec.secret.as_bytes());
        format!("{wake}.{}", BASE64_URL_SAFE_NO_PAD.encode(hmac::sign(&key, wake.as_bytes())))
    }

    fn token(&self) -> String {
        self.sign(&format!("{}.{}", self.state.generation, self.state.wake_id))
    }

    /// Whether the proof is that of the present holder of a lease that has not run out.
    pub fn admit(&self, proof: &Proof, now: Micros) -> Result<(), Rejection> {
        let (wake, _) = proof.token.rsplit_once('.').ok_or(Rejection::BadToken)?;
        verify_slices_are_equal(self.sign(wake).as_bytes(), proof.token.as_bytes())
            .map_err(|_| Rejection::BadToken)?;
        let state = &self.state;
        let is_current = wake == format!("{}.{}", state.generation, state.wake_id)
            && (proof.generation, &proof.wake_id) == (state.generation, &state.wake_id);
        let is_leased = matches!(state.phase, Phase::Delivering | Phase::Held { .. }) && !self.is_due(now);
        if is_current && is_leased { Ok(()) } else { Err(Rejection::Fenced) }
    }

    pub fn check_type(&self, kind: &'static str) -> Result<(), Rejection> {
        if self.spec.terms.delivery.kind() == kind { Ok(()) } else { Err(Rejection::WrongType(kind)) }
    }

    pub fn check_claimable(&self, now: Micros) -> Result<(), Rejection> {
        self.check_type(Delivery::PULL_WAKE)?;
        match &self.state.phase {
            Phase::Held { worker } if !self.is_due(now) => {
                Err(Rejection::AlreadyClaimed { holder: worker.clone(), generation: self.state.generation })
            }
            Phase::Backfilling { .. } => Err(Rejection::NoPendingWork),
            _ => Ok(()),
        }
    }

    pub fn is_due(&self, now: Micros) -> bool {
        self.due_at.is_some_and(|due_at| due_at <= now)
    }

    /// Whether [`View::advance`] could issue a wake, for which it needs the streams to list.
    pub fn may_wake(&self, now: Micros) -> bool {
        self.due_at.is_none() || self.is_due(now)
    }
}

impl View {
    /// Ends what has run out, and issues a wake if one is called for. A webhook is issued only if
    /// `has_room` to send it. Every delivery is a new generation, so no two receivers ever share one.
    pub fn advance(&mut self, has_room: impl FnOnce() -> bool) -> Option<Signal> {
        if !self.subscription.may_wake(self.now) || self.backfill_from().is_some() {
            return None;
        }
        if self.subscription.state.phase == Phase::Delivering {
            self.fail("the receiver did not answer within the lease".into());
            return None;
        }
        if !self.has_pending() {
            self.rest();
            return None;
        }
        if self.subscription.spec.terms.wake_stream().is_some() {
            self.offer();
            self.enter(Phase::Offered, WRITE_WAIT);
            return Some(Signal::Event { stream: self.listed().into_iter().next()?.path, at: self.now });
        }
        if !has_room() {
            self.postpone();
            return None;
        }
        self.next_generation();
        Some(Signal::Webhook(self.lease(Phase::Delivering)))
    }

    /// Puts off a webhook for which there is no room. It needs no streams to be loaded.
    pub fn postpone(&mut self) {
        let jitter = self.random.i64(-POSTPONEMENT / 2..=POSTPONEMENT / 2);
        self.enter(Phase::Idle, POSTPONEMENT + jitter);
    }

    /// Records what became of a [`Signal`], unless its wake has moved on meanwhile.
    pub fn sent(&mut self, wake_id: &str, outcome: Result<(), String>) {
        let state = &mut self.subscription.state;
        match (&state.phase, outcome) {
            _ if state.wake_id != wake_id => {}
            (Phase::Offered | Phase::Delivering, Err(cause)) => self.fail(cause),
            (Phase::Offered, Ok(())) => {
                self.forgive();
                self.enter(Phase::Offered, REMINDER);
            }
            (Phase::Delivering, Ok(())) => {
                state.phase = Phase::Held { worker: Delivery::WEBHOOK.into() };
                self.forgive();
            }
            _ => {}
        }
    }

    /// `None` if there is no work. That withdraws an offer, so it must be saved too.
    pub fn claim(&mut self, worker: &str) -> Result<Option<Wake>, Rejection> {
        self.subscription.check_claimable(self.now)?;
        if !self.has_pending() {
            self.rest();
            return Ok(None);
        }
        self.offer();
        self.forgive();
        Ok(Some(self.lease(Phase::Held { worker: worker.into() })))
    }

    /// Moves cursors, and ends or extends the lease. Returns whether another wake follows.
    pub fn ack(&mut self, proof: &Proof, acks: &[Ack], done: bool) -> Result<bool, Refusal> {
        self.subscription.admit(proof, self.now)?;
        for ack in acks {
            self.move_cursor(ack)?;
        }
        if done {
            self.rest();
            return Ok(self.has_pending());
        }
        self.sent(&proof.wake_id, Ok(()));
        self.subscription.due_at = Some(self.now + self.subscription.spec.terms.lease());
        Ok(false)
    }

    /// A webhook was answered with `done`, which acknowledges all that its wake listed.
    pub fn finish_wake(&mut self, proof: &Proof, acks: &[Ack]) {
        if self.subscription.admit(proof, self.now).is_ok() {
            for ack in acks {
                // Fails only for a stream that has left the subscription since.
                self.move_cursor(ack).ok();
            }
            self.rest();
        }
    }

    /// An offset that a delete or a trim has overtaken is passed over, since the worker could not know.
    fn move_cursor(&mut self, ack: &Ack) -> Result<(), Refusal> {
        let member = self.members.get_mut(&ack.stream);
        let member = member.filter(|member| member.link.is_some() || self.subscription.matches(&ack.stream));
        let member = member.ok_or_else(|| Rejection::NotLinked(ack.stream.clone()))?;
        let acked = member.link.as_ref().and_then(|link| link.acked);
        let (Some(offset), Some(head), Some((_, acked))) = (ack.offset, &member.head, acked) else {
            return Ok(());
        };
        match head.resolve(offset) {
            Ok(point) if point.position > acked.point.position => member.move_to(offset, self.now),
            Err(refusal @ Refusal::InvalidOffset(_)) => return Err(refusal),
            _ => {}
        }
        Ok(())
    }

    fn enter(&mut self, phase: Phase, span: Micros) {
        self.subscription.state.phase = phase;
        self.subscription.due_at = Some(self.now + span);
    }

    fn lease(&mut self, phase: Phase) -> Wake {
        self.enter(phase, self.subscription.spec.terms.lease());
        let subscription = &self.subscription;
        Wake {
            wake_id: subscription.state.wake_id.clone(),
            generation: subscription.state.generation,
            token: subscription.token(),
            streams: self.listed(),
            lease_ttl_ms: subscription.spec.terms.lease_ttl_ms,
        }
    }

    /// A generation that was offered has had no holder yet, so it serves until someone claims it.
    fn offer(&mut self) {
        if self.subscription.state.phase != Phase::Offered {
            self.next_generation();
        }
    }

    fn next_generation(&mut self) {
        self.subscription.state.generation += 1;
        self.subscription.state.wake_id = format!("w_{:016x}", self.random.u64(..));
    }

    fn rest(&mut self) {
        self.subscription.state.phase = Phase::Idle;
        self.subscription.due_at = None;
        self.forgive();
    }

    fn forgive(&mut self) {
        self.subscription.state.failures = 0;
        self.subscription.state.last_error = None;
    }

    /// Schedules a retry: after 1 s, doubling up to a minute, give or take a fifth.
    fn fail(&mut self, cause: String) {
        let state = &mut self.subscription.state;
        let backoff = (SECOND << state.failures.min(6)).min(MAX_BACKOFF);
        state.failures = state.failures.saturating_add(1);
        state.last_error = Some(cause);
        let phase = if state.phase == Phase::Offered { Phase::Offered } else { Phase::Idle };
        let jitter = self.random.i64(-backoff / 5..=backoff / 5);
        self.enter(phase, backoff + jitter);
    }
}
