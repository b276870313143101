//! The signing keys. They are read afresh each time, so that every node follows a rotation at once.

use std::sync::Arc;

use super::shared::Subscriptions;
use crate::{
    config::Config,
    model::subscription::{KeyChange, KeyRing, Seal, SigningKey, StoredKey},
    random,
    store::StoreError,
    streams::{Failure, failure::patiently},
};

pub(super) fn seal_of(config: &Config) -> Arc<Seal> {
    Arc::new(Seal::new(config.signing_key_secret.iter().map(|secret| secret.0.as_str())))
}

impl Subscriptions {
    /// Takes the secrets of `config`.
    pub fn reload(&self, config: &Config) {
        *self.seal.write() = seal_of(config);
    }

    /// Makes the first key if there is none.
    pub async fn key_ring(&self) -> Result<KeyRing, Failure> {
        let (store, seal) = (&self.node.store, self.seal.read().clone());
        patiently(self.node.config.database_wait, || async {
            loop {
                let ring = self.open_keys().await?;
                if !ring.keys.is_empty() {
                    return Ok(ring);
                }
                let seed = seal.close(&random::secret(), &random::secret());
                store.add_signing_key(&KeyChange::rotation(&[], ring.now, seed, false)).await?;
            }
        })
        .await
    }

    /// Encrypts the stored keys under the newest secret, if there is one. The log says why that failed.
    pub async fn seal_keys(&self) {
        patiently(self.node.config.database_wait, || self.open_keys()).await.ok();
    }

    /// Returns the new key. With `revoke` it needs no secret of the old ones, which may have been lost.
    pub async fn rotate_keys(&self, revoke: bool) -> Result<SigningKey, Failure> {
        let (store, seal, seed) = (&self.node.store, self.seal.read().clone(), random::secret());
        let sealed = seal.close(&seed, &random::secret());
        let rotated = patiently(self.node.config.database_wait, || async {
            loop {
                let stored = store.signing_keys().await?;
                let is_new = |key: &&StoredKey| seal.open(&key.seed).is_some_and(|(found, _)| found == seed);
                if let Some(key) = stored.iter().find(is_new) {
                    store.wait_until_safe().await?;
                    return opened(key, Some(&seed));
                }
                let change = KeyChange::rotation(&stored, store.now().await?, sealed.clone(), revoke);
                store.add_signing_key(&change).await?;
            }
        });
        rotated.await.map_err(Failure::of_a_write)
    }

    async fn open_keys(&self) -> Result<KeyRing, StoreError> {
        let (store, seal, mut keys) = (&self.node.store, self.seal.read().clone(), Vec::new());
        for key in store.signing_keys().await? {
            let found = seal.open(&key.seed);
            if let Some((seed, false)) = &found {
                store.reseal_signing_key(&key, &seal.close(seed, &random::secret())).await?;
            }
            keys.push(opened(&key, found.as_ref().map(|(seed, _)| seed))?);
        }
        Ok(KeyRing { keys, now: store.now().await? })
    }
}

fn opened(key: &StoredKey, seed: Option<&[u8; 32]>) -> Result<SigningKey, StoreError> {
    let cause = "a key that signs webhooks is encrypted under a secret that this node lacks: set \
                 --signing-key-secret, or if it is lost, rotate the keys with revoke";
    seed.and_then(|seed| SigningKey::new(key.signs_from, seed)).ok_or(StoreError::Rejected(cause.into()))
}
