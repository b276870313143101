//! The target of a copy. Every statement runs in a transaction, which keeps it on one of a pooler's connections.

use std::time::Duration;

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::{
    connect::Connector,
    pool::Query,
    shards::{Placement, in_shard},
    start::{self, first_connection},
    url::Target,
};
use crate::{
    model::Sharding,
    store::{
        OpenError,
        copy::{Column, Kind, Row, Shape, Table, Value},
    },
};

pub struct Import {
    connection: PgConnection,
    /// `None` if it has no shards.
    pub sharding: Option<Sharding>,
}

impl Import {
    /// Makes the schema, and marks it as unfinished. A database that is refused is left as it was.
    pub async fn begin(url: &str, connect_timeout: Duration) -> Result<Self, OpenError> {
        let connector = Connector::for_shards(Target::parse(url, "--to")?);
        let mut connection = first_connection(&connector, connect_timeout).await?;
        let place = connector.target.describe();
        let sharding = claim(&mut connection)
            .await
            .map_err(|error| error.within(format_args!("cannot copy to {place}")))?;
        Ok(Self { connection, sharding })
    }

    /// Finds the types of the source's columns. Those that only this store has get their defaults.
    pub async fn shape(&mut self, table: &'static Table, mut names: Vec<String>) -> Result<Shape, OpenError> {
        let sql = "SELECT attname::text, atttypid::regtype::text FROM pg_attribute
                   WHERE attrelid = $1::regclass";
        let mut transaction = self.connection.begin().await?;
        let types: Vec<(String, String)> = sqlx::query_as(sql)
            .bind(within(table.made_by.and(Some(0)), format!("tailwater.{}", table.name)))
            .fetch_all(&mut *transaction)
            .await?;
        transaction.commit().await?;

        names.sort_by_key(|name| table.key.iter().position(|key| key == name).unwrap_or(usize::MAX));
        let column = |name: String| {
            let kind = match types.iter().find(|(found, _)| *found == name).map(|(_, kind)| &**kind) {
                Some("bigint") => Kind::Int,
                Some("boolean") => Kind::Flag,
                Some("text") => Kind::Text,
                Some("bytea") => Kind::Bytes,
                Some("timestamp with time zone") => Kind::Time,
                _ => return Err(OpenError(format!("the target has no place for the column {name:?}"))),
            };
            Ok(Column { name, kind })
        };
        Ok(Shape { table, columns: names.into_iter().map(column).collect::<Result<_, _>>()? })
    }

    /// Whether these are the rows that come next after `last`, or first. Without a `shard`, in the home schema.
    pub async fn holds(
        &mut self,
        shard: Option<usize>,
        shape: &Shape,
        last: Option<&Row>,
        rows: &[Row],
    ) -> Result<bool, OpenError> {
        let mut transaction = self.connection.begin().await?;
        let holds = holds(&mut transaction, shard, shape, last, rows).await?;
        transaction.commit().await?;
        Ok(holds)
    }

    pub async fn remove_after(
        &mut self,
        shard: Option<usize>,
        shape: &Shape,
        last: Option<&Row>,
    ) -> Result<(), OpenError> {
        let mut transaction = self.connection.begin().await?;
        after(shard, shape, last, "DELETE", "").execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Commits the rows only once it has read them back.
    pub async fn add(
        &mut self,
        shard: Option<usize>,
        shape: &Shape,
        last: Option<&Row>,
        rows: &[Row],
    ) -> Result<(), OpenError> {
        let array = |(column, array): (&Column, String)| match column.kind {
            Kind::Time => format!("timestamptz 'epoch' + unnest({array}) * interval '1 microsecond'"),
            _ => format!("unnest({array})"),
        };
        let arrays =
            Vec::from_iter(shape.columns.iter().zip(parameters(shape.columns.len())).map(array)).join(", ");
        let (name, names) =
            (shape.table.name, Vec::from_iter(shape.columns.iter().map(|it| &*it.name)).join(", "));
        let sql = format!("INSERT INTO tailwater.{name} ({names}) OVERRIDING SYSTEM VALUE SELECT {arrays}");
        let mut insert = sqlx::query(AssertSqlSafe(within(shard, sql)));
        for (index, column) in shape.columns.iter().enumerate() {
            let values = rows.iter().map(|row| &row[index]);
            insert = match column.kind {
                Kind::Int | Kind::Time => insert.bind(Vec::from_iter(values.map(Value::int))),
                Kind::Flag => insert.bind(Vec::from_iter(values.map(Value::flag))),
                Kind::Text => insert.bind(Vec::from_iter(values.map(Value::text))),
                Kind::Bytes => insert.bind(Vec::from_iter(values.map(Value::bytes))),
            };
        }
        let mut transaction = self.connection.begin().await?;
        insert.execute(&mut *transaction).await?;
        match holds(&mut transaction, shard, shape, last, rows).await? {
            true => Ok(transaction.commit().await?),
            false => Err(OpenError("what was read back differs from what was written".into())),
        }
    }

    /// Lets nodes start.
    pub async fn finish(mut self, last_published: Option<i64>) -> Result<(), OpenError> {
        // Each shard borrows the objects that its segments lie in: see `Object::is_borrowed`.
        let borrow = "DELETE FROM tailwater.objects;
                      INSERT INTO tailwater.objects (id, bytes, created_at, boot, is_used)
                      SELECT DISTINCT object_id, 0, 0, 0, true FROM tailwater.segments WHERE object_id IS NOT NULL;";
        let mut sql = String::from_iter(
            self.sharding.iter().flat_map(|it| it.all()).map(|shard| in_shard(borrow, shard)),
        );
        sql.extend(last_published.map(|id| format!("SELECT setval('tailwater.outbox_id_seq', {id});")));
        let mut transaction = self.connection.begin().await?;
        sqlx::raw_sql(AssertSqlSafe(sql + "DROP TABLE tailwater.unfinished_copy"))
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        self.connection.close().await.ok();
        Ok(())
    }
}

fn within(shard: Option<usize>, sql: String) -> String {
    shard.map(|shard| in_shard(&sql, shard)).unwrap_or(sql)
}

async fn claim(connection: &mut PgConnection) -> Result<Option<Sharding>, OpenError> {
    let (mut transaction, contents) = start::migrate(connection).await?;
    start::check_stopped(&mut transaction).await?;
    let sharding = Placement::find(&mut transaction).await?.map(|placement| placement.sharding);
    if contents == start::Contents::Whole {
        let has_messages = sqlx::query("SELECT FROM tailwater.outbox LIMIT 1")
            .fetch_optional(&mut *transaction)
            .await?
            .is_some();
        if has_messages || !start::is_empty(&mut transaction, sharding.map_or(0..0, Sharding::all)).await? {
            return Err(OpenError(
                "it already holds streams, subscriptions or published messages; name an empty one".into(),
            ));
        }
        sqlx::raw_sql("CREATE TABLE tailwater.unfinished_copy ()").execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    Ok(sharding)
}

async fn holds(
    connection: &mut PgConnection,
    shard: Option<usize>,
    shape: &Shape,
    last: Option<&Row>,
    rows: &[Row],
) -> Result<bool, OpenError> {
    let order = format!("ORDER BY {} LIMIT {}", shape.table.key.join(", "), rows.len());
    let mut found =
        after(shard, shape, last, &format!("SELECT {}", shape.values(usize::MAX)), &order).fetch(connection);
    for row in rows {
        if found.try_next().await?.map(|found| shape.decode(&found)).transpose()?.as_ref() != Some(row) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A statement about the rows whose keys follow that of `last`, or about all.
fn after(shard: Option<usize>, shape: &Shape, last: Option<&Row>, start: &str, end: &str) -> Query<'static> {
    let Table { name, key, .. } = shape.table;
    let values = Vec::from_iter(parameters(key.len())).join(", ");
    let filter = last.map_or(String::new(), |_| format!("WHERE ({}) > ({values})", shape.values(key.len())));
    let query =
        sqlx::query(AssertSqlSafe(within(shard, format!("{start} FROM tailwater.{name} {filter} {end}"))));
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
