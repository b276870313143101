//! `tailwater copy` into shards, which `conformance/citus` puts on Citus.

use std::fs;

use futures_util::{StreamExt, future::join_all, stream};
use http::Method;
use tailwater_conformance::{
    AT_ONCE, Bucket, Database, Deployment, HURRY, Node, NodeBuilder, SHARDS, Setup, TEXT, eventually,
};

use crate::copy::{copy, copy_at_once};
use crate::snapshot::Snapshot;
use crate::stored::reads_as_it_did_and_takes_writes;

async fn stop(server: &mut Deployment) -> Database {
    server.nodes[0].stop().await;
    let database = server.database.clone().unwrap();
    database.until_unused().await;
    database
}

async fn on_plain_postgres(node: NodeBuilder) -> Deployment {
    Deployment::on_database(Database::fresh().await, 1, node).await
}

#[tokio::test]
async fn format_1_on_postgres_reads_as_it_did_and_takes_writes() {
    let (snapshot, source) = (Snapshot::new("format-1", Setup::Postgres), Database::fresh().await);
    source.execute(&fs::read_to_string(&snapshot.store).unwrap()).await;
    let target = Database::sharded(SHARDS).await;
    copy(source.url(), &target).await.unwrap();
    let server = Deployment::on_database(target, 1, Node::builder()).await;
    eventually("the outbox is empty", async || server.stream("published", TEXT).head().await.status == 200)
        .await;
    reads_as_it_did_and_takes_writes(&snapshot, &server).await;
}

#[tokio::test]
async fn format_1_on_sqlite_reads_as_it_did_and_takes_writes() {
    let (snapshot, directory) = (Snapshot::new("format-1", Setup::Sqlite), tempfile::tempdir().unwrap());
    fs::copy(&snapshot.store, directory.path().join("tailwater.db")).unwrap();
    let target = Database::sharded(SHARDS).await;
    copy(&directory, &target).await.unwrap();
    reads_as_it_did_and_takes_writes(&snapshot, &Deployment::on_database(target, 1, Node::builder()).await)
        .await;
}

#[tokio::test]
async fn an_object_that_shards_share_stays_until_all_have_left_it() {
    let bucket = Bucket::start().await;
    let mut source = on_plain_postgres(bucket.attach(Node::builder()).config("packing.after = '0s'")).await;
    let paths = Vec::from_iter((0..16).map(|number| format!("t{number}/log")));
    for path in &paths {
        source
            .stream(path, TEXT)
            .put()
            .header("stream-closed", true)
            .body(format!("text of {path}"))
            .await
            .expect(201);
    }
    eventually("all are packed", async || source.rows("chunks").await == 0).await;
    source.restart_with(AT_ONCE).await;
    eventually("all are archived", async || source.rows("segments WHERE object_id IS NULL").await == 0).await;
    let (source, shared) = (stop(&mut source).await, bucket.objects().await);
    assert_eq!(shared.len(), 1);

    let target = Database::sharded(SHARDS).await;
    copy(source.url(), &target).await.unwrap();
    let server = Deployment::on_database(target, 1, bucket.attach(Node::builder()).config(AT_ONCE)).await;
    server.request(Method::DELETE, "/v1/streams?prefix=t0/").await.expect(202);
    eventually("each shard has an object of its own, and the shared one is deleted", async || {
        // After a copy, old objects are held for an hour, in case the original is still in use.
        server.execute(&format!("UPDATE tailwater.archive SET hold_until = 0; {HURRY}")).await;
        let objects = bucket.objects().await;
        objects.len() == SHARDS && !objects.contains(&shared[0])
    })
    .await;
    server.nodes[0].stream(&paths[0], TEXT).head().await.expect(404);
    for path in &paths[1..] {
        assert_eq!(server.stream(path, TEXT).text().await, format!("text of {path}"));
    }
}

#[tokio::test]
async fn a_copy_that_stopped_goes_on_and_brings_what_only_postgres_has() {
    let mut source = on_plain_postgres(Node::builder()).await;
    let create = async |number| {
        drop(source.stream(&format!("s/{number}"), TEXT).put().body("first").await.expect(201))
    };
    stream::iter(0..200).for_each_concurrent(32, create).await;
    source.stream("s/0", TEXT).post("?").header("stream-durability", "ephemeral").await.expect(204);
    source.stream("idle", TEXT).put().header("stream-idle-close", 3).await.expect(201);
    source.execute("SELECT tailwater.publish('s/1', '1')").await;
    eventually("that message has failed", async || source.rows("outbox_failures").await == 1).await;
    let target = Database::sharded(SHARDS).await;
    let complaint = copy_at_once(source.database.as_ref().unwrap().url(), target.url()).await.unwrap_err();
    assert!(
        complaint.contains("cannot copy from") && complaint.contains("is connected to it"),
        "{complaint}"
    );
    let database = stop(&mut source).await;
    let last_id = database.count("SELECT tailwater.publish_text('s/2', ' and more')").await;

    target.execute("ALTER TABLE tailwater_2.chunks ADD CONSTRAINT no_room CHECK (position < 0)").await;
    assert!(copy(database.url(), &target).await.unwrap_err().contains("stopped at the table chunks"));
    target.execute("ALTER TABLE tailwater_2.chunks DROP CONSTRAINT no_room").await;
    database.until_unused().await;
    let report = copy(database.url(), &target).await.unwrap();
    let count =
        |name| report.split(name).nth(1).unwrap().split([',', ')']).next().unwrap().parse::<u32>().unwrap();
    assert!(count("rows written: ") + 201 < count("rows verified: "), "{report}");

    let failed_at = "SELECT tailwater.micros(failed_at) FROM tailwater.outbox_failures";
    assert_eq!(target.count(failed_at).await, database.count(failed_at).await);
    assert_eq!(target.count("SELECT tailwater.publish_text('s/2', '!')").await, last_id + 1);
    let mut server = Deployment::on_database(target.clone(), 1, Node::builder()).await;
    eventually("both messages arrive", async || server.stream("s/2", TEXT).text().await == "first and more!")
        .await;
    let texts =
        join_all((3..200).map(async |number| server.stream(&format!("s/{number}"), TEXT).text().await)).await;
    assert!(texts.iter().all(|text| text == "first"));
    assert_eq!(server.rows("ephemeral").await, 1);
    eventually("the idle stream is closed", async || server.rows("streams WHERE closed").await == 1).await;

    let complaint = copy(stop(&mut server).await.url(), &Database::fresh().await).await.unwrap_err();
    assert!(complaint.contains("it has shards, which cannot be copied"), "{complaint}");
}
