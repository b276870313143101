//! Nodes that take requests in turn, and that move data from one age to the next when a test says so.

use std::cell::Cell;
use std::ops::Deref;
use std::time::SystemTime;

use futures_util::future::join_all;
use serde_json::Value;
use tailwater_conformance::{
    AT_ONCE, Database, Deployment, Event, JSON, Node, NodeBuilder, Reply, Request, Setup, Stream, eventually,
};
use tempfile::TempDir;

pub const CLOSE: (&str, &str) = ("stream-closed", "true");
pub const CREATE: (&str, &str) = ("stream-create", "true");
pub const EPHEMERAL: (&str, &str) = ("stream-durability", "ephemeral");
pub const TRIM_ALL: (&str, &str) = ("stream-trim-before", "now");

/// Nothing ends by itself while a test runs, but on the paths that ask for it.
const SETTINGS: &str = "
long_poll_timeout = '10m'
sse_max_age = '0s'
streams.rules = [
    { glob = 'idle/*', idle_close = '1s' },
    { glob = 'brief-keys/*', idempotency_key_max_age = '1s' },
    { glob = '**', window.max_age = '1h' },
]";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Age {
    Rows,
    Packed,
    Archived,
}

impl Age {
    pub const ALL: [Self; 3] = [Self::Rows, Self::Packed, Self::Archived];

    /// Takes data to this age at once, and no further.
    fn config(self) -> String {
        let ageing = match self {
            Self::Rows => "packing.after = '1h'\narchive.after = 'never'",
            Self::Packed => "packing.after = '0s'\narchive.after = 'never'",
            Self::Archived => AT_ONCE,
        };
        format!("{ageing}{SETTINGS}")
    }

    fn table(self) -> &'static str {
        match self {
            Self::Rows => "chunks WHERE true",
            Self::Packed => "segments WHERE object_id IS NULL",
            Self::Archived => "segments WHERE object_id IS NOT NULL",
        }
    }
}

/// A deployment with no load balancer, and with a directory as its archive.
pub struct Server {
    pub deployment: Deployment,
    age: Age,
    _archive: TempDir,
}

impl Server {
    /// Data stays in rows.
    pub async fn start(setup: Setup) -> Self {
        Self::with(setup, Age::Rows, Node::builder()).await
    }

    /// New data goes to `age` at once.
    pub async fn with(setup: Setup, age: Age, node: NodeBuilder) -> Self {
        let database = if setup == Setup::Sqlite { None } else { Some(Database::fresh().await) };
        Self::on(database, age, node).await
    }

    /// Two nodes on this database, or else one on SQLite.
    pub async fn on(database: Option<Database>, age: Age, node: NodeBuilder) -> Self {
        let archive = tempfile::tempdir().unwrap();
        let node =
            node.flag("--archive-url", format!("file://{}", archive.path().display())).config(&age.config());
        let nodes = match &database {
            Some(database) => join_all([0, 1].map(|_| node.clone().database(database).start())).await,
            None => vec![node.start().await],
        };
        let server =
            Self { deployment: Deployment { balancer: None, nodes, database }, age, _archive: archive };
        server.until_swept().await;
        server
    }

    /// New settings have every stream looked at once, which would pack rows that a test has written by then.
    async fn until_swept(&self) {
        if self.age == Age::Rows {
            self.until_rows("sweep WHERE since > 0 AND after IS NULL", 1).await;
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
            self.until_rows(&format!("work WHERE due_at <= {now}"), 0).await;
        }
    }

    /// Takes all younger data to `age`, and from now on new data too. Earlier handles on streams are of no more use.
    pub async fn age_to(&mut self, age: Age) {
        if age != self.age {
            join_all(self.deployment.nodes.iter_mut().map(Node::stop)).await;
            // Or the new settings would wait for the old ones to have had their turn.
            self.execute("UPDATE tailwater.sweep SET since = 0").await;
            self.deployment.nodes.iter_mut().for_each(|node| node.set_config(&age.config()));
            join_all(self.deployment.nodes.iter_mut().map(Node::restart)).await;
            self.age = age;
            self.until_swept().await;
        }
        for younger in Age::ALL.into_iter().take_while(|it| *it != age) {
            self.until_rows(younger.table(), 0).await;
        }
    }

    /// How many rows, packed segments and archived segments the stream has of its own.
    pub async fn stored(&self, path: &str) -> [i64; 3] {
        let of_stream = format!("stream_id IN (SELECT id FROM tailwater.streams WHERE path = '{path}')");
        let mut counts = [0; 3];
        for (count, age) in counts.iter_mut().zip(Age::ALL) {
            *count = self.rows(&format!("{} AND {of_stream}", age.table())).await;
        }
        counts
    }

    /// `ages` is youngest first.
    pub async fn assert_ages(&self, path: &str, ages: &[Age]) {
        let stored = Age::ALL.into_iter().zip(self.stored(path).await);
        assert_eq!(
            Vec::from_iter(stored.filter(|(_, count)| *count > 0).map(|(age, _)| age)),
            ages,
            "{path}"
        );
    }

    pub async fn until_rows(&self, table: &str, count: i64) {
        eventually(&format!("{table} has {count} rows"), async || self.rows(table).await == count).await;
    }

    /// Sends a long-poll, and returns once it waits. No other live reader may come or go meanwhile.
    pub async fn waiting(&self, long_poll: Request) -> impl Future<Output = Reply> + use<> {
        let others = self.live_readers().await;
        let reply = tokio::spawn(long_poll.into_future());
        eventually("the long-poll waits", async || self.live_readers().await > others).await;
        async { reply.await.unwrap() }
    }

    async fn live_readers(&self) -> f64 {
        let mut readers = 0.0;
        for node in &self.nodes {
            let metrics = node.get("/metrics").await.expect(200);
            let count = metrics.text().lines().find_map(|line| line.strip_prefix("tailwater_live_readers "));
            readers += count.unwrap().parse::<f64>().unwrap();
        }
        readers
    }

    pub fn stream(&self, path: &str, content_type: &str) -> Alternating {
        let streams = self.nodes.iter().map(|node| node.stream(path, content_type)).collect();
        Alternating { streams, turn: Cell::new(0) }
    }

    pub async fn create(&self, path: &str, content_type: &str) -> Alternating {
        let stream = self.stream(path, content_type);
        stream.put().await.expect(201);
        stream
    }

    /// A fork of a JSON stream.
    pub async fn fork(&self, path: &str, source: &str, offset: &str) -> Alternating {
        let (fork, source) = (self.stream(path, JSON), format!("/v1/stream/{source}"));
        fork.put()
            .header("stream-forked-from", source)
            .header("stream-fork-offset", offset)
            .await
            .expect(201);
        fork
    }

    /// The stream's entry in the listing.
    pub async fn listed(&self, path: &str) -> Value {
        let listing = self.node(1).get(&format!("/v1/streams?prefix={path}")).await.expect(200).json();
        assert_eq!(listing["streams"][0]["path"], path);
        listing["streams"][0].clone()
    }
}

impl Deref for Server {
    type Target = Deployment;

    fn deref(&self) -> &Deployment {
        &self.deployment
    }
}

/// A [`Stream`] that is reached through the next node each time that it is used.
pub struct Alternating {
    streams: Vec<Stream>,
    turn: Cell<usize>,
}

impl Deref for Alternating {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.streams[self.turn.replace(self.turn.get() + 1) % self.streams.len()]
    }
}

/// Sends them all at once.
pub async fn race(requests: impl Iterator<Item = Request>) -> Vec<Reply> {
    join_all(requests.map(IntoFuture::into_future)).await
}

/// The JSON messages of all the data events.
pub fn messages_in(events: &[Event]) -> Vec<Value> {
    let data = events.iter().filter(|event| event.name == "data");
    data.flat_map(|event| event.json().as_array().unwrap().clone()).collect()
}

pub fn percent_encoded(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// The lower-case items of a header that is a list, over all its lines.
pub fn items(reply: &Reply, header: &str) -> Vec<String> {
    let lines = reply.headers.get_all(header).into_iter().map(|line| line.to_str().unwrap());
    lines.flat_map(|line| line.split(',')).map(|item| item.trim().to_lowercase()).collect()
}
