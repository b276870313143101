//! Forks in other shards than their sources.

use serde_json::json;
use tailwater_conformance::{Citus, Deployment, Setup, eventually};

use crate::kit::{database, erase, erasure, fork_in, name, read_in_sql, stream_in};

#[tokio::test]
async fn a_deleted_source_keeps_what_forks_read_and_goes_with_the_last() {
    let server = Deployment::start(Setup::Shards).await;
    let source = stream_in(&server, 0, "t/source", "one ").await;
    let fork = fork_in(&server, 1, "u/fork", &source).await;
    fork.append("two ").await;
    let grandchild = fork_in(&server, 2, "u/grandchild", &fork).await;
    grandchild.append("three").await;
    source.append("unshared").await;
    source.delete().await.expect(204);
    fork.delete().await.expect(204);

    let unshared = "chunks WHERE data = 'unshared'";
    eventually("what no fork reads is freed", async || server.rows(unshared).await == 0).await;
    assert_eq!(grandchild.text().await, "one two three");
    assert_eq!(read_in_sql(&server, &grandchild).await.unwrap(), "one two three");
    let usage = async |prefix| {
        server.get(&format!("/v1/usage?prefix={prefix}")).await.expect(200).json()["bytes"].clone()
    };
    assert_eq!([usage("t/").await, usage("u/").await], [4, 9]);

    // The source's shard is not in that transaction.
    grandchild.post("").header("stream-trim-before", "now").await.expect(204);
    eventually("a trim frees what the ancestors kept", async || server.rows("chunks").await == 0).await;
    grandchild.delete().await.expect(204);
    eventually("all heads go", async || server.rows("streams").await == 0).await;
    source.head().await.expect(404);
}

#[tokio::test]
async fn an_erasure_reports_forks_elsewhere_and_deletes_them_if_told() {
    let server = Deployment::start(Setup::Shards).await;
    let source = stream_in(&server, 0, "t/source", "secret").await;
    let inside = fork_in(&server, 1, "t/inside", &source).await;
    let outside = fork_in(&server, 2, "u/outside", &inside).await;
    let further = fork_in(&server, 3, "v/further", &outside).await;
    let bystander = stream_in(&server, 0, "u/bystander", "kept").await;

    erase(&server, "prefix=t/").await;
    let left = erasure(&server, "prefix=t/").await;
    assert_eq!((&left["forks"], &left["fork_count"]), (&json!([name(&outside), name(&further)]), &json!(2)));
    assert_eq!(further.text().await, "secret");
    erase(&server, "prefix=t/&forks=delete").await;
    assert_eq!([server.rows("streams").await, server.rows("chunks").await], [1, 1]);
    assert_eq!(bystander.text().await, "kept");
}

#[tokio::test]
async fn a_fork_never_shows_what_its_source_was_given_after_a_restore() {
    let server = Deployment::start(Setup::Shards).await;
    let source = stream_in(&server, 0, "source", "old ").await;
    let earlier = fork_in(&server, 1, "earlier", &source).await;
    let tables = ["streams", "chunks", "forks"];
    let backup = tables.map(|table| format!("CREATE TABLE {table} AS SELECT * FROM tailwater_0.{table};"));
    database(&server).execute(&backup.concat()).await;
    source.append("lost").await;
    let later = fork_in(&server, 2, "later", &source).await;

    let restore = tables
        .map(|it| format!("DELETE FROM tailwater_0.{it}; INSERT INTO tailwater_0.{it} SELECT * FROM {it};"));
    database(&server)
        .execute(&(restore.concat() + "UPDATE tailwater_0.restore_marker SET inserted_by = 1"))
        .await;
    source.append("other").await;
    assert_eq!([source.text().await, earlier.text().await], ["old other", "old "]);
    later.get("offset=-1").await.expect_error(500, "INTERNAL");
    assert!(read_in_sql(&server, &later).await.unwrap_err().contains("lost in the restore of a shard"));

    // The source never counted that fork, and must go on counting the other.
    later.delete().await.expect(204);
    source.delete().await.expect(204);
    source.head().await.expect(410);
    assert_eq!(earlier.text().await, "old ");
}

#[tokio::test]
async fn an_erasure_reports_a_fork_that_a_restore_has_lost() {
    let server = Deployment::start(Setup::Shards).await;
    fork_in(&server, 1, "u/fork", &stream_in(&server, 0, "t/source", "secret").await).await;
    database(&server).execute("DELETE FROM tailwater_1.streams").await;
    erase(&server, "prefix=t/&forks=delete").await;
    assert_eq!(erasure(&server, "prefix=t/").await["fork_count"], 1);
}

#[tokio::test]
async fn a_read_waits_for_a_fork_whose_commit_has_ended_in_one_shard_only() {
    let server = Deployment::start(Setup::Shards).await;
    let fork = fork_in(&server, 1, "fork", &stream_in(&server, 0, "source", "shared").await).await;
    database(&server)
        .execute("CREATE TABLE record AS SELECT * FROM tailwater_0.forks; DELETE FROM tailwater_0.forks")
        .await;
    let mut unfinished = database(&server).connect().await;
    let rest =
        "BEGIN; UPDATE tailwater_0.streams SET forks = 1; INSERT INTO tailwater_0.forks SELECT * FROM record";
    sqlx::raw_sql(rest).execute(&mut unfinished).await.unwrap();

    let commit = async {
        // On Citus the wait is on a worker.
        let activity = if Citus::is_wanted() { "citus_stat_activity" } else { "pg_stat_activity" };
        let waiting = format!(
            "SELECT count(*) FROM {activity} WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE '%FOR SHARE%'"
        );
        eventually("the read waits", async || database(&server).count(&waiting).await > 0).await;
        sqlx::raw_sql("COMMIT").execute(&mut unfinished).await.unwrap();
    };
    assert_eq!(tokio::join!(fork.text(), commit).0, "shared");
}
