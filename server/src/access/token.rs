//! JWTs: checking their signatures and claims, and minting them.

use std::time::{Duration, SystemTime};

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors::ErrorKind};
use serde::Deserialize;
use serde_json::Value;

use super::Denial;
use crate::{
    config::{Config, ConfigError, GrantTable},
    model::Grant,
};

/// A token fresh from a machine whose clock is ahead is accepted. Expiry gets no such allowance.
const NOT_BEFORE_LEEWAY: u64 = 60;
const FAR_FUTURE: Duration = Duration::from_secs(100 * 366 * 86_400);

#[derive(Debug)]
pub(super) struct Token {
    /// Seconds since 1970.
    expires_at: f64,
    pub grants: Vec<Grant>,
    pub claims: Value,
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Token {
    pub fn expires_in(&self) -> Duration {
        let seconds = self.expires_at - since_1970().as_secs_f64();
        Duration::from_secs_f64(seconds.clamp(0.0, FAR_FUTURE.as_secs_f64()))
    }
}

/// Signs with the first secret.
pub fn mint(config: &Config, grants: &[Grant], ttl: Duration) -> Result<String, ConfigError> {
    let missing =
        || ConfigError("a token needs the server's secret: set --jwt-secret or TAILWATER_JWT_SECRET".into());
    let secret = config.jwt_secret.first().ok_or_else(missing)?;
    let expires = (since_1970() + ttl).as_secs_f64().ceil() as u64;
    let mut claims = serde_json::json!({ "exp": expires, "grants": grants });
    for (name, value) in [("iss", &config.jwt_issuer), ("aud", &config.jwt_audience)] {
        value.iter().for_each(|value| claims[name] = value.as_str().into());
    }
    EncodingKey::from_secret(secret.0.as_bytes())
        .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &key))
        .map_err(|error| ConfigError(format!("the JWT secret cannot be used: {error}")))
}

pub(super) struct Verifier {
    /// Takes the algorithms that use a secret.
    validation: Validation,
    grants: Vec<GrantTable>,
}

impl Verifier {
    pub fn new(config: &Config) -> Self {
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
        Self { validation, grants: config.access.grants.clone() }
    }

    /// A token signed with a secret. If it lists grants, it gets no others.
    pub fn own(&self, text: &str, secrets: &[DecodingKey]) -> Result<Token, Denial> {
        let unsigned = "the credential is neither a service key nor a token signed with a known secret";
        let claims = decode(text, secrets, &self.validation, unsigned)?;
        let grants = claims.get("grants").map(Vec::deserialize).transpose().map_err(|_| {
            Denial::BadCredential(r#"the token's grants must be like [{"stream":"a/**","allow":["read"]}]"#)
        })?;
        self.token(claims, grants)
    }

    /// Its own `grants` are ignored: some providers let users, or other applications, add claims.
    pub fn of_provider(
        &self,
        text: &str,
        algorithm: Algorithm,
        keys: &[DecodingKey],
    ) -> Result<Token, Denial> {
        let mut validation = self.validation.clone();
        validation.algorithms = vec![algorithm];
        self.token(
            decode(
                text,
                keys,
                &validation,
                "the token's signature does not fit the identity provider's key",
            )?,
            None,
        )
    }

    fn token(&self, claims: Value, grants: Option<Vec<Grant>>) -> Result<Token, Denial> {
        let fill = |table: &GrantTable| {
            Some(Grant { stream: table.stream.fill(&claims)?, allow: table.allow.clone() })
        };
        let grants = grants.unwrap_or_else(|| self.grants.iter().filter_map(fill).collect());
        let token = Token { expires_at: claims["exp"].as_f64().unwrap_or(0.0), grants, claims };
        if token.expires_in().is_zero() { Err(Denial::EXPIRED) } else { Ok(token) }
    }
}

/// The claims, if one of the keys has signed them. The reasons are fixed texts, so that no part of a token is echoed.
fn decode(
    text: &str,
    keys: &[DecodingKey],
    validation: &Validation,
    unsigned: &'static str,
) -> Result<Value, Denial> {
    let mut attempts = keys.iter().map(|key| jsonwebtoken::decode(text, key, validation));
    let signed =
        attempts.find(|result| !matches!(result, Err(e) if *e.kind() == ErrorKind::InvalidSignature));
    let error = match signed.ok_or(Denial::BadCredential(unsigned))? {
        Ok(data) => return Ok(data.claims),
        Err(error) => error,
    };
    Err(Denial::BadCredential(match error.kind() {
        ErrorKind::MissingRequiredClaim(claim) if claim == "exp" => "the token has no expiry (exp)",
        ErrorKind::MissingRequiredClaim(claim) if claim == "iss" => "the token has no issuer (iss)",
        ErrorKind::MissingRequiredClaim(_) => "the token has no audience (aud); have its issuer add one",
        ErrorKind::InvalidIssuer => "the token's issuer (iss) is not exactly this server's --jwt-issuer",
        ErrorKind::InvalidAudience => {
            "the token's audience (aud) does not include this server's --jwt-audience"
        }
        ErrorKind::ImmatureSignature => "the token is not valid yet (nbf)",
        ErrorKind::InvalidClaimFormat(_) | ErrorKind::Json(_) => {
            "the token's claims are not a JSON object with numbers for exp and nbf"
        }
        _ => unsigned,
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Glob, Permission, testing::seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_token_keeps_its_grants_and_any_change_voids_it(
            stream in "([a\"é]{1,3}|[*]{1,2})(/b)?",
            allow in prop::sample::subsequence(vec![Permission::Read, Permission::Append, Permission::Admin], 0..=3),
            at: prop::sample::Index,
            other in "[A-Za-z0-9._=é-]{0,2}",
        ) {
            let config = Config::from_toml("jwt_secret = ['new', 'old']", "").unwrap();
            let secrets = [b"old", b"new"].map(|secret| DecodingKey::from_secret(secret).unwrap());
            let verify = |text| Verifier::new(&config).own(text, &secrets);
            let grant = Grant { stream: Glob::new(&stream).unwrap(), allow };
            let text = mint(&config, std::slice::from_ref(&grant), Duration::from_secs(3600)).unwrap();
            let found = verify(&text).unwrap().grants;
            prop_assert!(found.len() == 1 && found[0].stream == grant.stream && found[0].allow == grant.allow);

            let (mut changed, at) = (text.clone(), at.index(text.len()));
            changed.replace_range(at..=at, &other);
            prop_assert_eq!(verify(&changed).is_ok(), changed == text);
        }
    }
}
