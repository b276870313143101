//! The source of a copy, if it is PostgreSQL. One transaction keeps writers out until the copy has ended.

use std::time::Duration;

use futures_util::{Stream, StreamExt};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::{
    connect::Connector,
    shards::Placement,
    start::{self, first_connection},
    url::Target,
};
use crate::store::{
    OpenError,
    copy::{Row, Shape, Table},
};

pub struct Export {
    connection: PgConnection,
}

impl Export {
    /// Brings the schema up to date, as a node would. A database that is refused is left as it was.
    pub async fn open(url: &str, connect_timeout: Duration) -> Result<Self, OpenError> {
        let connector = Connector::new(Target::parse(url, "--from")?);
        let mut connection = first_connection(&connector, connect_timeout).await?;
        let place = connector.target.describe();
        hold(&mut connection)
            .await
            .map_err(|error| error.within(format_args!("cannot copy from {place}")))?;
        Ok(Self { connection })
    }

    pub async fn number(&mut self, sql: String) -> Result<i64, OpenError> {
        Ok(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut self.connection).await?)
    }

    /// Without those that mean nothing in another database.
    pub async fn columns(&mut self, table: &Table) -> Result<Vec<String>, OpenError> {
        let sql = "SELECT attname::text FROM pg_attribute
                   WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attname NOT IN ('xid', 'cutoffs')";
        Ok(sqlx::query_scalar(sql).bind(table.name).fetch_all(&mut self.connection).await?)
    }

    pub fn rows<'a>(&'a mut self, shape: &'a Shape) -> impl Stream<Item = Result<Row, OpenError>> + 'a {
        sqlx::query(AssertSqlSafe(shape.select()))
            .fetch(&mut self.connection)
            .map(|row| Ok(shape.decode(&row?)?))
    }

    pub async fn close(self) {
        self.connection.close().await.ok();
    }
}

async fn hold(connection: &mut PgConnection) -> Result<(), OpenError> {
    let has_schema =
        sqlx::raw_sql("SELECT FROM pg_tables WHERE schemaname = 'tailwater' AND tablename = 'streams'");
    if has_schema.fetch_all(&mut *connection).await?.is_empty() {
        return Err(OpenError("Tailwater has never used it".into()));
    }
    let mut transaction = start::migrate_unless_copying(connection).await?;
    start::check_stopped(&mut transaction).await?;
    if Placement::find(&mut transaction).await?.is_some() {
        return Err(OpenError(
            "it has shards, which cannot be copied; Citus moves them to other workers".into(),
        ));
    }
    transaction.commit().await?;
    Ok(sqlx::raw_sql(include_str!("sql/hold_for_copy.sql")).execute(connection).await.map(drop)?)
}
