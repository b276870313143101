//! What a node checks and does in the database before it serves.

use std::time::Duration;

use sqlx::{Connection, PgConnection, PgTransaction};
use tokio::time::{Instant, sleep, timeout_at};

use super::connect::Connector;
use crate::store::{OpenError, StoreError, schema::Schema};

/// The key of the advisory lock that nodes migrate under: "tailwate" in ASCII.
const MIGRATION_LOCK: i64 = 0x7461_696C_7761_7465;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) async fn prepare(connector: &Connector, wait: Duration) -> Result<(), OpenError> {
    let mut connection = first_connection(connector, wait).await?;
    let prepared = async {
        match migrate(&mut connection).await? {
            (_, true) => Err(OpenError(
                "`tailwater copy` has not finished; run it again, or give it up with DROP SCHEMA tailwater CASCADE".into(),
            )),
            (transaction, false) => Ok(transaction.commit().await?),
        }
    };
    let prepared = prepared.await;
    connection.close().await.ok();
    prepared.map_err(|error| error.within(format_args!("cannot use {}", connector.target.describe())))
}

/// Waits out a failover or a lack of slots. Any other failure is likely a mistake in the URL.
pub(super) async fn first_connection(
    connector: &Connector,
    wait: Duration,
) -> Result<PgConnection, OpenError> {
    let deadline = Instant::now() + wait;
    loop {
        match timeout_at(deadline, connector.connect()).await.unwrap_or_else(|_| Err(StoreError::timed_out()))
        {
            Ok(session) => return Ok(session.connection),
            Err(StoreError::ReadOnly(_) | StoreError::NoSlots(_))
                if Instant::now() + 3 * RETRY_PAUSE < deadline =>
            {
                sleep(RETRY_PAUSE).await;
            }
            Err(error) => {
                return Err(OpenError(format!(
                    "cannot connect to {}: {}",
                    connector.target.describe(),
                    error.cause()
                )));
            }
        }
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

/// All in one transaction, which also keeps it on one of a pooler's connections. Returns that for the caller to commit,
/// and whether the schema holds an unfinished copy.
pub(super) async fn migrate(connection: &mut PgConnection) -> Result<(PgTransaction<'_>, bool), OpenError> {
    let schema = Schema::new(tailwater_migrations::POSTGRES, "tailwater.migrations");
    let mut transaction =
        connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 0").await?;
    check_server(&mut transaction).await?;
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(MIGRATION_LOCK).execute(&mut *transaction).await?;
    let (has_schema, has_record, is_unfinished_copy): (bool, bool, bool) = sqlx::query_as(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tailwater'),
                EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tailwater' AND tablename = 'migrations'),
                EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tailwater' AND tablename = 'unfinished_copy')",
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
    Ok((transaction, is_unfinished_copy))
}
