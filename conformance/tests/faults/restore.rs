//! A restored backup takes a stream back in time. No offset may come to mean what is written afterwards.

use std::fs;

use sqlx::Connection;
use tailwater_conformance::{Deployment, Endpoint, Node, Postgres, Setup, Stream, TEXT, output_of};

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

#[tokio::test]
async fn a_dump_restored_under_running_nodes() {
    let postgres = Postgres::start().await;
    let database = postgres.database().await;
    let server = Deployment::on_database(database.clone(), 2, Node::builder()).await;
    let run = async |program: &str, arguments: &str| {
        let mut command = postgres.command(program);
        command.args(["--dbname", database.name()]).args(arguments.split(' '));
        output_of(command).await;
    };

    let mut timeline = Timeline::before_backup(&server).await;
    run("pg_dump", "--format=custom --schema=tailwater --file=backup").await;
    timeline.after_backup().await;
    let mut live = timeline.stream.sse("now").await;
    run("pg_restore", "--clean --single-transaction backup").await;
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
