//! A restored backup takes a stream back in time. No offset may come to mean what is written afterwards.

use std::fs;

use sqlx::Connection;
use tailwater_conformance::{Database, Deployment, Endpoint, Node, Postgres, Setup, Stream, TEXT, output_of};

/// A stream, and offsets into it from either side of the backup.
struct Timeline {
    stream: Stream,
    early: String,
    at_backup: String,
    lost: Vec<String>,
}

impl Timeline {
    async fn before_backup(endpoint: &Endpoint) -> Self {
        let stream = endpoint.create("log", TEXT).await;
        let (early, at_backup) = (stream.append("one ").await, stream.append("two ").await);
        Self { stream, early, at_backup, lost: Vec::new() }
    }

    async fn after_backup(&mut self) {
        self.lost = vec![self.stream.append("lost ").await, self.stream.append("gone ").await];
        // Often enough for every node to have it in its cache.
        for _ in 0..6 {
            assert_eq!(self.read(&self.at_backup).await, "lost gone ");
        }
    }

    /// The stream grows to the very positions that were lost, and then past them.
    async fn after_restore(&mut self, endpoint: &Endpoint) {
        self.stream = self.stream.via(endpoint);
        assert_eq!(self.stream.text().await, "one two ");
        self.stream.get(&format!("offset={}", self.lost[0])).await.expect_error(410, "STALE_OFFSET");
        let mut grown = String::new();
        for word in ["anew ", "more ", "further"] {
            self.stream.append(word).await;
            grown += word;
            for _ in 0..2 {
                assert_eq!(self.read(&self.at_backup).await, grown);
            }
            assert_eq!(self.read(&self.early).await, format!("two {grown}"));
            for lost in &self.lost {
                for live in ["", "&live=long-poll", "&live=sse"] {
                    self.stream.get(&format!("offset={lost}{live}")).await.expect_error(410, "STALE_OFFSET");
                }
            }
        }
    }

    async fn read(&self, offset: &str) -> String {
        self.stream.get(&format!("offset={offset}")).await.expect(200).text().to_owned()
    }
}

const DUMP: &str = "--format=custom --schema=tailwater --file=backup";

/// With `DELETE`, which unlike `TRUNCATE` leaves each table its file.
async fn restore_only_the_data(postgres: &Postgres, database: &Database) {
    let empty = "DO $$ DECLARE name text; BEGIN
                 FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'tailwater' LOOP
                     EXECUTE format('DELETE FROM tailwater.%I', name);
                 END LOOP; END $$";
    database.execute(empty).await;
    postgres.run(database, "pg_restore", "--data-only --single-transaction backup").await;
}

#[tokio::test]
async fn the_data_of_one_dump_restored_twice_into_emptied_tables() {
    let postgres = Postgres::start().await;
    let database = postgres.database().await;
    let mut node = Node::builder().database(&database).start().await;

    let mut timeline = Timeline::before_backup(&node).await;
    postgres.run(&database, "pg_dump", DUMP).await;
    timeline.after_backup().await;
    for _ in 0..2 {
        node.stop().await;
        restore_only_the_data(&postgres, &database).await;
        node.restart().await;
        timeline.after_restore(&node).await;
        timeline.lost.push(timeline.stream.tail().await);
    }
}

#[tokio::test]
async fn a_dump_from_before_an_upgrade() {
    let postgres = Postgres::start().await;
    let database = postgres.database().await;
    database.execute(include_str!("../release/format-1/postgres.sql")).await;
    postgres.run(&database, "pg_dump", DUMP).await;
    let mut node = Node::builder().database(&database).start().await;
    let mut lost = Vec::new();
    for _ in 0..3 {
        let stream = node.stream("log", TEXT);
        let offset = stream.append("anew").await;
        for lost in &lost {
            stream.get(&format!("offset={lost}")).await.expect_error(410, "STALE_OFFSET");
        }
        lost.push(offset);
        node.stop().await;
        database.execute("DROP SCHEMA tailwater CASCADE").await;
        postgres.run(&database, "pg_restore", "--single-transaction backup").await;
        node.restart().await;
    }
}

#[tokio::test]
async fn a_head_stays_small_through_many_restarts_and_its_offsets_stay_good() {
    let database = Database::fresh().await;
    let node = Node::builder().database(&database).start().await;
    let (stream, fork) = (node.create("log", TEXT).await, node.stream("fork", TEXT));
    let (mut offsets, mut sizes) = (Vec::new(), Vec::new());
    for restart in 0..60 {
        // As a restart of the database would, this tells the head that data may have been lost.
        database.execute("UPDATE tailwater.streams SET boot = boot + 1, version = version + 1").await;
        offsets.push(stream.append("x").await);
        sizes.push(database.count("SELECT max(length(history))::bigint FROM tailwater.streams").await);
        if restart == 29 {
            fork.put().header("stream-forked-from", stream.path()).await.expect(201);
        }
    }
    assert!(
        sizes[..20].iter().max() > sizes.first() && sizes.iter().all(|size| *size <= 17 * 17),
        "{sizes:?}"
    );
    for (before, offset) in offsets.iter().enumerate() {
        let query = format!("offset={offset}");
        assert_eq!(stream.get(&query).await.expect(200).text().len(), 59 - before);
        match 29usize.checked_sub(before) {
            Some(rest) => assert_eq!(fork.get(&query).await.expect(200).text().len(), rest),
            None => assert!(matches!(fork.get(&query).await.status, 400 | 410)),
        }
    }
    let late = node.stream("late", TEXT);
    let from =
        late.put().header("stream-forked-from", stream.path()).header("stream-fork-offset", &offsets[2]);
    from.await.expect(201);
    assert_eq!(late.get(&format!("offset={}", offsets[0])).await.expect(200).text(), "xx");
}

#[tokio::test]
async fn a_dump_restored_under_running_nodes() {
    let postgres = Postgres::start().await;
    let database = postgres.database().await;
    let server = Deployment::on_database(database.clone(), 2, Node::builder()).await;

    let mut timeline = Timeline::before_backup(&server).await;
    postgres.run(&database, "pg_dump", DUMP).await;
    timeline.after_backup().await;
    let mut live = timeline.stream.sse("now").await;
    postgres.run(&database, "pg_restore", "--clean --single-transaction backup").await;
    timeline.after_restore(&server).await;

    // A reader that was waiting in the lost part is told, and is given nothing of the new.
    let mut last = None;
    while let Some(event) = live.next().await {
        assert_ne!(event.name, "data", "{event:?}");
        last = Some(event);
    }
    assert!(last.as_ref().is_some_and(|event| event.data.contains("STALE_OFFSET")), "{last:?}");
}

#[tokio::test]
async fn a_copy_of_postgresqls_files_restored_under_running_nodes() {
    let mut postgres = Postgres::start().await;
    let node = Node::builder().config("database_wait = \"60s\"");
    let server = Deployment::on_database(postgres.database().await, 2, node).await;
    let (data, backup) = (postgres.data_dir(), postgres.data_dir().with_file_name("backup"));

    let mut timeline = Timeline::before_backup(&server).await;
    // Taken without a restart, so that what is lost belongs to the same run as what is kept.
    let mut copy = postgres.command("pg_basebackup");
    copy.args(["--checkpoint=fast", "--no-sync", "--pgdata"]).arg(&backup);
    output_of(copy).await;
    timeline.after_backup().await;
    postgres.stop().await;
    fs::remove_dir_all(&data).and_then(|()| fs::rename(&backup, &data)).unwrap();
    postgres.restart().await;
    timeline.after_restore(&server).await;
}

#[tokio::test]
async fn a_copy_of_sqlites_file() {
    let mut server = Deployment::start(Setup::Sqlite).await;
    let (data, backup) = (server.node(0).data_dir(), server.node(0).data_dir().with_file_name("backup.db"));

    let mut timeline = Timeline::before_backup(&server).await;
    let mut sqlite = server.sqlite().await;
    sqlx::query("VACUUM INTO $1").bind(backup.to_str()).execute(&mut sqlite).await.unwrap();
    sqlite.close().await.unwrap();
    timeline.after_backup().await;
    server.nodes[0].stop().await;
    fs::remove_dir_all(&data).and_then(|()| fs::create_dir(&data)).unwrap();
    fs::rename(backup, data.join("tailwater.db")).unwrap();
    server.nodes[0].restart().await;
    timeline.after_restore(&server).await;
}
