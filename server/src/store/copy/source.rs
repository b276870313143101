//! The deployment that is copied.

use std::{path::Path, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};

use super::tables::{ONLY_IN_POSTGRES, Row, Shape, TABLES, Table};
use crate::store::{OpenError, postgres, sqlite};

pub enum Source {
    Sqlite(sqlite::Export),
    Postgres(postgres::Export),
}

impl Source {
    /// From a URL, or a data directory.
    pub async fn open(from: &str, connect_timeout: Duration) -> Result<Self, OpenError> {
        match from.contains("://") {
            true => postgres::Export::open(from, connect_timeout).await.map(Self::Postgres),
            false => sqlite::Export::open(Path::new(from)).await.map(Self::Sqlite),
        }
    }

    pub fn tables(&self) -> Vec<&'static Table> {
        TABLES.iter().chain(ONLY_IN_POSTGRES.iter().filter(|_| matches!(self, Self::Postgres(_)))).collect()
    }

    pub async fn count(&mut self, table: &Table) -> Result<u64, OpenError> {
        let sql = format!("SELECT count(*) FROM {}", table.source());
        Ok(match self {
            Self::Sqlite(export) => export.number(sql).await?,
            Self::Postgres(export) => export.number(sql).await?,
        } as u64)
    }

    pub async fn columns(&mut self, table: &Table) -> Result<Vec<String>, OpenError> {
        match (self, table.made_by) {
            (_, Some((_, columns))) => Ok(columns.iter().map(|name| name.to_string()).collect()),
            (Self::Sqlite(export), None) => export.columns(table).await,
            (Self::Postgres(export), None) => export.columns(table).await,
        }
    }

    pub fn rows<'a>(&'a mut self, shape: &'a Shape) -> BoxStream<'a, Result<Row, OpenError>> {
        match self {
            Self::Sqlite(export) => export.rows(shape).boxed(),
            Self::Postgres(export) => export.rows(shape).boxed(),
        }
    }

    /// The last id that a publishing function has returned.
    pub async fn last_published(&mut self) -> Result<Option<i64>, OpenError> {
        match self {
            Self::Sqlite(_) => Ok(None),
            Self::Postgres(export) => {
                export.number("SELECT last_value FROM outbox_id_seq".into()).await.map(Some)
            }
        }
    }

    pub async fn close(self) {
        match self {
            Self::Sqlite(export) => export.close().await,
            Self::Postgres(export) => export.close().await,
        }
    }
}
