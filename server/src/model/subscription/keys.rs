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
    pub signs_from: Micros,
    pair: Ed25519KeyPair,
}

impl SigningKey {
    pub fn new(signs_from: Micros, seed: &[u8]) -> Option<Self> {
        Some(Self { signs_from, pair: Ed25519KeyPair::from_seed_unchecked(seed).ok()? })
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

/// A key as the database has it.
#[derive(Clone, PartialEq)]
pub struct StoredKey {
    /// Counts up from 1.
    pub number: i64,
    pub signs_from: Micros,
    /// See [`super::Seal`].
    pub seed: Vec<u8>,
}

/// A key to add if its number is free, and with it the removal of all keys before `keep_from`.
pub struct KeyChange {
    pub key: StoredKey,
    pub keep_from: i64,
}

impl KeyChange {
    /// With `revoke`, the new key signs at once and no other is published any longer.
    pub fn rotation(stored: &[StoredKey], now: Micros, seed: Vec<u8>, revoke: bool) -> Self {
        let number = stored.last().map_or(1, |key| key.number + 1);
        let (signs_from, keep_from) =
            match published(stored, |key| key.signs_from, now).first().filter(|_| !revoke) {
                Some(oldest) => (now + NOTICE, oldest.number),
                None => (now, number),
            };
        Self { key: StoredKey { number, signs_from, seed }, keep_from }
    }
}

fn published<K>(keys: &[K], signs_from: fn(&K) -> Micros, now: Micros) -> &[K] {
    &keys[keys.iter().rposition(|key| signs_from(key) + GRACE <= now).unwrap_or(0)..]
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
        published(&self.keys, |key| key.signs_from, self.now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotate(stored: &mut Vec<StoredKey>, seconds: i64, revoke: bool) {
        let KeyChange { key, keep_from } = KeyChange::rotation(stored, seconds * SECOND, vec![7; 32], revoke);
        stored.retain(|key| key.number >= keep_from);
        stored.push(key);
    }

    /// From when the signer signs, and each published key.
    fn at(stored: &[StoredKey], seconds: i64) -> (i64, Vec<i64>) {
        let keys = stored.iter().filter_map(|key| SigningKey::new(key.signs_from, &key.seed)).collect();
        let (ring, time) =
            (KeyRing { now: seconds * SECOND, keys }, |key: &SigningKey| key.signs_from / SECOND);
        (time(ring.signer().unwrap()), ring.published().iter().map(time).collect())
    }

    #[test]
    fn a_key_is_published_before_it_signs_and_after() {
        let mut stored = Vec::new();
        rotate(&mut stored, 0, false);
        assert_eq!(at(&stored, 1000), (0, vec![0]));
        rotate(&mut stored, 1000, false);
        assert_eq!(at(&stored, 1300), (0, vec![0, 1330]));
        assert_eq!(at(&stored, 1330), (1330, vec![0, 1330]));
        assert_eq!(at(&stored, 1929), (1330, vec![0, 1330]));
        assert_eq!(at(&stored, 1930), (1330, vec![1330]));
        rotate(&mut stored, 1930, false);
        assert_eq!(Vec::from_iter(stored.iter().map(|key| key.number)), [2, 3]);
        rotate(&mut stored, 1930, true);
        assert_eq!((at(&stored, 1930), stored[0].number), ((1930, vec![1930]), 4));
    }

    #[test]
    fn the_id_is_the_thumbprint_of_rfc_8037() {
        let seed = BASE64.decode("nWGxne_9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A").unwrap();
        let key = SigningKey::new(0, &seed).unwrap();
        assert_eq!(key.id(), "ds_kPrK_qmxVWaYVA9wwBF6Iuo3vVzz7TxHCTwXBygrS4k");
    }
}
