//! What a node checks and does in the database before it serves.

use std::{ops::Range, time::Duration};

use sqlx::{AssertSqlSafe, Connection, PgConnection, PgTransaction};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    connect::Connector,
    shards::{Placement, in_shard},
};
use crate::store::{OpenError, StoreError, schema::Schema};

/// The key of the advisory lock that nodes migrate under: "tailwate" in ASCII.
const MIGRATION_LOCK: i64 = 0x7461_696C_7761_7465;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Returns where the shards are, if there are any.
pub(super) async fn prepare(connector: &Connector, wait: Duration) -> Result<Option<Placement>, OpenError> {
    let mut connection = first_connection(connector, wait).await?;
    let prepared = async {
        let mut transaction = migrate_unless_copying(&mut connection).await?;
        let placement = Placement::find(&mut transaction).await?;
        transaction.commit().await?;
        Ok::<_, OpenError>(placement)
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

pub(super) async fn check_stopped(connection: &mut PgConnection) -> Result<(), OpenError> {
    let sql = "SELECT FROM pg_stat_activity
               WHERE datname = current_database() AND application_name = 'tailwater' AND pid <> pg_backend_pid()";
    match sqlx::query(sql).fetch_optional(connection).await? {
        None => Ok(()),
        Some(_) => Err(OpenError(
            "a node or another copy is connected to it; stop that first, and have any pooler close its idle connections".into(),
        )),
    }
}

/// Whether the home schema, and these shards, have nothing that a copy or new shards would hide.
pub(super) async fn is_empty(connection: &mut PgConnection, shards: Range<usize>) -> Result<bool, OpenError> {
    let at_home = "SELECT 1 FROM tailwater.streams UNION ALL SELECT 1 FROM tailwater.subscriptions
                   UNION ALL SELECT 1 FROM tailwater.objects LIMIT 1";
    let in_shards = shards.map(|shard| in_shard("SELECT 1 FROM tailwater.streams LIMIT 1", shard));
    for sql in in_shards.chain([at_home.into()]) {
        if sqlx::query(AssertSqlSafe(sql)).fetch_optional(&mut *connection).await?.is_some() {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn is_citus_worker(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let has_citus = sqlx::query_scalar("SELECT to_regclass('pg_catalog.pg_dist_local_group') IS NOT NULL");
    Ok(has_citus.fetch_one(&mut *connection).await?
        && sqlx::query_scalar("SELECT groupid <> 0 FROM pg_dist_local_group").fetch_one(connection).await?)
}

pub(super) async fn migrate_unless_copying(
    connection: &mut PgConnection,
) -> Result<PgTransaction<'_>, OpenError> {
    match migrate(connection).await? {
        (transaction, Contents::Whole) => Ok(transaction),
        (_, Contents::UnfinishedCopy) => Err(OpenError(
            "`tailwater copy` has not finished; run it again, or give it up with DROP SCHEMA tailwater CASCADE".into(),
        )),
    }
}

#[derive(PartialEq, Eq)]
pub(super) enum Contents {
    Whole,
    UnfinishedCopy,
}

/// All in one transaction, which also keeps it on one of a pooler's connections. Returns that for the caller to commit.
pub(super) async fn migrate(
    connection: &mut PgConnection,
) -> Result<(PgTransaction<'_>, Contents), OpenError> {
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
    if !has_record && is_citus_worker(&mut transaction).await? {
        return Err(OpenError(
            "it is a worker of a Citus cluster; the URL must lead to the coordinator".into(),
        ));
    }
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
    Ok((transaction, if is_unfinished_copy { Contents::UnfinishedCopy } else { Contents::Whole }))
}
