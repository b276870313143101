//! The tables that are copied, and their rows in a form that is the same for both stores.

use sqlx::{ColumnIndex, Decode, Type};

pub struct Table {
    pub name: &'static str,
    /// Tells its rows apart. Both stores sort by it in the same way. In a table of streams, it begins with a stream's id.
    pub key: &'static [&'static str],
    /// Whether its rows go to the shards, if the target has any.
    pub is_of_streams: bool,
    /// For a table that the source does not have, the query that stands for it, and its columns.
    pub made_by: Option<(&'static str, &'static [&'static str])>,
}

const fn of_streams(name: &'static str, key: &'static [&'static str]) -> Table {
    Table { name, key, is_of_streams: true, made_by: None }
}

const fn at_home(name: &'static str, key: &'static [&'static str]) -> Table {
    Table { name, key, is_of_streams: false, made_by: None }
}

pub static TABLES: [Table; 16] = [
    of_streams("streams", &["id"]),
    of_streams("chunks", &["stream_id", "position"]),
    of_streams("segments", &["stream_id", "position"]),
    of_streams("producers", &["stream_id", "id"]),
    of_streams("keys", &["stream_id", "name"]),
    of_streams("old_tokens", &["stream_id", "token"]),
    of_streams("garbage", &["stream_id", "position"]),
    of_streams("work", &["id", "task", "due_at"]),
    at_home("subscriptions", &["id"]),
    at_home("links", &["subscription_id", "path"]),
    at_home("signing_keys", &["number"]),
    at_home("objects", &["id"]),
    at_home("remains", &["path", "object_id"]),
    at_home("archive", &["id"]),
    at_home("erasures", &["id"]),
    at_home("sweep", &["rules"]),
];

pub static ONLY_IN_POSTGRES: [Table; 4] = [
    of_streams("ephemeral", &["stream_id", "last_tick"]),
    at_home("outbox", &["id"]),
    at_home("outbox_failures", &["id", "failed_at"]),
    at_home("orphan_searches", &["due_at"]),
];

pub static ONLY_IN_SHARDS: Table = Table {
    made_by: Some((
        "(SELECT source_id, id AS fork_id, fork_position FROM streams WHERE source_id IS NOT NULL) AS forks",
        &["source_id", "fork_id", "fork_position"],
    )),
    ..of_streams("forks", &["source_id", "fork_id"])
};

impl Table {
    /// What to select from in the source.
    pub fn source(&self) -> &'static str {
        self.made_by.map_or(self.name, |(query, _)| query)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Int,
    Flag,
    Text,
    Bytes,
    /// Its values are microseconds.
    Time,
}

pub struct Column {
    pub name: String,
    pub kind: Kind,
}

impl Column {
    /// In SQL.
    pub fn value(&self) -> String {
        if let Kind::Time = self.kind {
            format!("tailwater.micros({})", self.name)
        } else {
            self.name.clone()
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Value {
    Int(Option<i64>),
    Flag(Option<bool>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

impl Value {
    pub fn int(&self) -> Option<i64> {
        if let Self::Int(int) = self { *int } else { None }
    }

    pub fn flag(&self) -> Option<bool> {
        if let Self::Flag(flag) = self { *flag } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { text.as_deref() } else { None }
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { bytes.as_deref() } else { None }
    }
}

/// A value for each column of a [`Shape`].
pub type Row = Vec<Value>;

pub struct Shape {
    pub table: &'static Table,
    /// The key's come first.
    pub columns: Vec<Column>,
}

impl Shape {
    /// The values of the first so many columns, as a list in SQL.
    pub fn values(&self, count: usize) -> String {
        Vec::from_iter(self.columns.iter().take(count).map(Column::value)).join(", ")
    }

    /// All rows of the source, in the order of their keys.
    pub fn select(&self) -> String {
        format!(
            "SELECT {} FROM {} ORDER BY {}",
            self.values(usize::MAX),
            self.table.source(),
            self.table.key.join(", ")
        )
    }

    pub fn decode<'r, R: sqlx::Row>(&self, row: &'r R) -> sqlx::Result<Row>
    where
        usize: ColumnIndex<R>,
        i64: Decode<'r, R::Database> + Type<R::Database>,
        bool: Decode<'r, R::Database> + Type<R::Database>,
        String: Decode<'r, R::Database> + Type<R::Database>,
        Vec<u8>: Decode<'r, R::Database> + Type<R::Database>,
    {
        let value = |(index, column): (usize, &Column)| match column.kind {
            Kind::Int | Kind::Time => row.try_get(index).map(Value::Int),
            Kind::Flag => row.try_get(index).map(Value::Flag),
            Kind::Text => row.try_get(index).map(Value::Text),
            Kind::Bytes => row.try_get(index).map(Value::Bytes),
        };
        self.columns.iter().enumerate().map(value).collect()
    }
}
