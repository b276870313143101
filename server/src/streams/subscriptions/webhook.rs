//! Sends webhooks: only to addresses that the guard allows, with no proxy, no redirect and a bounded reply.

use std::{error::Error, net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use reqwest::{
    Client,
    dns::{Addrs, Name, Resolve, Resolving},
    header::CONTENT_TYPE,
    redirect::Policy,
};
use tokio::sync::OnceCell;
use url::Url;

use crate::{
    model::subscription::target,
    streams::{Budget, Permit},
};

const MAX_IN_FLIGHT: usize = 4096;
/// Leaves room for others when one receiver with many subscriptions is slow.
const MAX_IN_FLIGHT_PER_ORIGIN: usize = 256;
const MAX_REPLY_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub const NO_ANSWER: &str = "the receiver did not answer in time";

pub struct Courier {
    allow_loopback: bool,
    /// Made at the first delivery, since it reads the system's certificates.
    client: OnceCell<Client>,
    in_flight: Budget,
    by_origin: Arc<Mutex<HashMap<String, usize>>>,
}

/// The right to make one delivery, given back when dropped.
pub struct Slot {
    url: String,
    origin: String,
    by_origin: Arc<Mutex<HashMap<String, usize>>>,
    _permit: Permit,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut by_origin = self.by_origin.lock();
        match by_origin.get_mut(&self.origin) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = by_origin.remove(&self.origin),
        }
    }
}

/// The connection is made to the very addresses that were checked, so a name cannot change in between.
struct Guarded;

impl Resolve for Guarded {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let system = async {
                Ok(tokio::net::lookup_host((name.as_str(), 0)).await?.map(|found| found.ip()).collect())
            };
            let addresses = target::resolve(name.as_str(), system).await?;
            Ok(Box::new(addresses.into_iter().map(|address| SocketAddr::new(address, 0))) as Addrs)
        })
    }
}

impl Courier {
    pub fn new(allow_loopback: bool) -> Self {
        Self {
            allow_loopback,
            client: OnceCell::new(),
            in_flight: Budget::new(MAX_IN_FLIGHT),
            by_origin: Arc::default(),
        }
    }

    pub fn slot(&self, url: &str) -> Option<Slot> {
        let permit = self.in_flight.try_take(1)?;
        let origin = Url::parse(url).map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        let mut by_origin = self.by_origin.lock();
        let count = by_origin.entry(origin.clone()).or_default();
        if *count >= MAX_IN_FLIGHT_PER_ORIGIN {
            return None;
        }
        *count += 1;
        Some(Slot { url: url.into(), origin, by_origin: self.by_origin.clone(), _permit: permit })
    }

    /// Whether the receiver answered `{"done":true}`, or else why the delivery failed. The caller limits the wait.
    pub async fn post(&self, slot: &Slot, body: String, signature: String) -> Result<bool, String> {
        // This node's settings may be stricter than those under which the subscription was made.
        let url = target::check_url(&slot.url, self.allow_loopback)
            .map_err(|cause| format!("the URL is refused: {cause}"))?;
        let request = self.client().await?.post(url).header(CONTENT_TYPE, "application/json");
        let mut response =
            request.header("webhook-signature", signature).body(body).send().await.map_err(cause)?;
        if !response.status().is_success() {
            return Err(format!("the receiver answered {}", response.status()));
        }
        let mut reply = Vec::new();
        while let Some(bytes) = response.chunk().await.map_err(cause)? {
            if reply.len() + bytes.len() > MAX_REPLY_BYTES {
                return Err(format!("the receiver's reply is longer than {MAX_REPLY_BYTES} bytes"));
            }
            reply.extend_from_slice(&bytes);
        }
        Ok(serde_json::from_slice::<serde_json::Value>(&reply).is_ok_and(|reply| reply["done"] == true))
    }

    async fn client(&self) -> Result<&Client, String> {
        let build = || {
            let client = Client::builder()
                .no_gzip()
                .no_proxy()
                .redirect(Policy::none())
                .dns_resolver(Arc::new(Guarded));
            let client = client.user_agent(concat!("tailwater/", env!("CARGO_PKG_VERSION")));
            // Shorter than the five seconds after which Node.js closes a connection.
            client
                .connect_timeout(CONNECT_TIMEOUT)
                .pool_idle_timeout(Duration::from_secs(4))
                .build()
                .map_err(cause)
        };
        let built = || async { tokio::task::spawn_blocking(build).await.map_err(|error| error.to_string())? };
        self.client.get_or_try_init(built).await
    }
}

/// The innermost cause, and never the URL, which may hold a secret.
fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return NO_ANSWER.into();
    }
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    format!("the request failed: {}", chain.last().unwrap_or(&error))
}
