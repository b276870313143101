//! Who a caller is, and what it may do.

mod origins;
mod token;

use std::{hash::BuildHasher, num::NonZeroU32, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use governor::{DefaultKeyedRateLimiter, Quota, clock::Clock};
pub use origins::Origins;
pub use token::{Grant, Permission, Token, Tokens};

use crate::{
    config::{Config, ConfigError},
    model::StreamPath,
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("this needs a credential: send Authorization: Bearer with a key or a token")]
    NoCredential,
    #[error("{0}")]
    BadCredential(&'static str),
    #[error("the token has no `{}` grant for this", .0.as_str())]
    NoGrant(Permission),
    #[error("this credential has made too many requests")]
    RateLimited(Duration),
}

impl Denial {
    pub const EXPIRED: Self = Self::BadCredential("the token has expired");
}

#[derive(Debug)]
pub enum Caller {
    /// Holds a service key, or the server asks for no credential.
    Trusted,
    Bearer(Token),
    Anonymous,
}

impl Caller {
    /// Depends on the path alone, so a refusal says nothing about whether the stream exists.
    pub fn check(&self, permission: Permission, path: &StreamPath) -> Result<(), Denial> {
        self.check_grants(permission, |grant| grant.stream.matches(path.as_str()))
    }

    /// For what is not about one stream: a token needs the grant on `**`.
    pub fn check_everywhere(&self, permission: Permission) -> Result<(), Denial> {
        self.check_grants(permission, |grant| grant.stream.matches_everything())
    }

    pub fn check_grants(
        &self,
        permission: Permission,
        covers: impl Fn(&Grant) -> bool,
    ) -> Result<(), Denial> {
        match self {
            Self::Trusted => Ok(()),
            Self::Anonymous => Err(Denial::NoCredential),
            Self::Bearer(token) => {
                let granted =
                    token.grants.iter().any(|grant| grant.allow.contains(&permission) && covers(grant));
                granted.then_some(()).ok_or(Denial::NoGrant(permission))
            }
        }
    }

    pub fn expires_in(&self) -> Option<Duration> {
        if let Self::Bearer(token) = self { Some(token.expires_in()) } else { None }
    }
}

pub struct Access {
    /// Digests, so that the time a comparison takes says nothing about a key.
    keys: Vec<Vec<u8>>,
    tokens: Option<Tokens>,
    pub origins: Origins,
    limiter: Option<DefaultKeyedRateLimiter<u64>>,
    hasher: std::hash::RandomState,
}

impl Access {
    /// Refuses settings that would leave a server open beyond loopback by accident. May read the key file.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let keys: Vec<_> = config.api_keys()?.iter().map(|key| fingerprint(key)).collect();
        let tokens = Tokens::new(config)?;
        let is_open = keys.is_empty() && tokens.is_none();
        if !is_open && config.allow_anonymous {
            return Err(ConfigError(
                "--allow-anonymous contradicts --api-key and --jwt-secret; keep one".into(),
            ));
        }
        if tokens.is_none() && config.jwt_issuer.as_ref().or(config.jwt_audience.as_ref()).is_some() {
            return Err(ConfigError("--jwt-issuer and --jwt-audience need a --jwt-secret".into()));
        }
        if is_open && !config.allow_anonymous && !config.listen.ip().to_canonical().is_loopback() {
            return Err(ConfigError(format!(
                "{} is not a loopback address, so it needs credentials: set --api-key or --jwt-secret, \
                 or --allow-anonymous if a gateway does the checking",
                config.listen
            )));
        }
        let rate = NonZeroU32::new(config.limits.requests_per_second as u32);
        Ok(Self {
            keys,
            tokens,
            origins: Origins::new(config, is_open),
            limiter: rate.map(|rate| DefaultKeyedRateLimiter::keyed(Quota::per_second(rate))),
            hasher: Default::default(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.keys.is_empty() && self.tokens.is_none()
    }

    /// Also counts the request toward the credential's rate. Callers without one share a single rate.
    pub fn identify(&self, credential: Option<&str>) -> Result<Caller, Denial> {
        let credential = credential.filter(|_| !self.is_open());
        let caller = match (credential, &self.tokens) {
            (None, _) if self.is_open() => Caller::Trusted,
            (None, _) => Caller::Anonymous,
            (Some(key), _) if self.keys.contains(&fingerprint(key)) => Caller::Trusted,
            (Some(token), Some(tokens)) => Caller::Bearer(tokens.verify(token)?),
            (Some(_), None) => {
                return Err(Denial::BadCredential("the credential is not one of the service keys"));
            }
        };
        if let Some(limiter) = &self.limiter {
            let wait = |until: governor::NotUntil<_>| {
                Denial::RateLimited(until.wait_time_from(limiter.clock().now()))
            };
            limiter.check_key(&self.hasher.hash_one(credential)).map_err(wait)?;
        }
        Ok(caller)
    }

    /// Forgets the rates of credentials that have gone quiet.
    pub fn tidy(&self) {
        if let Some(limiter) = &self.limiter {
            limiter.retain_recent();
            limiter.shrink_to_fit();
        }
    }
}

fn fingerprint(key: &str) -> Vec<u8> {
    digest(&SHA256, key.as_bytes()).as_ref().to_vec()
}
