//! Connections: their options, the checks at start, and the pool that reads use.

use std::{
    ops::{Deref, DerefMut},
    sync::atomic::AtomicBool,
    time::{Duration, Instant},
};

use sqlx::{
    ConnectOptions, Connection, PgConnection, PgPool,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::store::{OpenError, Result, schema::Schema};

/// Every statement here is a lookup by key. Left to choose, PostgreSQL scans a table while it is small,
/// and keeps that plan after the table has grown.
const SESSION: [(&str, &str); 7] = [
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("plan_cache_mode", "force_generic_plan"),
    ("max_parallel_workers_per_gather", "0"),
    ("jit", "off"),
];

/// Also caps how long the pool backs off, and so how soon it notices that an outage is over.
const POOL_WAIT: Duration = Duration::from_secs(2);

/// The key of the advisory lock that nodes migrate under: "tailwate" in ASCII.
const MIGRATION_LOCK: i64 = 0x7461_696C_7761_7465;

#[derive(Clone)]
pub struct Settings {
    pub url: String,
    /// A direct connection for LISTEN, where `url` leads to a transaction pooler.
    pub listen_url: Option<String>,
    pub pool_size: u32,
    pub connect_timeout: Duration,
}

pub(super) struct Database {
    pub options: PgConnectOptions,
    /// `None` behind a pooler, where LISTEN would stay on connections that are handed to other clients.
    pub listen_options: Option<PgConnectOptions>,
    pub pool: PgPool,
    /// Set when another transaction has kept this node from something, so that the holder is looked at.
    pub was_blocked: AtomicBool,
}

impl Database {
    pub async fn open(settings: &Settings) -> Result<Self, OpenError> {
        let plain = parse(&settings.url, "the database URL")?;
        let direct =
            settings.listen_url.as_ref().map(|url| parse(url, "the database URL for LISTEN")).transpose()?;
        let place = describe(&plain);
        let (options, mut connection, is_pooled) =
            tokio::time::timeout(settings.connect_timeout, first_connection(plain.clone()))
                .await
                .unwrap_or_else(|_| Err(OpenError("it did not answer in time".into())))
                .map_err(|error| error.within(format_args!("cannot connect to {place}")))?;
        let prepared = async {
            check_server(&mut connection).await?;
            migrate(&mut connection).await
        };
        prepared.await.map_err(|error| error.within(format_args!("cannot use {place}")))?;
        connection.close().await.ok();

        let pool = PgPoolOptions::new()
            .max_connections(settings.pool_size)
            .acquire_timeout(POOL_WAIT)
            // Saves a round trip. A dead connection fails its statement, which is then repeated.
            .test_before_acquire(false)
            .connect_lazy_with(options.clone());
        let listen_options = direct.or((!is_pooled).then_some(plain));
        Ok(Self { options, listen_options, pool, was_blocked: AtomicBool::new(false) })
    }

    pub fn describe(&self) -> String {
        describe(&self.options)
    }

    pub async fn checkout(&self) -> Result<Checkout> {
        Ok(Checkout { connection: Some(self.pool.acquire().await?), since: Instant::now() })
    }
}

fn parse(url: &str, what: &str) -> Result<PgConnectOptions, OpenError> {
    if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
        return Err(OpenError(format!("{what} must start with postgres:// or postgresql://")));
    }
    // Cut short by a raw / ? or #, a password would be taken for a host, port or name, and be shown.
    // Past the host, only the value of a parameter has reason to hold an @.
    let rest = url.split_once("://").map_or("", |(_, rest)| rest);
    let past_host = rest.find(['/', '?', '#']).map_or("", |at| &rest[at..]);
    let (path, query) = past_host.split_once('?').unwrap_or((past_host, ""));
    if path.contains('@') || query.split('=').next().is_some_and(|name| name.contains('@')) {
        return Err(OpenError(format!("{what} has a / ? or # in its user or password: percent-encode it")));
    }
    let options: PgConnectOptions =
        url.parse().map_err(|error| OpenError::from(error).within(format_args!("{what} is not valid")))?;
    // Poolers refuse extra_float_digits, and no float is ever sent.
    Ok(options.application_name("tailwater").extra_float_digits(None).disable_statement_logging())
}

fn describe(options: &PgConnectOptions) -> String {
    let database = options.get_database().unwrap_or(options.get_username());
    let socket = options.get_socket().map(|socket| socket.display().to_string());
    format!(
        "PostgreSQL at {}:{}/{database}",
        socket.as_deref().unwrap_or(options.get_host()),
        options.get_port()
    )
}

/// The settings go in the start-up message, not in SET, which a pooler would leak to other clients.
/// Also returns whether a pooler refused them.
async fn first_connection(
    plain: PgConnectOptions,
) -> Result<(PgConnectOptions, PgConnection, bool), OpenError> {
    let tuned = plain.clone().options(SESSION);
    match tuned.connect().await {
        Ok(connection) => Ok((tuned, connection, false)),
        Err(sqlx::Error::Database(error)) if matches!(error.code().as_deref(), Some("08P01" | "0A000")) => {
            let connection = plain.connect().await?;
            tracing::warn!(
                cause = error.message(),
                "the pooler refuses planner settings; set them on the role"
            );
            Ok((plain, connection, true))
        }
        Err(error) => Err(error.into()),
    }
}

async fn check_server(connection: &mut PgConnection) -> Result<(), OpenError> {
    let (version, encoding): (i32, String) = sqlx::query_as(
        "SELECT current_setting('server_version_num')::int, current_setting('server_encoding')",
    )
    .fetch_one(connection)
    .await?;
    if version < 150_000 {
        Err(OpenError(format!("it is version {}, and 15 or later is needed", version / 10_000)))
    } else if encoding != "UTF8" && encoding != "SQL_ASCII" {
        Err(OpenError(format!("its encoding is {encoding}, and stream paths need UTF8")))
    } else {
        Ok(())
    }
}

async fn migrate(connection: &mut PgConnection) -> Result<(), OpenError> {
    let schema = Schema::new(tailwater_migrations::POSTGRES, "tailwater.migrations");
    let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(MIGRATION_LOCK).execute(&mut *transaction).await?;
    let (has_schema, has_record): (bool, bool) = sqlx::query_as(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tailwater'),
                EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tailwater' AND tablename = 'migrations')",
    )
    .fetch_one(&mut *transaction)
    .await?;
    if !(has_record && schema.is_current(&mut *transaction).await?) {
        let migrated = async {
            // IF NOT EXISTS would still demand the right to create schemas.
            if !has_schema {
                sqlx::query("CREATE SCHEMA tailwater").execute(&mut *transaction).await?;
            }
            schema.migrate(&mut *transaction).await
        };
        let advice = "the schema must be brought up to date (`tailwater migrate` does that as another role)";
        migrated.await.map_err(|error| error.within(advice))?;
    }
    Ok(transaction.commit().await?)
}

/// A connection of the pool.
pub(super) struct Checkout {
    /// `None` only while dropping.
    connection: Option<PoolConnection<sqlx::Postgres>>,
    since: Instant,
}

impl Deref for Checkout {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.connection.as_ref().expect("taken only in drop")
    }
}

impl DerefMut for Checkout {
    fn deref_mut(&mut self) -> &mut PgConnection {
        self.connection.as_mut().expect("taken only in drop")
    }
}

impl Drop for Checkout {
    /// The pool waits without limit for a returned connection to answer, so one whose peer has silently
    /// vanished would keep its place for good. One that was slow is closed instead.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take_if(|_| self.since.elapsed() > POOL_WAIT / 2) {
            drop(connection.detach());
        }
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
        fn a_url_never_shows_its_password(start in "[a1]{0,2}[/?#@:%=&]{0,2}", end in "[/?#@:%=&]?[a1]?") {
            let shown = match parse(&format!("postgres://user:{start}hunter2{end}@host/db"), "the URL") {
                Ok(options) => describe(&options),
                Err(error) => error.to_string(),
            };
            prop_assert!(!shown.contains("hunter2"), "{}", shown);
        }
    }
}
