//! Who a caller is, what it may do, and how much.

mod caller;
mod credentials;
mod limits;
mod origins;
mod provider;
mod token;

use std::sync::Arc;

pub use caller::{Caller, Denial};
use credentials::Credentials;
use limits::Limits;
pub use origins::Origins;
use parking_lot::RwLock;
pub use token::mint;

use crate::config::{Config, ConfigError};

pub struct Access {
    /// `None` if the server asks for no credential.
    credentials: Option<RwLock<Arc<Credentials>>>,
    pub origins: Origins,
    limits: Limits,
}

impl Access {
    /// Refuses settings that would leave a server open beyond loopback by accident. May read the key file.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let credentials = Credentials::new(config, None)?;
        let is_open = credentials.is_none();
        if !is_open && config.allow_anonymous {
            return Err(ConfigError(
                "--allow-anonymous contradicts --api-key, --jwt-secret and --jwks-url; keep one".into(),
            ));
        }
        if is_open && !config.allow_anonymous && !config.listen.ip().to_canonical().is_loopback() {
            return Err(ConfigError(format!(
                "{} is not a loopback address, so it needs credentials: set --api-key, --jwt-secret or --jwks-url, \
                 or --allow-anonymous if a gateway does the checking",
                config.listen
            )));
        }
        Ok(Self {
            credentials: credentials.map(|credentials| RwLock::new(Arc::new(credentials))),
            origins: Origins::new(config, is_open),
            limits: Limits::new(&config.limits),
        })
    }

    /// Takes the keys, secrets and grants of `config`. After an error the old ones stay. May read the key file.
    pub fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        match (&self.credentials, Credentials::new(config, self.credentials().as_deref())?) {
            (Some(old), Some(new)) => *old.write() = Arc::new(new),
            (None, None) => {}
            _ => {
                return Err(ConfigError("it takes a restart to begin or stop asking for credentials".into()));
            }
        }
        Ok(())
    }

    fn credentials(&self) -> Option<Arc<Credentials>> {
        Some(self.credentials.as_ref()?.read().clone())
    }

    pub fn is_open(&self) -> bool {
        self.credentials.is_none()
    }

    /// Also counts the request toward the caller's rate. Callers without a credential share one allowance.
    pub async fn identify(&self, credential: Option<&str>) -> Result<Caller, Denial> {
        let role = match (self.credentials(), credential) {
            (None, _) => caller::Role::Trusted,
            (Some(_), None) => caller::Role::Anonymous,
            (Some(credentials), Some(credential)) => credentials.verify(credential).await?,
        };
        let allowance = self.limits.count_request(&role, credential.filter(|_| !self.is_open()))?;
        Ok(Caller { role, allowance })
    }

    /// For a request whose credential is the token of a wake, which only its subscription can check.
    pub fn count_request_of_wake(&self, token: &str) -> Result<(), Denial> {
        self.limits.count_request(&caller::Role::Anonymous, Some(token)).map(drop)
    }

    /// To be called every second or so. Forgets callers that have gone quiet, and keeps the provider's keys fresh.
    pub fn tidy(&self) {
        self.limits.forget_idle();
        self.credentials().inspect(|credentials| credentials.refresh_if_due());
    }
}
