//! What appends leave behind in the database.

use tailwater_conformance::{Database, HURRY, JSON, Node, eventually};

/// Deleted and outdated row versions are what a held snapshot keeps, and what every later statement would pass over.
#[tokio::test]
async fn plain_appends_update_and_delete_no_row() {
    let database = Database::fresh().await;
    let nodes = [
        Node::builder().database(&database).start().await,
        Node::builder().database(&database).start().await,
    ];
    let stream = nodes[0].stream("log", JSON);
    stream.put().header("stream-ttl", 100).await.expect(201);
    let spy = "CREATE TABLE changed (name text);
               CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql
                   AS 'BEGIN INSERT INTO public.changed VALUES (tg_table_name); RETURN NULL; END';
               DO $$ DECLARE name text; BEGIN
               FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'tailwater' LOOP
                   EXECUTE format('CREATE TRIGGER spy AFTER UPDATE OR DELETE ON tailwater.%I
                                   FOR EACH ROW EXECUTE FUNCTION spy()', name);
               END LOOP; END $$";
    database.execute(spy).await;

    for n in 0..300 {
        let stream = stream.via(&nodes[n / 2 % 2]);
        stream.post("1").producer(&format!("producer-{}", n % 100), 0, n as u64 / 100).await.expect(200);
        stream.post("2").header("stream-seq", format!("{n:03}")).await.expect(204);
    }
    assert_eq!(stream.messages().await.len(), 600);
    assert_eq!(database.count("SELECT count(*) FROM changed").await, 0);
    stream.close().await;
    assert_eq!(database.count("SELECT count(*) FROM changed").await, 1);
}

#[tokio::test]
async fn appends_alone_keep_a_stream_alive_past_its_stored_deadline() {
    let database = Database::fresh().await;
    let node = Node::builder().database(&database).start().await;
    let stream = node.stream("log", JSON);
    stream.put().header("stream-ttl", 3600).await.expect(201);
    stream.append("1").await;
    database.execute(&format!("UPDATE tailwater.streams SET deadline = 1; {HURRY}")).await;
    let overdue = "SELECT count(*) FROM tailwater.work WHERE due_at < 0";
    eventually("upkeep has looked at the stream", async || database.count(overdue).await == 0).await;
    assert_eq!(stream.text().await, "[1]");
}

#[tokio::test]
async fn an_upgrade_gives_way_to_a_long_transaction_and_says_so() {
    let database = Database::fresh().await;
    database.execute(include_str!("../release/format-1/postgres.sql")).await;
    let mut dump = database.connect().await;
    sqlx::raw_sql("BEGIN; LOCK tailwater.chunks IN ACCESS SHARE MODE").execute(&mut dump).await.unwrap();
    let error = Node::builder().database(&database).refusal().await;
    assert!(error.contains("pg_dump") && error.contains("try again"), "{error}");
    drop(dump);
    Node::builder().database(&database).start().await;
}
