//! Opening a store: migrations, locks and TLS.

use tailwater_conformance::{Database, Deployment, Node, Postgres, Setup, TEXT};

use crate::command::expect_refusal;

/// What a later release would have recorded.
fn from_the_future(table: &str) -> String {
    format!(
        "INSERT INTO {table} (version, description, success, checksum, execution_time)
         SELECT 99999999999999, 'from the future', success, checksum, 0 FROM {table} LIMIT 1"
    )
}

#[tokio::test]
async fn nodes_can_start_together_on_an_empty_database() {
    for _ in 0..3 {
        let server = Deployment::on_database(Database::fresh().await, 5, Node::builder()).await;
        let stream = server.create("log", TEXT).await;
        for node in &server.nodes {
            stream.via(node).append("x").await;
        }
        assert_eq!(stream.text().await, "xxxxx");
    }
}

#[tokio::test]
async fn it_shares_a_database_and_needs_no_superuser() {
    let database = Database::fresh().await;
    let name = database.name();
    database
        .execute(&format!(
            "CREATE ROLE {name} LOGIN PASSWORD 'secret'; GRANT CREATE ON DATABASE {name} TO {name};
             CREATE TABLE streams (id int); CREATE TABLE _sqlx_migrations (id int)"
        ))
        .await;
    let address = database.url().split_once('@').unwrap().1;
    let node =
        Node::builder().flag("--database-url", format!("postgres://{name}:secret@{address}")).start().await;
    node.create("log", TEXT).await.append("x").await;

    let outside = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace";
    assert_eq!(database.count(outside).await, 2);
    assert_eq!(database.count("SELECT count(*) FROM tailwater.streams").await, 1);
}

#[tokio::test]
async fn a_newer_postgres_database_is_refused() {
    let database = Database::fresh().await;
    Node::builder().database(&database).start().await.stop().await;
    database.execute(&from_the_future("tailwater.migrations")).await;
    expect_refusal(Node::builder().database(&database), &["newer"]).await;
}

#[tokio::test]
async fn a_newer_sqlite_file_is_refused() {
    let mut server = Deployment::start(Setup::Sqlite).await;
    server.nodes[0].stop().await;
    let insert = sqlx::raw_sql(sqlx::AssertSqlSafe(from_the_future("migrations")));
    insert.execute(&mut server.sqlite().await).await.unwrap();
    expect_refusal(Node::builder().flag("--data-dir", server.node(0).data_dir()), &["newer"]).await;
}

#[tokio::test]
async fn a_data_directory_has_one_node_at_a_time() {
    let mut first = Node::builder().start().await;
    let stream = first.create("log", TEXT).await;
    let second = Node::builder().flag("--data-dir", first.data_dir());
    expect_refusal(second.clone(), &[first.data_dir().to_str().unwrap(), "another"]).await;
    stream.append("undisturbed").await;

    first.kill().await;
    let second = second.start().await;
    assert_eq!(stream.via(&second).text().await, "undisturbed");
}

#[tokio::test]
async fn postgres_is_reached_over_verified_tls() {
    let postgres = Postgres::builder().tls().start().await;
    let database = postgres.database().await;
    let with = |query: &str| Node::builder().flag("--database-url", format!("{}?{query}", database.url()));

    let verified = format!("sslmode=verify-full&sslrootcert={}", postgres.root_certificate().display());
    let (writer, reader) = (with(&verified).start().await, with("sslmode=require").start().await);
    let stream = writer.create("log", TEXT).await;
    let mut sse = stream.via(&reader).sse("-1").await;
    stream.append("private").await;
    assert_eq!(sse.next_data().await.0.data, "private");

    let impatient = r#"database_wait = "1s""#;
    expect_refusal(with("sslmode=verify-full").config(impatient), &["certificate"]).await;
    expect_refusal(with("sslmode=disable").config(impatient), &["no encryption"]).await;
}
