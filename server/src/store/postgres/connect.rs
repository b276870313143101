//! Opens connections to the primary, and finds out what stands in between.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use sqlx::{ConnectOptions, Connection, PgConnection, Row, postgres::PgConnectOptions};
use tokio::time::timeout;

use super::url::{Target, address};
use crate::store::{Result, StoreError};

/// Every statement here is a lookup by key. Left to choose, PostgreSQL scans a table while it is small,
/// and keeps that plan after the table has grown.
///
/// It can also scan a whole index, in place of looking keys up, when a table is joined with `=` and its statistics say that
/// it is empty. A queue's do, however many dead rows a held snapshot keeps there. So joins say `key = ANY (ARRAY[value])`.
pub(super) const SESSION: [(&str, &str); 8] = [
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("plan_cache_mode", "force_generic_plan"),
    ("max_parallel_workers_per_gather", "0"),
    ("jit", "off"),
    // A back end that waits for a lock does not notice that its client has gone, and would keep its slot.
    ("lock_timeout", "2s"),
];

/// Citus cannot make a generic plan for `INSERT ... SELECT`. It plans the shard's side of a statement afresh anyway.
pub(super) const PLANS_FOR_SHARDS: (&str, &str) = ("plan_cache_mode", "auto");

pub(super) struct Session {
    pub connection: PgConnection,
    /// Behind a pooler, each transaction may run on another connection to the server. So nothing is
    /// prepared under a name, and nothing is set but for one transaction.
    pub is_pooled: bool,
    /// When the server started, which tells it from any other.
    pub server: i64,
    /// How many more connections the server would take. Unknown behind a pooler.
    pub free_slots: Option<i64>,
}

pub(super) struct Connector {
    pub target: Target,
    /// What each connection has set.
    pub settings: [(&'static str, &'static str); SESSION.len()],
    /// The host to try first.
    first: AtomicUsize,
    is_pooled: AtomicBool,
    /// Why the last attempt failed, so that each cause is logged once.
    last_failure: Mutex<Option<String>>,
}

impl Connector {
    pub fn new(target: Target) -> Self {
        let is_pooled = AtomicBool::new(target.is_pooler);
        Self {
            target,
            settings: SESSION,
            first: AtomicUsize::new(0),
            is_pooled,
            last_failure: Mutex::new(None),
        }
    }

    pub fn for_shards(target: Target) -> Self {
        let settings = SESSION.map(|it| if it.0 == PLANS_FOR_SHARDS.0 { PLANS_FOR_SHARDS } else { it });
        Self { settings, ..Self::new(target) }
    }

    pub fn is_pooled(&self) -> bool {
        self.is_pooled.load(Relaxed)
    }

    /// For good: working as if behind a pooler is safe everywhere.
    pub fn found_pooler(&self) {
        if !self.is_pooled.swap(true, Relaxed) {
            tracing::info!("the database URL leads to a pooler, so statements are not kept prepared");
        }
    }

    /// Logs a failure unless the last one was the same, and the first success after one.
    pub fn report(&self, failure: Option<&StoreError>) {
        let failure = failure.map(|error| error.cause().to_owned());
        let mut last = self.last_failure.lock();
        match &failure {
            _ if failure == *last => return,
            Some(cause) => tracing::warn!(cause, "cannot use {}", self.target.describe()),
            None => tracing::info!("connected to {} again", self.target.describe()),
        }
        *last = failure;
    }

    pub fn is_failing(&self) -> bool {
        self.last_failure.lock().is_some()
    }

    /// Tries each host once.
    pub async fn connect(&self) -> Result<Session> {
        let (hosts, first) = (&self.target.hosts, self.first.load(Relaxed));
        let mut failures = Vec::new();
        for index in (first..first + hosts.len()).map(|index| index % hosts.len()) {
            // Beforehand, so that a caller who gives up on a silent host starts with the next one.
            self.first.store(index + 1, Relaxed);
            let connected = timeout(self.target.connect_timeout, self.connect_to(&hosts[index])).await;
            match connected.unwrap_or_else(|_| Err(StoreError::timed_out())) {
                Ok(session) => {
                    self.first.store(index, Relaxed);
                    return Ok(session);
                }
                Err(error) => failures.push((index, error)),
            }
        }
        Err(summarise(hosts, failures))
    }

    async fn connect_to(&self, host: &PgConnectOptions) -> Result<Session> {
        loop {
            let is_pooled = self.is_pooled();
            // Settings go in the start-up message, not in SET, which a pooler would leak to other clients.
            let options = match is_pooled {
                true => host.clone().statement_cache_capacity(0),
                false => host
                    .clone()
                    .options(self.settings)
                    .options([("default_transaction_isolation", "read committed")]),
            };
            let mut connection = match options.connect().await {
                Err(error) if !is_pooled && refuses_settings(&error) => {
                    self.found_pooler();
                    continue;
                }
                connected => connected?,
            };
            // Not prepared, since it is not yet known whether that is safe.
            let found = sqlx::raw_sql(include_str!("sql/inspect.sql")).fetch_one(&mut connection).await?;
            if found.try_get("is_read_only")? {
                connection.close().await.ok();
                return Err(StoreError::read_only(found.try_get("is_standby")?));
            }
            if is_pooled || found.try_get("is_direct")? {
                let free_slots = (!is_pooled).then_some(found.try_get("free_slots")?);
                return Ok(Session {
                    connection,
                    is_pooled,
                    server: found.try_get("started_at")?,
                    free_slots,
                });
            }
            connection.close().await.ok();
            self.found_pooler();
        }
    }
}

/// PgBouncer gives the same code when it is full or cannot reach the server, so the words count too.
fn refuses_settings(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| match error.code().as_deref() {
        Some("08P01") => error.message().contains("parameter"),
        code => code == Some("0A000"),
    })
}

/// One error for all hosts, of the kind that says most about what to do.
fn summarise(hosts: &[PgConnectOptions], mut failures: Vec<(usize, StoreError)>) -> StoreError {
    failures.sort_by_key(|(index, _)| *index);
    let describe = |(index, error): &(usize, StoreError)| match hosts.len() {
        1 => error.cause().to_owned(),
        _ => format!("{}: {}", address(&hosts[*index]), error.cause()),
    };
    let causes = failures.iter().map(describe).collect::<Vec<_>>().join("; ");
    if failures.iter().any(|(_, error)| matches!(error, StoreError::NoSlots(_))) {
        StoreError::NoSlots(causes)
    } else if failures.iter().any(|(_, error)| matches!(error, StoreError::ReadOnly(_))) {
        StoreError::ReadOnly(causes)
    } else {
        StoreError::Unavailable(causes)
    }
}
