//! `tailwater migrate --shards`: makes the shards of an empty schema, and has Citus place them.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tailwater_migrations::{SHARD_FUNCTIONS, SHARD_TABLES, SHARDED_HOME, SHARDED_HOME_ON_CITUS};

use super::{Placement, in_shard, schema_of};
use crate::{
    model::Sharding,
    store::{
        OpenError,
        postgres::{
            connect::Connector,
            start::{self, first_connection},
            url::Target,
        },
    },
};

/// Safe to repeat, also after a failure. Without `needs_citus`, the shards are plain schemas, which is for tests.
pub async fn distribute(
    url: &str,
    wait: Duration,
    sharding: Sharding,
    needs_citus: bool,
) -> Result<(), OpenError> {
    let connector = Connector::for_shards(Target::parse(url, "the database URL")?);
    let mut connection = first_connection(&connector, wait).await?;
    let done = make_shards(&mut connection, sharding, needs_citus).await;
    connection.close().await.ok();
    done.map_err(|error| error.within(format_args!("cannot make shards in {}", connector.target.describe())))
}

async fn make_shards(
    connection: &mut PgConnection,
    sharding: Sharding,
    on_citus: bool,
) -> Result<(), OpenError> {
    // A transaction for each shard, since one for all would need more locks than PostgreSQL has room for.
    for next in sharding.all().map(Some).chain([None]) {
        let mut transaction = start::migrate_unless_copying(connection).await?;
        if on_citus {
            check_citus(&mut transaction).await?;
        }
        match Placement::find(&mut transaction).await?.map(|found| found.sharding.count()) {
            Some(count) if count == sharding.count() => return Ok(transaction.commit().await?),
            Some(count) => {
                return Err(OpenError(format!("it has {count} shards, and their number cannot be changed")));
            }
            None => check_unused(&mut transaction).await?,
        }
        match next {
            Some(shard) => make_shard(&mut transaction, shard, on_citus).await?,
            None => {
                let sql = [SHARDED_HOME, if on_citus { SHARDED_HOME_ON_CITUS } else { "" }].concat();
                run(&mut transaction, sql.replace(":count", &sharding.count().to_string())).await?;
            }
        }
        transaction.commit().await?;
    }
    Ok(())
}

async fn run(connection: &mut PgConnection, sql: String) -> Result<(), OpenError> {
    Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)?)
}

async fn check_citus(connection: &mut PgConnection) -> Result<(), OpenError> {
    let sql = "SELECT split_part(extversion, '.', 1)::int FROM pg_extension WHERE extname = 'citus'";
    match sqlx::query_scalar::<_, i32>(sql).fetch_optional(&mut *connection).await? {
        None => {
            return Err(OpenError(
                "it does not have Citus; install that, and run CREATE EXTENSION citus".into(),
            ));
        }
        Some(version @ ..12) => {
            return Err(OpenError(format!("it has Citus {version}, and 12 or later is needed")));
        }
        Some(_) => {}
    }
    let sql = "SELECT EXISTS (SELECT FROM pg_dist_node WHERE groupid = 0)";
    match sqlx::query_scalar(sql).fetch_one(connection).await? {
        true => Ok(()),
        false => Err(OpenError(
            "Citus does not know the coordinator's address; run citus_set_coordinator_host".into(),
        )),
    }
}

async fn check_unused(connection: &mut PgConnection) -> Result<(), OpenError> {
    if !start::is_empty(connection, 0..0).await? {
        return Err(OpenError(
            "it holds streams or subscriptions; make the shards in another database, and fill that with `tailwater copy`".into(),
        ));
    }
    start::check_stopped(connection).await
}

async fn make_shard(connection: &mut PgConnection, shard: usize, on_citus: bool) -> Result<(), OpenError> {
    let schema = schema_of(shard);
    let exists = sqlx::query_scalar("SELECT to_regclass($1 || '.forks') IS NOT NULL").bind(&schema);
    if exists.fetch_one(&mut *connection).await? {
        // An earlier run has made it, or it is left from a home schema that was dropped.
        return match start::is_empty(connection, shard..shard + 1).await? {
            false => Err(OpenError(format!(
                "the schema {schema} already holds streams; drop it, or use another database"
            ))),
            true => Ok(()),
        };
    }
    run(connection, in_shard(SHARD_TABLES, shard).replace(":shard", &schema)).await?;
    if on_citus {
        run(connection, format!("SELECT citus_schema_distribute('{schema}')")).await?;
    }
    run(connection, in_shard(SHARD_FUNCTIONS, shard)).await
}
