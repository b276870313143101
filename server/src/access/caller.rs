//! A caller who has been identified, and the reasons for which one is turned away.

use std::time::Duration;

use super::{limits::Allowance, token::Token};
use crate::model::{Glob, Grant, Permission, StreamPath};

/// No message holds any part of a credential.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("this needs a credential: send Authorization: Bearer with a key or a token")]
    NoCredential,
    #[error("{0}")]
    BadCredential(&'static str),
    #[error("the token's key is not known here, and the identity provider cannot be asked for it; try again")]
    ProviderAway,
    #[error("the token has no `{}` grant for this", .0.as_str())]
    NoGrant(Permission),
    /// With when to try again.
    #[error("this credential has {0}")]
    RateLimited(&'static str, Duration),
}

impl Denial {
    pub const EXPIRED: Self = Self::BadCredential("the token has expired");
}

#[derive(Debug)]
pub(super) enum Role {
    /// Holds a service key, or the server asks for no credential.
    Trusted,
    Bearer(Token),
    Anonymous,
}

pub struct Caller {
    pub(super) role: Role,
    pub allowance: Allowance,
}

impl Caller {
    pub fn is_anonymous(&self) -> bool {
        matches!(self.role, Role::Anonymous)
    }

    /// None for a caller without a token, who may do everything or nothing.
    pub fn grants(&self) -> &[Grant] {
        if let Role::Bearer(token) = &self.role { &token.grants } else { &[] }
    }

    /// Depends on the path alone, so a refusal says nothing about whether the stream exists.
    pub fn check(&self, permission: Permission, path: &StreamPath) -> Result<(), Denial> {
        self.check_grants(permission, |grant| grant.stream.matches(path.as_str()))
    }

    /// A token needs one grant that covers the whole pattern.
    pub fn check_all(&self, permission: Permission, pattern: &Glob) -> Result<(), Denial> {
        self.check_grants(permission, |grant| grant.stream.covers(pattern))
    }

    /// For what is not about one stream: a token needs the grant on `**`.
    pub fn check_everywhere(&self, permission: Permission) -> Result<(), Denial> {
        self.check_grants(permission, |grant| grant.stream.matches_everything())
    }

    pub fn check_anywhere(&self, permission: Permission) -> Result<(), Denial> {
        self.check_grants(permission, |_| true)
    }

    fn check_grants(&self, permission: Permission, covers: impl Fn(&Grant) -> bool) -> Result<(), Denial> {
        match &self.role {
            Role::Trusted => Ok(()),
            Role::Anonymous => Err(Denial::NoCredential),
            Role::Bearer(token) => {
                let granted =
                    token.grants.iter().any(|grant| grant.allow.contains(&permission) && covers(grant));
                granted.then_some(()).ok_or(Denial::NoGrant(permission))
            }
        }
    }

    pub fn expires_in(&self) -> Option<Duration> {
        if let Role::Bearer(token) = &self.role { Some(token.expires_in()) } else { None }
    }
}
