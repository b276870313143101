//! `tailwater migrate --shards`.

use tailwater_conformance::{Citus, Database, Deployment, Node, TEXT, tailwater};

/// What the command printed, or its complaint.
async fn migrate(database: &Database, flags: &str) -> Result<String, String> {
    let mut command = tokio::process::Command::from(tailwater());
    let output = command
        .args(["migrate", "--database-url", database.url()])
        .args(flags.split_whitespace())
        .output()
        .await
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[track_caller]
fn refused(outcome: Result<String, String>, cause: &str) {
    let complaint = outcome.unwrap_err();
    assert!(complaint.contains(cause), "{complaint}");
}

#[tokio::test]
async fn it_says_why_it_will_not_and_leaves_the_database_alone() {
    let database = Database::fresh().await;
    refused(migrate(&database, "--shards 4").await, "does not have Citus");
    assert_eq!(database.count("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'tailwater%'").await, 0);
    for count in ["0", "257", "many"] {
        refused(migrate(&database, &format!("--shards {count}")).await, "a number from 1 to 256");
    }

    let mut server = Deployment::on_database(database.clone(), 1, Node::builder()).await;
    refused(migrate(&database, "--shards 4 --test-without-citus").await, "is connected to it");
    server.create("log", TEXT).await.append("kept").await;
    server.nodes[0].stop().await;
    refused(migrate(&database, "--shards 4 --test-without-citus").await, "it holds streams");
    server.nodes[0].restart().await;
    assert_eq!(server.stream("log", TEXT).text().await, "kept");
}

#[tokio::test]
async fn it_goes_on_after_a_failure_and_can_be_repeated_with_the_same_number() {
    let (database, flags) = (Database::fresh().await, "--test-without-citus --shards 3");
    database.execute("CREATE SCHEMA tailwater_2").await;
    refused(migrate(&database, flags).await, r#"schema "tailwater_2" already exists"#);
    database.execute("DROP SCHEMA tailwater_2").await;
    database.until_unused().await;
    assert!(migrate(&database, flags).await.unwrap().contains("shards: 3"));

    let server = Deployment::on_database(database.clone(), 1, Node::builder()).await;
    server.create("log", TEXT).await.append("kept").await;
    assert!(migrate(&database, flags).await.unwrap().contains("shards: 3"));
    refused(migrate(&database, "--test-without-citus --shards 4").await, "it has 3 shards");
    assert_eq!(server.stream("log", TEXT).text().await, "kept");
}

#[tokio::test]
async fn a_role_that_may_only_use_the_tables_serves_shards_and_forks() {
    let (database, role) = (Database::fresh().await, format!("node_{}", fastrand::u64(..)));
    migrate(&database, "").await.unwrap();
    let grants = "USAGE ON SCHEMA tailwater TO {0}; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA tailwater TO {0}";
    database
        .execute(&format!("CREATE ROLE {role} LOGIN PASSWORD 'p'; GRANT {}", grants.replace("{0}", &role)))
        .await;
    database.until_unused().await;
    migrate(&database, "--test-without-citus --shards 4").await.unwrap();

    let url = format!("postgres://{role}:p@{}/{}", database.address(), database.name());
    let node = Node::builder().flag("--database-url", url).start().await;
    let source = node.create("source", TEXT).await;
    source.append("shared").await;
    for number in 0..8 {
        let fork = node.stream(&format!("fork/{number}"), TEXT);
        fork.put().header("stream-forked-from", source.path()).await.expect(201);
        assert_eq!(fork.text().await, "shared");
        fork.delete().await.expect(204);
    }
}

#[tokio::test]
#[ignore = "needs Citus: run conformance/citus"]
async fn a_url_that_leads_to_a_worker_is_refused() {
    let citus = Citus::start(1).await;
    let database = citus.database().await.with_shards(2, &[]).await;
    let refusal = Node::builder().database(&database.at(citus.workers[0].address())).refusal().await;
    assert!(refusal.contains("the URL must lead to the coordinator"), "{refusal}");
}
