//! Compares a database's schema with this binary's, and brings it up to date.

use sqlx::{
    SqlSafeStr,
    migrate::{Migrate, MigrateError, Migration, MigrationType, Migrator},
};
use tailwater_migrations::Script;

use super::{OpenError, error::cause};

pub(super) struct Schema {
    migrator: Migrator,
    table: &'static str,
}

impl Schema {
    /// `table` records which scripts have run.
    pub fn new(scripts: &[Script], table: &'static str) -> Self {
        let migration = |script: &Script| {
            let sql = script.sql.into_sql_str();
            Migration::new(script.version, script.description.into(), MigrationType::Simple, sql, false)
        };
        let mut migrator = Migrator::with_migrations(scripts.iter().map(migration).collect());
        // The stores hold a lock of their own: sqlx's belongs to a session, which a pooler may not keep.
        migrator.set_locking(false);
        migrator.dangerous_set_table_name(table);
        Self { migrator, table }
    }

    /// Only reads, so that a role which may not change the schema can start. The table must exist.
    pub async fn is_current(&self, connection: &mut impl Migrate) -> Result<bool, OpenError> {
        let applied = connection.list_applied_migrations(self.table).await?;
        for found in &applied {
            match self.migrator.iter().find(|known| known.version == found.version) {
                None => return Err(MigrateError::VersionMissing(found.version).into()),
                Some(known) if known.checksum != found.checksum => {
                    return Err(MigrateError::VersionMismatch(found.version).into());
                }
                Some(_) => {}
            }
        }
        Ok(applied.len() == self.migrator.iter().count())
    }

    pub async fn migrate(&self, connection: &mut impl Migrate) -> Result<(), OpenError> {
        Ok(self.migrator.run_direct(None, connection, false).await?)
    }
}

impl From<MigrateError> for OpenError {
    fn from(error: MigrateError) -> Self {
        Self(match error {
            MigrateError::VersionMissing(version) => format!(
                "the database is newer than this binary: it has schema version {version}; upgrade tailwater"
            ),
            MigrateError::VersionMismatch(version) => {
                format!("schema version {version} in the database is not the one that this binary has")
            }
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => cause(&error),
            other => other.to_string(),
        })
    }
}
