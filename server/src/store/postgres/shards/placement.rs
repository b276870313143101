//! Finds out whether a database has shards, and where they are.

use sqlx::{PgConnection, postgres::PgRow};

use crate::{
    model::Sharding,
    store::{OpenError, Result, StoreError, columns::Fields, postgres::pool::Query},
};

/// A server, as Citus knows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub id: i64,
    /// `None` for the server that the database URL leads to.
    pub host: Option<(String, u16)>,
}

pub struct Placement {
    pub sharding: Sharding,
    /// False for the shards that tests make on plain PostgreSQL.
    pub is_citus: bool,
    /// By shard.
    pub addresses: Vec<Address>,
}

impl Placement {
    /// `None` if the schema has no shards.
    pub async fn find(connection: &mut PgConnection) -> Result<Option<Self>, OpenError> {
        let sql = "SELECT to_regclass('tailwater.shards') IS NOT NULL, to_regclass('tailwater.two_phase_commit') IS NOT NULL";
        let (has_shards, is_citus): (bool, bool) = sqlx::query_as(sql).fetch_one(&mut *connection).await?;
        if !has_shards {
            return Ok(None);
        }
        let count: i64 =
            sqlx::query_scalar("SELECT count FROM tailwater.shards").fetch_one(&mut *connection).await?;
        let sharding =
            Sharding::new(count as usize).ok_or_else(|| OpenError(format!("it has {count} shards")))?;
        let addresses = match is_citus {
            true => Self::addresses(sharding, &Self::query(sharding).fetch_all(connection).await?)
                .map_err(|error| OpenError(error.cause().into()))?,
            false => vec![Address { id: 0, host: None }; sharding.count()],
        };
        Ok(Some(Self { sharding, is_citus, addresses }))
    }

    pub fn query(sharding: Sharding) -> Query<'static> {
        sqlx::query(include_str!("../sql/placement.sql")).bind(sharding.count() as i64)
    }

    /// From the rows of [`Self::query`].
    pub fn addresses(sharding: Sharding, rows: &[PgRow]) -> Result<Vec<Address>> {
        if rows.len() != sharding.count() {
            let (placed, count) = (rows.len(), sharding.count());
            return Err(StoreError::Unavailable(format!(
                "Citus has a worker for only {placed} of its {count} shards"
            )));
        }
        let address = |row: &PgRow| {
            let host = (row.text(1)?.to_owned(), row.int(2)? as u16);
            Ok(Address { id: row.int(0)?, host: (!row.flag(3)?).then_some(host) })
        };
        rows.iter().map(address).collect()
    }
}
