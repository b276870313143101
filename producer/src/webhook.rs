use std::time::SystemTime;

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::Value;

use crate::{Error, ErrorKind, Result};

const REPLAY_WINDOW_SECONDS: u64 = 300;

/// A server's public keys, which tell its webhooks from forged ones.
///
/// Get them with [`Client::webhook_keys`](crate::Client::webhook_keys), and again every five minutes, which
/// is soon enough to follow a rotation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WebhookKeys(Vec<(String, Vec<u8>)>);

impl WebhookKeys {
    /// From the text of a JSON Web Key Set. Keys other than Ed25519 ones are passed over.
    pub fn from_jwks(json: impl AsRef<[u8]>) -> Result<Self> {
        Self::of(&serde_json::from_slice(json.as_ref()).unwrap_or_default())
    }

    pub(crate) fn of(set: &Value) -> Result<Self> {
        let key =
            |jwk: &Value| Some((jwk["kid"].as_str()?.to_owned(), BASE64.decode(jwk["x"].as_str()?).ok()?));
        let listed = set["keys"].as_array().into_iter().flatten();
        let keys: Vec<_> = listed.filter(|jwk| jwk["crv"] == "Ed25519").filter_map(key).collect();
        match keys.is_empty() {
            true => Err(Error::protocol("not a JSON Web Key Set with an Ed25519 key")),
            false => Ok(Self(keys)),
        }
    }

    /// Checks a webhook's `Webhook-Signature` header against its body, exactly as that was received.
    ///
    /// It fails with [`ErrorKind::BadSignature`] unless one of these keys signed the body within five
    /// minutes of now. One server signs for all its subscriptions, so check `subscription_id` next.
    pub fn verify(&self, signature: impl AsRef<[u8]>, body: impl AsRef<[u8]>) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let checked = self.verify_at(signature.as_ref(), body.as_ref(), now);
        checked.map_err(|reason| Error::new(ErrorKind::BadSignature, reason))
    }

    fn verify_at(&self, header: &[u8], body: &[u8], now: u64) -> Result<(), &'static str> {
        const MALFORMED: &str = "the header is not t=<seconds>,kid=<id>,ed25519=<base64url>";
        let header = str::from_utf8(header).map_err(|_| MALFORMED)?;
        let field = |name| header.split(',').find_map(|part| part.trim().strip_prefix(name)).ok_or(MALFORMED);
        let (time, id) = (field("t=")?, field("kid=")?);
        let signature = BASE64.decode(field("ed25519=")?).map_err(|_| MALFORMED)?;
        if time.parse::<u64>().map_err(|_| MALFORMED)?.abs_diff(now) > REPLAY_WINDOW_SECONDS {
            return Err("its time is more than five minutes from now");
        }
        let (_, key) = self.0.iter().find(|(kid, _)| kid == id).ok_or("its key is not in the key set")?;
        let signed = [time.as_bytes(), b".", body].concat();
        UnparsedPublicKey::new(&ED25519, key)
            .verify(&signed, &signature)
            .map_err(|_| "it does not fit the body")
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn only_the_signed_body_passes_and_only_for_five_minutes() {
        let pair = Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
        let jwk = serde_json::json!({ "crv": "Ed25519", "kid": "k", "x": BASE64.encode(pair.public_key()) });
        let keys = WebhookKeys::from_jwks(format!(r#"{{"keys":[{{"kty":"RSA"}},{jwk}]}}"#)).unwrap();
        let header = format!("t=1000,kid=k,ed25519={}", BASE64.encode(pair.sign(b"1000.{}")));
        let passes =
            |header: &str, body: &str, now| keys.verify_at(header.as_bytes(), body.as_bytes(), now).is_ok();

        assert_eq!([699, 700, 1300, 1301].map(|now| passes(&header, "{}", now)), [false, true, true, false]);
        assert!(!passes(&header, "{ }", 1000));
        for (from, to) in
            [("t=1000", "t=1001"), ("t=1000", "t=x"), ("kid=k", "kid=l"), ("ed25519=", "ed25519=A")]
        {
            assert!(!passes(&header.replace(from, to), "{}", 1000), "{to}");
        }
        assert_eq!(keys.verify("", "{}").unwrap_err().kind(), ErrorKind::BadSignature);
        assert!(
            WebhookKeys::from_jwks("{\"keys\":[]}").is_err() && WebhookKeys::from_jwks("<html>").is_err()
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_header_passes_only_as_it_was_signed(body: Vec<u8>, at: prop::sample::Index, other in "[A-Za-z0-9=é]{0,2}") {
            let pair = Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
            let keys = WebhookKeys(vec![("k".into(), pair.public_key().as_ref().to_vec())]);
            let header = format!("t=1000,kid=k,ed25519={}", BASE64.encode(pair.sign(&[b"1000.", &body[..]].concat())));
            prop_assert_eq!(keys.verify_at(header.as_bytes(), &body, 1000), Ok(()));

            let (mut changed, at) = (header.clone(), at.index(header.len()));
            changed.replace_range(at..=at, &other);
            prop_assert_eq!(keys.verify_at(changed.as_bytes(), &body, 1000).is_ok(), changed == header);
        }
    }
}
