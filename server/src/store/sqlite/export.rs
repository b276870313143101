//! The source of a copy, if it is SQLite.

use std::{path::Path, sync::Arc};

use futures_util::{Stream, StreamExt};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqliteConnection};

use super::{open::FILE, shared::Sqlite};
use crate::{
    model::{Damaged, decompress},
    store::{
        OpenError, Store,
        copy::{Row, Shape, Table, Value},
    },
};

pub struct Export {
    /// Its lock keeps a server from starting meanwhile.
    store: Arc<Sqlite>,
    connection: SqliteConnection,
}

impl Export {
    /// Brings the schema up to date, as a server would.
    pub async fn open(directory: &Path) -> Result<Self, OpenError> {
        if let Err(error) = tokio::fs::metadata(directory.join(FILE)).await {
            return Err(OpenError(format!("cannot find {FILE} in {}: {error}", directory.display())));
        }
        let store = Arc::new(Sqlite::open(directory, 0).await?);
        // A row can be as large as an append, so few are read ahead.
        let connection = (*store.readers.connect_options()).clone().row_buffer_size(8).connect().await?;
        Ok(Self { store, connection })
    }

    pub async fn number(&mut self, sql: String) -> Result<i64, OpenError> {
        Ok(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut self.connection).await?)
    }

    pub async fn columns(&mut self, table: &Table) -> Result<Vec<String>, OpenError> {
        let query = sqlx::query_scalar("SELECT name FROM pragma_table_info($1)").bind(table.name);
        Ok(query.fetch_all(&mut self.connection).await?)
    }

    /// All of them, in the order of their keys.
    pub fn rows<'a>(&'a mut self, shape: &'a Shape) -> impl Stream<Item = Result<Row, OpenError>> + 'a {
        let (name, store) = (shape.table.name, &self.store);
        sqlx::query(AssertSqlSafe(shape.select())).fetch(&mut self.connection).then(move |row| async move {
            let mut row = shape.decode(&row?)?;
            if name == "segments" && unpack(&mut row).is_err() {
                let stream = row.first().and_then(Value::int).unwrap_or_default();
                let name = store.clone().shards().name_of(stream).await.unwrap_or_else(|_| "a stream".into());
                return Err(OpenError(format!(
                    "a segment of {name} is damaged; have the server delete and free that stream"
                )));
            }
            Ok(row)
        })
    }

    pub async fn close(self) {
        self.connection.close().await.ok();
        self.store.close().await;
    }
}

/// Only this store compresses a segment's columns itself.
fn unpack(segment: &mut Row) -> Result<(), Damaged> {
    for value in segment {
        if let Value::Bytes(Some(bytes)) = value {
            *bytes = decompress(bytes)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::copy::TABLES;

    #[tokio::test]
    async fn a_copy_knows_every_table() {
        let directory = tempfile::tempdir().unwrap();
        let store = Sqlite::open(directory.path(), 0).await.unwrap();
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name";
        let mut tables: Vec<String> = sqlx::query_scalar(sql).fetch_all(&store.readers).await.unwrap();
        tables.retain(|name| TABLES.iter().all(|table| table.name != name));
        assert_eq!(tables, ["migrations", "segment_bytes"]);
    }
}
