//! The tables that both stores have, and their rows in a form that is the same for both.

use sqlx::{ColumnIndex, Decode, Type};

pub struct Table {
    pub name: &'static str,
    /// Tells its rows apart. Both stores sort by it in the same way.
    pub key: &'static [&'static str],
}

pub static TABLES: [Table; 16] = [
    Table { name: "streams", key: &["id"] },
    Table { name: "chunks", key: &["stream_id", "position"] },
    Table { name: "segments", key: &["stream_id", "position"] },
    Table { name: "producers", key: &["stream_id", "id"] },
    Table { name: "keys", key: &["stream_id", "name"] },
    Table { name: "old_tokens", key: &["stream_id", "token"] },
    Table { name: "subscriptions", key: &["id"] },
    Table { name: "links", key: &["subscription_id", "path"] },
    Table { name: "signing_keys", key: &["number"] },
    Table { name: "objects", key: &["id"] },
    Table { name: "remains", key: &["path", "object_id"] },
    Table { name: "archive", key: &["id"] },
    Table { name: "erasures", key: &["id"] },
    Table { name: "garbage", key: &["stream_id", "position"] },
    Table { name: "work", key: &["id", "task", "due_at"] },
    Table { name: "sweep", key: &["rules"] },
];

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Int,
    Flag,
    Text,
    Bytes,
}

pub struct Column {
    pub name: String,
    pub kind: Kind,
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
    /// As a list in SQL.
    pub fn names(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|column| &*column.name)).join(", ")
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
            Kind::Int => row.try_get(index).map(Value::Int),
            Kind::Flag => row.try_get(index).map(Value::Flag),
            Kind::Text => row.try_get(index).map(Value::Text),
            Kind::Bytes => row.try_get(index).map(Value::Bytes),
        };
        self.columns.iter().enumerate().map(value).collect()
    }
}
