//! `tailwater copy`, from SQLite to PostgreSQL.

use std::{fs, path::Path};

use futures_util::{StreamExt, stream};
use http::Method;
use tailwater_conformance::{
    AT_ONCE, BINARY, Bucket, Database, Deployment, Node, Pooler, Setup, TEXT, eventually, tailwater,
};

use crate::snapshot::Snapshot;
use crate::stored::reads_as_it_did_and_takes_writes;

/// What the command printed, or its complaint.
pub async fn copy(from: impl AsRef<Path>, to: &Database) -> Result<String, String> {
    to.until_unused().await;
    copy_at_once(from, to.url()).await
}

pub async fn copy_at_once(from: impl AsRef<Path>, url: &str) -> Result<String, String> {
    let mut command = tokio::process::Command::from(tailwater());
    let output =
        command.arg("copy").arg("--from").arg(from.as_ref()).args(["--to", url]).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

async fn stopped_with_a_stream(path: &str, text: &str) -> Deployment {
    let mut source = Deployment::start(Setup::Sqlite).await;
    source.create(path, TEXT).await.append(text.to_owned()).await;
    source.nodes[0].stop().await;
    source
}

/// Makes the schema, in which the body of a trigger then runs before each insert into the table.
async fn with_trigger(table: &str, body: &str) -> Database {
    let database = Database::fresh().await;
    Node::builder().database(&database).start().await.stop().await;
    let sql = format!(
        "CREATE FUNCTION fault() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$;
         CREATE TRIGGER fault BEFORE INSERT ON tailwater.{table} FOR EACH ROW EXECUTE FUNCTION fault()"
    );
    database.execute(&sql).await;
    database
}

#[tokio::test]
async fn a_copy_of_format_1_reads_as_the_original_did_and_takes_writes() {
    let (snapshot, directory) = (Snapshot::new("format-1", Setup::Sqlite), tempfile::tempdir().unwrap());
    fs::copy(&snapshot.store, directory.path().join("tailwater.db")).unwrap();
    let database = Database::fresh().await;
    copy(&directory, &database).await.unwrap();
    let server = Deployment::on_database(database, 1, Node::builder()).await;
    reads_as_it_did_and_takes_writes(&snapshot, &server).await;
}

#[tokio::test]
async fn data_of_every_age_and_all_that_goes_with_it_is_copied_through_a_pooler() {
    const SIGNING_KEYS: &str = "/v1/stream/__ds/jwks.json";
    let bucket = Bucket::start().await;
    let mut source =
        Deployment::with_nodes(Setup::Sqlite, bucket.attach(Node::builder()).config(AT_ONCE)).await;
    let large = Vec::from_iter((0..9_000_000u32).map(|number| (number % 251) as u8));
    source.create("archived", TEXT).await.post("old").header("stream-closed", true).await.expect(204);
    eventually("it is archived", async || source.rows("segments WHERE object_id IS NOT NULL").await == 1)
        .await;
    source.restart_with("packing.after = '0s'").await;
    source.create("packed/é", BINARY).await.append(large.clone()).await;
    source.stream("packed/é", BINARY).close().await;
    eventually("it is packed", async || source.rows("chunks").await == 0).await;
    source.restart_with("").await;
    source.create("recent", TEXT).await;
    let with_key =
        |server: &Deployment| server.stream("recent", TEXT).post("once").header("idempotency-key", "k");
    let tail = with_key(&source).await.expect(204).header("stream-next-offset").unwrap().to_owned();
    let with_producer = |server: &Deployment| server.stream("recent", TEXT).post("!").producer("p", 1, 0);
    with_producer(&source).await.expect(200);
    let signing_keys = source.get(SIGNING_KEYS).await.expect(200).json();
    source.nodes[0].stop().await;

    let database = Database::fresh().await;
    let pooler = Pooler::start(&database, "pool_mode = transaction").await;
    copy_at_once(source.node(0).data_dir(), pooler.database().url()).await.unwrap();
    let server = Deployment::on_database(database, 1, bucket.attach(Node::builder())).await;
    assert_eq!(server.stream("archived", TEXT).text().await, "old");
    assert!(server.stream("packed/é", BINARY).bytes().await == large);
    with_key(&server).await.expect(204);
    with_producer(&server).await.expect(204);
    assert_eq!(server.stream("recent", TEXT).get(&format!("offset={tail}")).await.expect(200).text(), "!");
    assert_eq!(server.get(SIGNING_KEYS).await.expect(200).json(), signing_keys);
}

#[tokio::test]
async fn a_copy_that_stopped_keeps_nodes_out_and_goes_on_from_there() {
    let mut source = Deployment::start(Setup::Sqlite).await;
    let create = async |number| {
        drop(source.stream(&format!("s/{number}"), TEXT).put().body("first").await.expect(201))
    };
    stream::iter(0..2500).for_each_concurrent(32, create).await;
    source.nodes[0].stop().await;
    let directory = source.node(0).data_dir();
    let database = with_trigger("chunks", "IF nextval('inserts') > 2100 THEN RAISE 'no room'; END IF").await;
    database.execute("CREATE SEQUENCE inserts").await;

    for _ in 0..2 {
        let complaint = copy(&directory, &database).await.unwrap_err();
        assert!(
            complaint.contains("stopped at the table chunks, and can be run again: no room"),
            "{complaint}"
        );
        assert_eq!(database.count("SELECT count(*) FROM tailwater.chunks").await, 2000);
    }
    let refusal = Node::builder().database(&database).refusal().await;
    assert!(refusal.contains("`tailwater copy` has not finished"), "{refusal}");

    // The source goes back into service for a while.
    source.nodes[0].restart().await;
    for path in ["s/7", "s/8", "s/9", "s/10"] {
        source.request(Method::DELETE, &format!("/v1/stream/{path}")).await.expect(204);
    }
    for path in ["s/7", "s/8", "s/9"] {
        source.create(path, TEXT).await.append("second").await;
    }
    source.stream("s/11", TEXT).append(" and more").await;
    source.nodes[0].stop().await;
    database.execute("DROP FUNCTION fault CASCADE").await;
    let report = copy(&directory, &database).await.unwrap();
    assert!(report.contains("streams: 2,499,"), "{report}");

    let server = Deployment::on_database(database, 1, Node::builder()).await;
    for (path, text) in [("s/0", "first"), ("s/7", "second"), ("s/11", "first and more"), ("s/2499", "first")]
    {
        assert_eq!(server.stream(path, TEXT).text().await, text);
    }
    server.stream("s/10", TEXT).head().await.expect(404);
    assert_eq!(server.rows("streams").await, 2499);
}

#[tokio::test]
async fn a_row_that_is_not_stored_as_it_was_sent_fails_the_copy() {
    let source = stopped_with_a_stream("log", "right").await;
    let database = with_trigger("chunks", "NEW.data := 'wrong'").await;
    let complaint = copy(source.node(0).data_dir(), &database).await.unwrap_err();
    assert!(complaint.contains("what was read back differs"), "{complaint}");
    assert_eq!(database.count("SELECT count(*) FROM tailwater.chunks").await, 0);
}

#[tokio::test]
async fn a_damaged_segment_is_named_and_the_rest_can_be_copied_without_it() {
    let mut source = Deployment::with_config(Setup::Sqlite, "packing.after = '0s'").await;
    source.create("broken", TEXT).await.post("old").header("stream-closed", true).await.expect(204);
    eventually("it is packed", async || source.rows("segments").await == 1).await;
    source.nodes[0].stop().await;
    source.execute("UPDATE tailwater.segments SET data = x'00'").await;
    let database = Database::fresh().await;
    let complaint = copy(source.node(0).data_dir(), &database).await.unwrap_err();
    assert!(complaint.contains(r#"a segment of "broken" is damaged"#), "{complaint}");

    source.nodes[0].restart().await;
    source.stream("broken", TEXT).delete().await.expect(204);
    eventually("it is freed", async || source.rows("segments").await == 0).await;
    source.nodes[0].stop().await;
    copy(source.node(0).data_dir(), &database).await.unwrap();
    assert_eq!(database.count("SELECT count(*) FROM tailwater.streams").await, 0);
}

#[tokio::test]
async fn a_source_or_target_that_is_in_use_or_wrong_is_refused_and_left_alone() {
    let (mut source, database) = (stopped_with_a_stream("log", "copied").await, Database::fresh().await);
    let (directory, empty) = (source.node(0).data_dir(), tempfile::tempdir().unwrap());
    let refused = |outcome: Result<String, String>, cause: &str| {
        let complaint = outcome.unwrap_err();
        assert!(complaint.contains(cause) && !complaint.contains("hunter2"), "{complaint}");
    };
    refused(copy(&empty, &database).await, "cannot find tailwater.db in");
    assert_eq!(fs::read_dir(&empty).unwrap().count(), 0);
    refused(copy("mysql://me:hunter2@127.0.0.1/db", &database).await, "--from must start with postgres://");
    refused(copy_at_once(&directory, "another/directory").await, "--to");
    source.nodes[0].restart().await;
    refused(copy(&directory, &database).await, "in use by another tailwater server");
    source.nodes[0].stop().await;

    let mut target = Deployment::on_database(database.clone(), 1, Node::builder()).await;
    target.create("log", TEXT).await.append("its own").await;
    refused(copy_at_once(&directory, database.url()).await, "a node or another copy is connected");
    target.nodes[0].stop().await;
    refused(copy(&directory, &database).await, "already holds streams");
    target.nodes[0].restart().await;
    assert_eq!(target.stream("log", TEXT).text().await, "its own");
}
