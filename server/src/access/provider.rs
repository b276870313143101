//! The public keys of an identity provider: fetched from its JWKS URL, and kept while it is away.

use std::{error::Error, sync::Arc, time::Duration};

use http_body_util::{BodyExt, Limited};
use jsonwebtoken::{Algorithm, DecodingKey, jwk::Jwk};
use parking_lot::RwLock;
use reqwest::{Client, redirect::Policy};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};

use super::Denial;
use crate::config::values::JwksUrl;

/// Between two fetches, however many tokens name unknown keys.
const LEAST_INTERVAL: Duration = Duration::from_secs(2);
/// So that a key which the provider has withdrawn stops working.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(15);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct Key {
    id: Option<String>,
    /// The only one that it is used with.
    algorithm: Algorithm,
    key: DecodingKey,
}

pub(super) struct Provider {
    url: JwksUrl,
    keys: RwLock<Vec<Key>>,
    /// Held for the length of a fetch.
    fetches: Arc<Mutex<Fetches>>,
}

#[derive(Default)]
struct Fetches {
    /// Made at the first one, since it reads the system's certificates.
    client: Option<Client>,
    last_began_at: Option<Instant>,
    has_failed: bool,
}

impl Provider {
    pub fn new(url: &JwksUrl, before: Option<&Self>) -> Self {
        let keys = before.filter(|before| before.url == *url).map(|before| before.keys.read().clone());
        Self { url: url.clone(), keys: RwLock::new(keys.unwrap_or_default()), fetches: Arc::default() }
    }

    /// The keys that may have signed a token with this header. An unknown one is refused only on the word of a fetch
    /// that began after the token arrived.
    pub async fn keys_for(
        self: &Arc<Self>,
        id: Option<&str>,
        algorithm: Algorithm,
    ) -> Result<Vec<DecodingKey>, Denial> {
        if let Some(known) = self.find(id, algorithm) {
            return known;
        }
        let (arrived_at, fetches) = (Instant::now(), self.fetches.clone().lock_owned().await);
        if let Some(known) = self.find(id, algorithm) {
            return known;
        }
        let has_failed = match fetches.last_began_at >= Some(arrived_at) {
            true => fetches.has_failed,
            // In a task, so that it ends for those who wait behind it even if this client leaves.
            false => tokio::spawn(self.clone().refresh(fetches)).await.unwrap_or(true),
        };
        self.find(id, algorithm).unwrap_or(Err(match has_failed {
            true => Denial::ProviderAway,
            false => {
                Denial::BadCredential("the token's key (kid) is not among those at this server's --jwks-url")
            }
        }))
    }

    fn find(&self, id: Option<&str>, algorithm: Algorithm) -> Option<Result<Vec<DecodingKey>, Denial>> {
        let keys = self.keys.read();
        let is_named =
            |key: &&Key| if id.is_some() { key.id.as_deref() == id } else { key.algorithm == algorithm };
        let mut named = keys.iter().filter(is_named).peekable();
        named.peek()?;
        let fitting =
            Vec::from_iter(named.filter(|key| key.algorithm == algorithm).map(|key| key.key.clone()));
        let mismatch = Denial::BadCredential("the token's key (kid) is not for its algorithm (alg)");
        Some(if fitting.is_empty() { Err(mismatch) } else { Ok(fitting) })
    }

    pub fn refresh_if_due(self: &Arc<Self>) {
        let Ok(fetches) = self.fetches.clone().try_lock_owned() else { return };
        let interval = if fetches.has_failed { RETRY_INTERVAL } else { REFRESH_INTERVAL };
        if fetches.last_began_at.is_none_or(|at| at.elapsed() >= interval) {
            tokio::spawn(self.clone().refresh(fetches));
        }
    }

    /// Returns whether it failed.
    async fn refresh(self: Arc<Self>, mut fetches: OwnedMutexGuard<Fetches>) -> bool {
        if let Some(last) = fetches.last_began_at {
            sleep_until(last + LEAST_INTERVAL).await;
        }
        let is_first = fetches.last_began_at.replace(Instant::now()).is_none();
        let fetched = timeout(TIMEOUT, self.fetch(&mut fetches.client)).await;
        let fetched = fetched.unwrap_or_else(|_| Err("it did not answer in time".into()));
        let had_failed = std::mem::replace(&mut fetches.has_failed, fetched.is_err());
        match fetched {
            Ok(keys) => {
                if is_first || had_failed {
                    tracing::info!(keys = keys.len(), "fetched the identity provider's keys");
                }
                *self.keys.write() = keys;
            }
            Err(error) if !had_failed => {
                // The innermost cause, since outer ones hold the URL, and that may hold a secret.
                let chain = std::iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
                let (cause, kept) = (chain.last().map(ToString::to_string), self.keys.read().len());
                tracing::warn!(cause, kept, "cannot fetch the identity provider's keys from --jwks-url");
            }
            Err(_) => {}
        }
        fetches.has_failed
    }

    async fn fetch(&self, client: &mut Option<Client>) -> Result<Vec<Key>, Box<dyn Error + Send + Sync>> {
        let client = match client {
            Some(client) => client,
            None => {
                let builder = Client::builder().user_agent(concat!("tailwater/", env!("CARGO_PKG_VERSION")));
                let builder = builder.redirect(Policy::none()).pool_max_idle_per_host(0);
                let builder = if self.url.is_loopback() { builder.no_proxy() } else { builder };
                client.insert(spawn_blocking(|| builder.build()).await??)
            }
        };
        let response = client.get(self.url.0.clone()).send().await.map_err(reqwest::Error::without_url)?;
        if !response.status().is_success() {
            return Err(format!("it answered {}", response.status()).into());
        }
        let body = Limited::new(reqwest::Body::from(response), MAX_BYTES).collect().await?.to_bytes();
        let set: Value = serde_json::from_slice(&body).map_err(|_| "its answer is not JSON")?;
        let entries = set["keys"].as_array().ok_or("its answer has no keys; is this the jwks_uri?")?;
        match Vec::from_iter(entries.iter().filter_map(usable)) {
            keys if keys.is_empty() => Err("it has no key for RS256, ES256 or EdDSA".into()),
            keys => Ok(keys),
        }
    }
}

/// A set may also hold keys for encryption, or of other kinds.
fn usable(entry: &Value) -> Option<Key> {
    let (algorithm, name) = match (entry["kty"].as_str()?, entry["crv"].as_str()) {
        ("RSA", _) => (Algorithm::RS256, "RS256"),
        ("EC", Some("P-256")) => (Algorithm::ES256, "ES256"),
        ("OKP", Some("Ed25519")) => (Algorithm::EdDSA, "EdDSA"),
        _ => return None,
    };
    let allows = |member: &str, wanted: &str| entry.get(member).is_none_or(|value| value == wanted);
    let key = DecodingKey::from_jwk(&Jwk::deserialize(entry).ok()?).ok()?;
    (allows("use", "sig") && allows("alg", name)).then(|| Key {
        id: entry["kid"].as_str().map(Into::into),
        algorithm,
        key,
    })
}
