//! The target of a copy. Every statement runs in a transaction, which keeps it on one of a pooler's connections.

use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::{
    connect::Connector,
    pool::Query,
    start::{self, first_connection},
    url::Target,
};
use crate::store::{
    OpenError,
    copy::{Column, Kind, Row, Shape, Table, Value},
};

pub struct Import {
    connection: PgConnection,
}

impl Import {
    /// Makes the schema, and marks it as unfinished. A database that is refused is left as it was.
    pub async fn begin(url: &str, connect_timeout: Duration) -> Result<Self, OpenError> {
        let connector = Connector::new(Target::parse(url, "--to")?);
        let mut connection = first_connection(&connector, connect_timeout).await?;
        let place = connector.target.describe();
        claim(&mut connection).await.map_err(|error| error.within(format_args!("cannot copy to {place}")))?;
        Ok(Self { connection })
    }

    /// Finds the types of the source's columns. Those that only this store has get their defaults.
    pub async fn shape(&mut self, table: &'static Table, mut names: Vec<String>) -> Result<Shape, OpenError> {
        let sql = "SELECT attname::text, atttypid::regtype::text FROM pg_attribute
                   WHERE attrelid = ('tailwater.' || $1)::regclass";
        let mut transaction = self.connection.begin().await?;
        let types: Vec<(String, String)> =
            sqlx::query_as(sql).bind(table.name).fetch_all(&mut *transaction).await?;
        transaction.commit().await?;

        names.sort_by_key(|name| table.key.iter().position(|key| key == name).unwrap_or(usize::MAX));
        let column = |name: String| {
            let kind = match types.iter().find(|(found, _)| *found == name).map(|(_, kind)| &**kind) {
                Some("bigint") => Kind::Int,
                Some("boolean") => Kind::Flag,
                Some("text") => Kind::Text,
                Some("bytea") => Kind::Bytes,
                _ => return Err(OpenError(format!("the target has no place for the column {name:?}"))),
            };
            Ok(Column { name, kind })
        };
        Ok(Shape { table, columns: names.into_iter().map(column).collect::<Result<_, _>>()? })
    }

    /// Whether these are the rows that come next after `last`, or first.
    pub async fn holds(
        &mut self,
        shape: &Shape,
        last: Option<&Row>,
        rows: &[Row],
    ) -> Result<bool, OpenError> {
        let mut transaction = self.connection.begin().await?;
        let holds = holds(&mut transaction, shape, last, rows).await?;
        transaction.commit().await?;
        Ok(holds)
    }

    pub async fn remove_after(&mut self, shape: &Shape, last: Option<&Row>) -> Result<(), OpenError> {
        let mut transaction = self.connection.begin().await?;
        after(shape, last, "DELETE", "").execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Commits the rows only once it has read them back.
    pub async fn add(&mut self, shape: &Shape, last: Option<&Row>, rows: &[Row]) -> Result<(), OpenError> {
        let (name, names, arrays) = (shape.table.name, shape.names(), parameters(shape.columns.len()));
        let arrays = Vec::from_iter(arrays.map(|array| format!("unnest({array})"))).join(", ");
        let mut insert =
            sqlx::query(AssertSqlSafe(format!("INSERT INTO tailwater.{name} ({names}) SELECT {arrays}")));
        for (index, column) in shape.columns.iter().enumerate() {
            let values = rows.iter().map(|row| &row[index]);
            insert = match column.kind {
                Kind::Int => insert.bind(Vec::from_iter(values.map(Value::int))),
                Kind::Flag => insert.bind(Vec::from_iter(values.map(Value::flag))),
                Kind::Text => insert.bind(Vec::from_iter(values.map(Value::text))),
                Kind::Bytes => insert.bind(Vec::from_iter(values.map(Value::bytes))),
            };
        }
        let mut transaction = self.connection.begin().await?;
        insert.execute(&mut *transaction).await?;
        match holds(&mut transaction, shape, last, rows).await? {
            true => Ok(transaction.commit().await?),
            false => Err(OpenError("what was read back differs from what was written".into())),
        }
    }

    /// Lets nodes start.
    pub async fn finish(mut self) -> Result<(), OpenError> {
        sqlx::raw_sql("DROP TABLE tailwater.unfinished_copy").execute(&mut self.connection).await?;
        self.connection.close().await.ok();
        Ok(())
    }
}

async fn claim(connection: &mut PgConnection) -> Result<(), OpenError> {
    let (mut transaction, is_resumed) = start::migrate(connection).await?;
    let (has_nodes, has_streams): (bool, bool) =
        sqlx::query_as(include_str!("sql/is_in_use.sql")).fetch_one(&mut *transaction).await?;
    if has_nodes {
        return Err(OpenError("a node or another copy is connected to it; stop that first, and have any pooler close its idle connections".into()));
    }
    if !is_resumed {
        if has_streams {
            return Err(OpenError("it already holds streams or subscriptions; name an empty one".into()));
        }
        sqlx::raw_sql("CREATE TABLE tailwater.unfinished_copy ()").execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}

async fn holds(
    connection: &mut PgConnection,
    shape: &Shape,
    last: Option<&Row>,
    rows: &[Row],
) -> Result<bool, OpenError> {
    let order = format!("ORDER BY {} LIMIT {}", shape.table.key.join(", "), rows.len());
    let mut found = after(shape, last, &format!("SELECT {}", shape.names()), &order).fetch(connection);
    for row in rows {
        if found.try_next().await?.map(|found| shape.decode(&found)).transpose()?.as_ref() != Some(row) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A statement about the rows whose keys follow that of `last`, or about all.
fn after(shape: &Shape, last: Option<&Row>, start: &str, end: &str) -> Query<'static> {
    let Table { name, key } = shape.table;
    let values = Vec::from_iter(parameters(key.len())).join(", ");
    let filter = last.map_or(String::new(), |_| format!("WHERE ({}) > ({values})", key.join(", ")));
    let query = sqlx::query(AssertSqlSafe(format!("{start} FROM tailwater.{name} {filter} {end}")));
    last.into_iter().flatten().take(key.len()).fold(query, |query, value| match value {
        Value::Int(int) => query.bind(int),
        Value::Flag(flag) => query.bind(flag),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}

fn parameters(count: usize) -> impl Iterator<Item = String> {
    (1..=count).map(|number| format!("${number}"))
}
