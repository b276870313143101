//! Background work follows what is due, and nodes share it.

use futures_util::future::join_all;
use tailwater_conformance::{Deployment, Node, Postgres, Setup, TEXT, eventually};

use crate::kit::{metric, until_rows};

#[tokio::test]
async fn two_nodes_do_each_piece_of_work_once_and_then_leave_the_streams_alone() {
    let postgres =
        Postgres::builder().setting("shared_preload_libraries", "pg_stat_statements").start().await;
    let database = postgres.database().await;
    database.execute("CREATE EXTENSION pg_stat_statements").await;
    let config = "packing.after = '0s'\nstreams.rules = [{ glob = 'nothing/*', retention.max_age = '1s' }]";
    let server = Deployment::on_database(database.clone(), 2, Node::builder().config(config)).await;
    until_rows(&server, "sweep WHERE rules >= 0 AND after IS NULL", 1).await;
    let rows_of = async |text: &str| {
        let sql = format!(
            "SELECT coalesce(sum(rows), 0)::bigint FROM pg_stat_statements WHERE query LIKE '%{text}%'"
        );
        database.count(&sql).await
    };

    let put = async |n: usize| {
        server.node(n).stream(&format!("s{n}"), TEXT).put().header("stream-closed", true).body("x").await
    };
    for reply in join_all((0..600).map(put)).await {
        reply.expect(201);
    }
    until_rows(&server, "work", 0).await;
    assert_eq!((server.rows("segments").await, server.rows("chunks").await), (600, 0));
    let heads_read = async || rows_of("FROM tailwater.heads WHERE id = ANY(").await;
    assert_eq!((heads_read().await, rows_of("run.start AND position < run.upto").await), (600, 600));

    server.create("another", TEXT).await.append("x").await;
    until_rows(&server, "work", 0).await;
    assert!(heads_read().await < 610 && rows_of("FROM tailwater.heads WHERE path >=").await == 0);
}

#[tokio::test]
async fn the_lag_counts_from_when_work_came_due_also_while_it_fails() {
    let server = Deployment::with_config(Setup::Postgres, "packing.after = '1h'").await;
    until_rows(&server, "sweep WHERE rules >= 0 AND after IS NULL", 1).await;
    server.execute("ALTER TABLE tailwater.segments ADD CONSTRAINT never CHECK (false)").await;
    let stream = server.create("log", TEXT).await;
    stream.append("x".repeat(80_000)).await;
    server.execute("UPDATE tailwater.work SET due_at = due_at - 7200000000").await;
    let lag = async || metric(&server, r#"upkeep_lag_seconds{task="packing"}"#).await;
    eventually("packing fails", async || metric(&server, "upkeep_failures_total").await > 0.0).await;
    assert!(lag().await >= 3600.0);
    assert_eq!(server.rows("work").await, 1);

    server
        .execute("ALTER TABLE tailwater.segments DROP CONSTRAINT never; UPDATE tailwater.work SET lease = 0")
        .await;
    eventually("the lag is gone", async || lag().await == 0.0).await;
    assert_eq!((server.rows("chunks").await, stream.text().await.len()), (1, 80_000));
}
