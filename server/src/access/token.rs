//! JWTs, signed with a shared secret, that grant permissions on patterns of streams.

use std::time::{Duration, SystemTime};

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use serde::{Deserialize, Serialize};

use super::Denial;
use crate::{
    config::{Config, ConfigError},
    model::Glob,
};

/// RFC 7518 asks for this much in an HS256 key.
const STRONG_SECRET_BYTES: usize = 32;
/// A token fresh from a machine whose clock is ahead is accepted. Expiry gets no such allowance.
const NOT_BEFORE_LEEWAY: u64 = 60;
const FAR_FUTURE: Duration = Duration::from_secs(100 * 366 * 86_400);

/// None implies another, except that an append may also close.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    Read,
    Append,
    Close,
    Create,
    Delete,
    Admin,
}

impl Permission {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Append => "append",
            Self::Close => "close",
            Self::Create => "create",
            Self::Delete => "delete",
            Self::Admin => "admin",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grant {
    pub stream: Glob,
    pub allow: Vec<Permission>,
}

#[derive(Debug, Deserialize)]
pub struct Token {
    /// Seconds since 1970.
    exp: f64,
    #[serde(default)]
    pub grants: Vec<Grant>,
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Token {
    pub fn expires_in(&self) -> Duration {
        Duration::from_secs_f64((self.exp - since_1970().as_secs_f64()).clamp(0.0, FAR_FUTURE.as_secs_f64()))
    }
}

pub struct Tokens {
    signing: EncodingKey,
    verifying: Vec<DecodingKey>,
    validation: Validation,
    issuer: Option<String>,
    audience: Option<String>,
}

impl Tokens {
    /// `None` without a secret.
    pub fn new(config: &Config) -> Result<Option<Self>, ConfigError> {
        let secrets = || config.jwt_secret.iter().map(|secret| secret.0.as_bytes());
        let Some(newest) = secrets().next() else { return Ok(None) };
        let unusable = |error| ConfigError(format!("a JWT secret cannot be used: {error}"));
        let signing = EncodingKey::from_secret(newest).map_err(unusable)?;
        if secrets().any(|secret| secret.len() < STRONG_SECRET_BYTES) {
            tracing::warn!("a JWT secret is shorter than 32 bytes, so it could be guessed from a token");
        }
        let mut validation = Validation::new(Algorithm::HS256);
        validation.algorithms.extend([Algorithm::HS384, Algorithm::HS512]);
        (validation.validate_exp, validation.validate_nbf, validation.leeway) =
            (false, true, NOT_BEFORE_LEEWAY);
        if let Some(issuer) = &config.jwt_issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        validation.validate_aud = config.jwt_audience.is_some();
        if let Some(audience) = &config.jwt_audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        let verifying =
            secrets().map(DecodingKey::from_secret).collect::<Result<_, _>>().map_err(unusable)?;
        Ok(Some(Self {
            signing,
            verifying,
            validation,
            issuer: config.jwt_issuer.clone(),
            audience: config.jwt_audience.clone(),
        }))
    }

    /// Signs with the first secret.
    pub fn mint(&self, grants: &[Grant], ttl: Duration) -> jsonwebtoken::errors::Result<String> {
        let expires = (since_1970() + ttl).as_secs_f64().ceil() as u64;
        let mut claims = serde_json::json!({ "exp": expires, "grants": grants });
        for (name, value) in [("iss", &self.issuer), ("aud", &self.audience)] {
            value.iter().for_each(|value| claims[name] = value.as_str().into());
        }
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing)
    }

    /// The reasons are fixed texts, so that no part of a credential is ever echoed.
    pub(super) fn verify(&self, text: &str) -> Result<Token, Denial> {
        let mut attempts = self.verifying.iter().map(|key| jsonwebtoken::decode(text, key, &self.validation));
        let signed =
            attempts.find(|result| !matches!(result, Err(e) if *e.kind() == ErrorKind::InvalidSignature));
        let unknown = "the credential is neither a service key nor a token signed with a known secret";
        let claims: serde_json::Value = match signed.ok_or(Denial::BadCredential(unknown))? {
            Ok(data) => data.claims,
            Err(error) => {
                return Err(Denial::BadCredential(match error.kind() {
                    ErrorKind::MissingRequiredClaim(claim) if claim == "exp" => {
                        "the token has no expiry (exp)"
                    }
                    ErrorKind::MissingRequiredClaim(_)
                    | ErrorKind::InvalidIssuer
                    | ErrorKind::InvalidAudience => {
                        "the token's issuer (iss) or audience (aud) is not the one that this server asks for"
                    }
                    ErrorKind::ImmatureSignature => "the token is not valid yet (nbf)",
                    _ => unknown,
                }));
            }
        };
        let token = Token::deserialize(claims).map_err(|_| {
            Denial::BadCredential(
                r#"the token's claims must be like {"exp":1,"grants":[{"stream":"a/**","allow":["read"]}]}"#,
            )
        })?;
        if token.expires_in().is_zero() { Err(Denial::EXPIRED) } else { Ok(token) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_token_keeps_its_grants_and_any_change_voids_it(
            stream in "([a\"é]{1,3}|[*]{1,2})(/b)?",
            allow in prop::sample::subsequence(vec![Permission::Read, Permission::Append, Permission::Admin], 0..=3),
            at: prop::sample::Index,
            other in "[A-Za-z0-9._=é-]{0,2}",
        ) {
            let tokens = Tokens::new(&Config::from_toml("jwt_secret = ['new', 'old']", "").unwrap()).unwrap().unwrap();
            let grant = Grant { stream: Glob::new(&stream).unwrap(), allow };
            let text = tokens.mint(std::slice::from_ref(&grant), Duration::from_secs(3600)).unwrap();
            let found = tokens.verify(&text).unwrap().grants;
            prop_assert!(found.len() == 1 && found[0].stream == grant.stream && found[0].allow == grant.allow);

            let (mut changed, at) = (text.clone(), at.index(text.len()));
            changed.replace_range(at..=at, &other);
            prop_assert_eq!(tokens.verify(&changed).is_ok(), changed == text);
        }
    }
}
