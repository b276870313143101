//! Encrypts the seeds of signing keys under a secret that only the nodes have.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
};

pub type Seed = [u8; 32];

/// A stored seed is either the seed itself, or a nonce followed by its AES-256-GCM ciphertext and tag.
pub struct Seal {
    /// The first is the one to encrypt with. Without any, seeds are stored as they are.
    keys: Vec<LessSafeKey>,
}

impl Seal {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let key = |secret: &str| {
            let extracted = Salt::new(HKDF_SHA256, b"tailwater signing keys").extract(secret.as_bytes());
            let derived = extracted.expand(&[], &AES_256_GCM).expect("HKDF gives keys of this length");
            LessSafeKey::new(UnboundKey::from(derived))
        };
        Self { keys: secrets.map(key).collect() }
    }

    /// `random` must be fresh.
    pub fn close(&self, seed: &Seed, random: &[u8; 32]) -> Vec<u8> {
        let (mut sealed, nonce) = (seed.to_vec(), std::array::from_fn(|index| random[index]));
        let Some(key) = self.keys.first() else { return sealed };
        key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed)
            .expect("a seed is short enough to encrypt");
        [&nonce[..], &sealed].concat()
    }

    /// The seed, and whether it is stored as [`Self::close`] would store it. `None` if no secret fits.
    pub fn open(&self, stored: &[u8]) -> Option<(Seed, bool)> {
        if let Ok(seed) = Seed::try_from(stored) {
            return Some((seed, self.keys.is_empty()));
        }
        let (nonce, sealed) = stored.split_first_chunk::<NONCE_LEN>()?;
        self.keys.iter().enumerate().find_map(|(index, key)| {
            let mut sealed = sealed.to_vec();
            let seed =
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut sealed).ok()?;
            Some((Seed::try_from(&*seed).ok()?, index == 0))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_opens_only_under_its_secret() {
        let (seal, seed) = (|secrets: &[&str]| Seal::new(secrets.iter().copied()), [7; 32]);
        let (plain, sealed) = (seal(&[]).close(&seed, &[1; 32]), seal(&["old"]).close(&seed, &[1; 32]));
        assert_eq!(
            [&[][..], &["old"]].map(|it| seal(it).open(&plain)),
            [Some((seed, true)), Some((seed, false))]
        );
        assert_eq!(seal(&["old", "new"]).open(&sealed), Some((seed, true)));
        assert_eq!(seal(&["new", "old"]).open(&sealed), Some((seed, false)));
        assert_eq!(
            [seal(&["new"]).open(&sealed), seal(&[]).open(&sealed), seal(&["old"]).open(&sealed[1..])],
            [None; 3]
        );
    }
}
