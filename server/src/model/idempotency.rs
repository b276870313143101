//! `Idempotency-Key`: a request that repeats an earlier one gets that one's answer.

use super::{Append, Appended, Batch, Micros, Offset, Refusal, StreamPath, micros};

/// A SHA-256.
pub type Digest = [u8; 32];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    /// Of the header's text, so that every key takes the same room.
    pub name: Digest,
    /// Of what the request asks for.
    pub request: Digest,
}

/// A key with the answer that its first request got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UsedKey {
    pub key: Key,
    pub tail: Offset,
    pub closed: bool,
    pub expires_at: Micros,
}

impl Batch<'_> {
    /// The first answer, if the request's key has been used.
    pub(super) fn replay(&self, path: &StreamPath, append: &Append) -> Result<Option<Appended>, Refusal> {
        let now = self.moment.now;
        let Some(key) = &append.key else { return Ok(None) };
        let Some(head) = self.head(path).filter(|head| !head.has_ended(now)) else { return Ok(None) };
        let Some(used) = self.keys.get(&(head.id(), key.name)).filter(|used| now < used.expires_at) else {
            return Ok(None);
        };
        if used.key.request != key.request {
            return Err(Refusal::KeyConflict);
        }
        Ok(Some(Appended {
            tail: used.tail,
            closed: used.closed,
            close_reason: head.close_reason.clone().filter(|_| used.closed),
            duplicate: true,
            replayed: true,
            producer: append.producer.as_ref().map(|producer| producer.state),
            ..Appended::new(head, append)
        }))
    }

    pub(super) fn use_key(&mut self, path: &StreamPath, append: &Append, answer: &Appended) {
        let Some(key) = append.key.as_deref().copied() else { return };
        let Some(change) = self.streams.get_mut(path).and_then(Option::as_mut) else { return };
        let expires_at = self.moment.now + micros(self.rules.policy(path).key_max_age);
        let used = UsedKey { key, tail: answer.tail, closed: answer.closed, expires_at };
        change.keys.push(used);
        self.keys.insert((change.head.id(), key.name), used);
        self.must_flush = true;
    }
}
