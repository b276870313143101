//! A store that a release wrote, and what that release answered from it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use tailwater_conformance::{Database, Deployment, Endpoint, Node, Setup};
use tempfile::TempDir;

/// The headers that say what a stream holds. The others depend on the time, or on settings.
const HEADERS: [&str; 10] = [
    "content-type",
    "etag",
    "stream-closed",
    "stream-durability",
    "stream-expires-at",
    "stream-gap",
    "stream-next-offset",
    "stream-start-offset",
    "stream-ttl",
    "stream-up-to-date",
];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub method: String,
    pub target: String,
    status: u16,
    headers: BTreeMap<String, String>,
    /// An error's code, or else the body: as it is if it is UTF-8, and otherwise in base64.
    body: String,
}

impl Exchange {
    pub async fn with(server: &Endpoint, method: &str, target: &str) -> Self {
        let reply = server.request(method.parse().unwrap(), target).await;
        let header = |name: &&str| Some((name.to_string(), reply.header(name)?.to_owned()));
        let body = match str::from_utf8(&reply.body) {
            Ok(_) if reply.status >= 400 && method == "GET" => reply.error().0,
            Ok(text) => text.to_owned(),
            Err(_) => BASE64_STANDARD.encode(&reply.body),
        };
        let headers = HEADERS.iter().filter_map(header).collect();
        Self { method: method.into(), target: target.into(), status: reply.status, headers, body }
    }

    /// An ETag begins with the stream's id, which is new after a copy into shards.
    pub fn forget_stream_id(&mut self) {
        self.headers.entry("etag".into()).and_modify(|etag| *etag = etag.split_once(':').unwrap().1.into());
    }
}

/// The files of one store in one released format.
pub struct Snapshot {
    pub setup: Setup,
    pub store: PathBuf,
    exchanges: PathBuf,
}

impl Snapshot {
    pub fn new(format: &str, setup: Setup) -> Self {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/release").join(format);
        let store = directory.join(if setup == Setup::Sqlite { "sqlite.db" } else { "postgres.sql" });
        Self { setup, exchanges: store.with_extension("jsonl"), store }
    }

    /// Starts a node on a copy. The directory must outlive it.
    pub async fn open(&self) -> (Deployment, TempDir) {
        let directory = tempfile::tempdir().unwrap();
        if self.setup == Setup::Sqlite {
            fs::copy(&self.store, directory.path().join("tailwater.db")).unwrap();
            let node = Node::builder().flag("--data-dir", directory.path());
            return (Deployment::with_nodes(Setup::Sqlite, node).await, directory);
        }
        let database = Database::fresh().await;
        database.execute(&fs::read_to_string(&self.store).unwrap()).await;
        let server = Deployment::on_database(database, 1, Node::builder()).await;
        tailwater_conformance::eventually("the outbox is empty", async || server.rows("outbox").await == 0)
            .await;
        (server, directory)
    }

    pub fn exchanges(&self) -> Vec<Exchange> {
        let text = fs::read_to_string(&self.exchanges).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn save_exchanges(&self, exchanges: &[Exchange]) {
        let lines = exchanges.iter().map(|exchange| serde_json::to_string(exchange).unwrap() + "\n");
        fs::write(&self.exchanges, lines.collect::<String>()).unwrap();
    }
}
