//! The keys that sign webhooks, and when each is published and used.

use aws_lc_rs::{
    digest::{SHA256, digest},
    signature::{Ed25519KeyPair, KeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};

use crate::model::{Micros, SECOND};

/// A new key is published this long before it signs: longer than receivers may cache the key set.
const NOTICE: Micros = 330 * SECOND;
/// An old key stays published this long after it last signed: twice the usual replay window.
const GRACE: Micros = 600 * SECOND;

pub struct SigningKey {
    /// Counts up from 1.
    pub number: i64,
    pub signs_from: Micros,
    pair: Ed25519KeyPair,
}

impl SigningKey {
    pub fn new(number: i64, signs_from: Micros, seed: &[u8]) -> Option<Self> {
        Some(Self { number, signs_from, pair: Ed25519KeyPair::from_seed_unchecked(seed).ok()? })
    }

    fn x(&self) -> String {
        BASE64.encode(self.pair.public_key())
    }

    /// From the key's thumbprint (RFC 7638).
    pub fn id(&self) -> String {
        let members = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{}"}}"#, self.x());
        format!("ds_{}", BASE64.encode(digest(&SHA256, members.as_bytes())))
    }

    pub fn jwk(&self) -> serde_json::Value {
        serde_json::json!({
            "kty": "OKP", "crv": "Ed25519", "kid": self.id(), "use": "sig", "alg": "EdDSA", "x": self.x(),
        })
    }

    /// The value of `Webhook-Signature`.
    pub fn sign(&self, body: &str, now: Micros) -> String {
        let seconds = now / SECOND;
        let signature = self.pair.sign(format!("{seconds}.{body}").as_bytes());
        format!("t={seconds},kid={},ed25519={}", self.id(), BASE64.encode(signature))
    }
}

/// A key to add if its number is free, and with it the removal of all keys before `keep_from`.
#[derive(Clone, Copy)]
pub struct KeyChange {
    pub number: i64,
    pub signs_from: Micros,
    pub seed: [u8; 32],
    pub keep_from: i64,
}

pub struct KeyRing {
    pub now: Micros,
    /// Oldest first.
    pub keys: Vec<SigningKey>,
}

impl KeyRing {
    /// `None` only before the first key is made.
    pub fn signer(&self) -> Option<&SigningKey> {
        self.keys.iter().rfind(|key| key.signs_from <= self.now).or(self.keys.first())
    }

    pub fn published(&self) -> &[SigningKey] {
        let settled = self.keys.iter().rposition(|key| key.signs_from + GRACE <= self.now);
        &self.keys[settled.unwrap_or(0)..]
    }

    /// With `revoke`, the new key signs at once and no other is published any longer.
    pub fn rotate(&self, seed: [u8; 32], revoke: bool) -> KeyChange {
        let number = self.keys.last().map_or(1, |key| key.number + 1);
        match self.published().first().filter(|_| !revoke) {
            Some(oldest) => {
                KeyChange { number, signs_from: self.now + NOTICE, seed, keep_from: oldest.number }
            }
            None => KeyChange { number, signs_from: self.now, seed, keep_from: number },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotate(ring: &mut KeyRing, revoke: bool) {
        let change = ring.rotate([7; 32], revoke);
        ring.keys.retain(|key| key.number >= change.keep_from);
        ring.keys.extend(SigningKey::new(change.number, change.signs_from, &change.seed));
    }

    fn at(ring: &mut KeyRing, seconds: i64) -> (i64, Vec<i64>) {
        ring.now = seconds * SECOND;
        (ring.signer().unwrap().number, ring.published().iter().map(|key| key.number).collect())
    }

    #[test]
    fn a_key_is_published_before_it_signs_and_after() {
        let mut ring = KeyRing { now: 0, keys: Vec::new() };
        rotate(&mut ring, false);
        assert_eq!(at(&mut ring, 1000), (1, vec![1]));
        rotate(&mut ring, false);
        assert_eq!(at(&mut ring, 1300), (1, vec![1, 2]));
        assert_eq!(at(&mut ring, 1330), (2, vec![1, 2]));
        assert_eq!(at(&mut ring, 1929), (2, vec![1, 2]));
        assert_eq!(at(&mut ring, 1930), (2, vec![2]));
        rotate(&mut ring, false);
        assert_eq!(ring.keys.len(), 2);
        rotate(&mut ring, true);
        assert_eq!(at(&mut ring, 1930), (4, vec![4]));
    }

    #[test]
    fn the_id_is_the_thumbprint_of_rfc_8037() {
        let seed = BASE64.decode("nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A").unwrap();
        let key = SigningKey::new(1, 0, &seed).unwrap();
        assert_eq!(key.id(), "ds_kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k");
    }
}
