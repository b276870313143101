//! The other tests prove nothing unless the kit's PostgreSQL is as durable as a real one.

use sqlx::{Connection, PgConnection};
use tailwater_conformance::{Database, Postgres};

#[tokio::test]
async fn postgres_waits_for_the_disk() {
    let on = "SELECT count(*) FROM pg_settings
              WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes') AND setting = 'on'";
    assert_eq!(Database::fresh().await.count(on).await, 3);
}

#[tokio::test]
async fn a_crash_is_a_real_one_and_nothing_is_left_behind() {
    let mut postgres = Postgres::builder().tls().start().await;
    let database = postgres.database().await;
    assert!(PgConnection::connect(&format!("{}?sslmode=disable", database.url())).await.is_err());
    database.execute("CREATE TABLE kept AS SELECT 1; CREATE UNLOGGED TABLE lost AS SELECT 1").await;

    postgres.crash().await;
    postgres.restart().await;
    assert_eq!(database.count("SELECT count(*) FROM kept").await, 1);
    assert_eq!(database.count("SELECT count(*) FROM lost").await, 0);

    let dir = postgres.data_dir();
    drop(postgres);
    assert!(!dir.exists());
}
