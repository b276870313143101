//! The keys, secrets and identity provider that a node believes. A reload replaces them all at once.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use jsonwebtoken::{Algorithm, DecodingKey};

use super::{Denial, caller::Role, provider::Provider, token::Verifier};
use crate::config::{Config, ConfigError};

/// RFC 7518 asks for this much in an HS256 key.
const STRONG_SECRET_BYTES: usize = 32;

pub(super) struct Credentials {
    /// Digests, so that the time a comparison takes says nothing about a key.
    keys: Vec<Vec<u8>>,
    secrets: Vec<DecodingKey>,
    provider: Option<Arc<Provider>>,
    verifier: Verifier,
}

impl Credentials {
    /// `None` if `config` names none. The provider's keys are taken over from `before`, since it may be away.
    pub fn new(config: &Config, before: Option<&Self>) -> Result<Option<Self>, ConfigError> {
        let takes_tokens = config.jwks_url.is_some() || !config.jwt_secret.is_empty();
        let (has_issuer, has_audience) = (config.jwt_issuer.is_some(), config.jwt_audience.is_some());
        let mistakes = [
            (
                config.jwks_url.is_some() && !(has_issuer && has_audience),
                "--jwks-url needs --jwt-issuer and --jwt-audience, or tokens meant for other services would pass",
            ),
            (
                !takes_tokens && (has_issuer || has_audience),
                "--jwt-issuer and --jwt-audience need a --jwt-secret or a --jwks-url",
            ),
            (
                !takes_tokens && !config.access.grants.is_empty(),
                "[[access.grants]] are for tokens, so they need a --jwks-url or a --jwt-secret",
            ),
        ];
        if let Some((_, message)) = mistakes.into_iter().find(|(is_made, _)| *is_made) {
            return Err(ConfigError(message.into()));
        }
        if config.jwt_secret.iter().any(|secret| secret.0.len() < STRONG_SECRET_BYTES) {
            tracing::warn!("a JWT secret is shorter than 32 bytes, so it could be guessed from a token");
        }
        if config.jwks_url.is_some() && config.access.grants.is_empty() {
            tracing::warn!(
                "the identity provider's tokens can do nothing until the file has [[access.grants]]"
            );
        }

        let keys = Vec::from_iter(config.api_keys()?.iter().map(|key| fingerprint(key)));
        let secrets = config.jwt_secret.iter().map(|secret| DecodingKey::from_secret(secret.0.as_bytes()));
        let secrets = secrets.collect::<Result<_, _>>();
        let secrets =
            secrets.map_err(|error| ConfigError(format!("a JWT secret cannot be used: {error}")))?;
        let known = before.and_then(|before| before.provider.as_deref());
        let provider = config.jwks_url.as_ref().map(|url| Arc::new(Provider::new(url, known)));
        Ok((takes_tokens || !keys.is_empty()).then(|| Self {
            keys,
            secrets,
            provider,
            verifier: Verifier::new(config),
        }))
    }

    pub async fn verify(&self, credential: &str) -> Result<Role, Denial> {
        if self.keys.contains(&fingerprint(credential)) {
            return Ok(Role::Trusted);
        }
        let header = jsonwebtoken::decode_header(credential)
            .map_err(|_| Denial::BadCredential("the credential is neither a service key nor a signed JWT"))?;
        let token = match (header.alg, &self.provider) {
            (Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512, _) if self.secrets.is_empty() => {
                Err(Denial::BadCredential(
                    "the token is signed with a shared secret, and this server has no --jwt-secret",
                ))
            }
            (Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512, _) => {
                self.verifier.own(credential, &self.secrets)
            }
            (Algorithm::RS256 | Algorithm::ES256 | Algorithm::EdDSA, Some(provider)) => {
                let keys = Box::pin(provider.keys_for(header.kid.as_deref(), header.alg)).await?;
                self.verifier.of_provider(credential, header.alg, &keys)
            }
            (Algorithm::RS256 | Algorithm::ES256 | Algorithm::EdDSA, None) => Err(Denial::BadCredential(
                "the token is signed with an identity provider's key, and this server has no --jwks-url",
            )),
            _ => Err(Denial::BadCredential(
                "the token's algorithm (alg) is not one of RS256, ES256, EdDSA, HS256, HS384 and HS512",
            )),
        };
        token.map(Role::Bearer)
    }

    pub fn refresh_if_due(&self) {
        self.provider.iter().for_each(Provider::refresh_if_due);
    }
}

fn fingerprint(key: &str) -> Vec<u8> {
    digest(&SHA256, key.as_bytes()).as_ref().to_vec()
}
