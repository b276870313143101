//! Objects are rewritten and deleted, but never while a backup or a copy of the database may need them.

use tailwater_conformance::{
    AT_ONCE, BINARY, Bucket, Deployment, HURRY, Node, Postgres, Setup, Trouble, eventually, on_each_store,
};

use crate::kit::{PACK_AT_ONCE, archiving, finished, noise, until_archived, until_rows, verify};

on_each_store!(an_object_that_is_mostly_dead_is_rewritten_and_then_deleted, a_killed_upload_leaves_no_object);

const DEAD: &str = "objects WHERE dead_at IS NOT NULL";

async fn until_objects(server: &Deployment, bucket: &Bucket, count: usize) {
    until_rows(server, "objects", count as i64).await;
    assert_eq!(bucket.objects().await.len(), count);
}

async fn an_object_that_is_mostly_dead_is_rewritten_and_then_deleted(setup: Setup) {
    let bucket = Bucket::start().await;
    let mut server = Deployment::with_nodes(setup, bucket.attach(Node::builder()).config(PACK_AT_ONCE)).await;
    for (path, len) in [("large", 9000), ("small", 1000)] {
        finished(&server, path, &noise(0, len)).await;
    }
    until_rows(&server, "chunks", 0).await;
    server.restart_with(AT_ONCE).await;
    until_archived(&server).await;
    assert!(matches!(bucket.objects().await[..], [(_, 10_000..)]));

    server.stream("large", BINARY).delete().await.expect(204);
    eventually("only the small one is left", async || matches!(bucket.objects().await[..], [(_, ..2000)]))
        .await;
    assert_eq!(server.stream("small", BINARY).bytes().await, noise(0, 1000));
    server.stream("small", BINARY).delete().await.expect(204);
    until_objects(&server, &bucket, 0).await;
}

async fn a_killed_upload_leaves_no_object(setup: Setup) {
    let bucket = Bucket::start().await;
    let mut server = archiving(setup, &bucket, "").await;
    bucket.set_trouble(Trouble::HangingOnReads);
    finished(&server, "log", b"data").await;
    eventually("the object is stored", async || bucket.troubled() > 0).await;
    server.nodes[0].kill().await;
    let [(abandoned, _)] = &bucket.objects().await[..] else { panic!("not one object") };
    bucket.set_trouble(Trouble::None);

    server.execute("UPDATE tailwater.objects SET created_at = 0").await;
    server.nodes[0].restart().await;
    eventually("it is deleted", async || {
        // A restart of SQLite would otherwise hold it for an hour.
        server.execute(&format!("UPDATE tailwater.archive SET hold_until = 0; {HURRY}")).await;
        matches!(&bucket.objects().await[..], [(key, _)] if key != abandoned)
    })
    .await;
    until_archived(&server).await;
    assert_eq!(server.stream("log", BINARY).text().await, "data");
}

#[tokio::test]
async fn a_restored_backup_finds_its_objects() {
    let (postgres, bucket) = tokio::join!(Postgres::start(), Bucket::start());
    let (database, node) = (postgres.database().await, bucket.attach(Node::builder()));
    let mut server = Deployment::on_database(
        database.clone(),
        1,
        node.config("packing.after = '0s'\narchive.after = '0s'"),
    )
    .await;
    let stream = finished(&server, "log", b"precious").await;
    until_archived(&server).await;
    postgres.run(&database, "pg_dump", "--format=custom --file=backup").await;

    stream.delete().await.expect(204);
    finished(&server, "later", b"lost").await;
    eventually("the object waits to be deleted", async || {
        server.execute(HURRY).await;
        server.rows(DEAD).await == 1 && server.rows("segments WHERE object_id IS NOT NULL").await == 1
    })
    .await;
    let in_34_days = "work WHERE task = 5 AND due_at > tailwater.micros(now() + '34 days')";
    eventually("it is queued for later", async || server.rows(in_34_days).await > 0).await;

    server.nodes[0].stop().await;
    postgres.run(&database, "pg_restore", "--clean --single-transaction backup").await;
    server.nodes[0].restart().await;
    assert_eq!(stream.via(&server).text().await, "precious");
    let (code, report) = verify(&bucket, &server).await;
    assert!(code == 0 && report.matches("is not known to this database").count() == 1, "{report}");
}

#[tokio::test]
async fn a_copy_of_the_database_leaves_the_originals_objects_alone() {
    let (postgres, bucket) = tokio::join!(Postgres::start(), Bucket::start());
    let (first, second) = (postgres.database().await, postgres.database().await);
    let node = bucket.attach(Node::builder()).config(AT_ONCE);
    let mut original = Deployment::on_database(first.clone(), 1, node.clone()).await;
    let stream = finished(&original, "log", b"precious").await;
    until_archived(&original).await;
    postgres.run(&first, "pg_dump", "--format=custom --file=backup").await;
    postgres.run(&second, "pg_restore", "backup").await;

    let copy = Deployment::on_database(second, 1, node).await;
    assert_eq!(stream.via(&copy).text().await, "precious");
    stream.via(&copy).delete().await.expect(204);
    until_rows(&copy, DEAD, 1).await;
    // What the copy makes is its own to delete.
    let own = finished(&copy, "own", b"scratch").await;
    until_archived(&copy).await;
    own.delete().await.expect(204);
    until_objects(&copy, &bucket, 1).await;

    // Hours pass, in which each writes its marker.
    let pass_time = async |server: &Deployment| {
        server.execute(&format!("UPDATE tailwater.archive SET hold_until = 0; {HURRY}")).await;
        until_rows(server, "work WHERE due_at < 0", 0).await;
    };
    for server in [&original, &copy] {
        pass_time(server).await;
        eventually("it warns", async || server.node(0).logs().contains("a copy of this database")).await;
    }
    assert_eq!(bucket.objects().await.len(), 1);
    assert_eq!(stream.text().await, "precious");

    // The copy has taken the original's place.
    original.nodes[0].stop().await;
    pass_time(&copy).await;
    until_objects(&copy, &bucket, 0).await;
}
