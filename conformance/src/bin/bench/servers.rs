//! Starts the servers under test. Each workload gets new ones, on empty stores.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use clap::ValueEnum;
use futures_util::future::{join_all, try_join_all};
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use rustix::process::Signal;
use tailwater_conformance::{Database, HURRY, Node, NodeBuilder, Port, Postgres, Process};
use tokio::runtime::Runtime;

use crate::http::Target;
use crate::options::Options;
use crate::proxy::Proxy;

const ADDED_ROUND_TRIP: Duration = Duration::from_millis(2);

/// By default a stream keeps only 1 MiB of ephemeral data, too little to read a run back.
const KEEP_EPHEMERAL: &str = r#"
[[streams.rules]]
glob = "**"
mode = "durable"
window = { max_age = "1h", max_bytes = "64GiB" }
"#;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// An axum handler that does nothing: the ceiling
    Nothing,
    /// The crate durable-streams 0.1.5, in its default durable mode
    Peer,
    /// One Tailwater node on PostgreSQL
    Postgres,
    /// Two nodes on one database
    TwoNodes,
    /// One node, with 2 ms added to each round trip to PostgreSQL
    Delayed,
    /// One node on SQLite
    Sqlite,
    /// One node on PostgreSQL, with ephemeral appends
    Ephemeral,
    #[value(skip)]
    Url,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().as_ref().map_or("url", |value| value.get_name()))
    }
}

pub struct Server {
    pub kind: Kind,
    /// One for each node.
    pub targets: Vec<Target>,
    pub nodes: Vec<Node>,
    pub proxy: Option<Proxy>,
    database: Option<Database>,
    peer: Option<Peer>,
    nothing: Option<Nothing>,
    /// The processes of the server that this one [shares](Self::share).
    shared_pids: Vec<u32>,
}

impl Server {
    fn empty(kind: Kind) -> Self {
        let (targets, nodes, proxy, database, peer, nothing, shared_pids) = Default::default();
        Self { kind, targets, nodes, proxy, database, peer, nothing, shared_pids }
    }

    /// One node or two, on a database that the caller has made.
    pub async fn on(database: Database, kind: Kind) -> Self {
        let count = if kind == Kind::TwoNodes { 2 } else { 1 };
        let nodes = join_all((0..count).map(|_| Node::builder().database(&database).start())).await;
        let targets = nodes.iter().map(|node| Target::at(node.address())).collect();
        Self { nodes, targets, database: Some(database), ..Self::empty(kind) }
    }

    /// A second handle, for another set of streams. The processes still end when `self` is dropped.
    pub fn share(&self) -> Self {
        let (targets, database) = (self.targets.clone(), self.database.clone());
        Self { targets, database, shared_pids: self.pids(), ..Self::empty(self.kind) }
    }

    pub fn target(&self) -> &Target {
        &self.targets[0]
    }

    /// The second node, if there is one.
    pub fn other_target(&self) -> &Target {
        self.targets.get(1).unwrap_or(self.target())
    }

    pub fn database(&self) -> Result<&Database> {
        self.database.as_ref().context("the server has no database")
    }

    /// As the nodes have it: through the proxy, if there is one.
    pub fn database_url(&self) -> Result<String> {
        let mut url = url::Url::parse(self.database()?.url())?;
        if let Some(proxy) = &self.proxy {
            url.set_port(Some(proxy.address.port())).ok().context("the database's URL takes no port")?;
        }
        Ok(url.into())
    }

    pub fn pids(&self) -> Vec<u32> {
        let peer = self.peer.iter().map(|peer| peer.process.pid());
        self.nodes.iter().map(Node::pid).chain(peer).chain(self.shared_pids.iter().copied()).collect()
    }

    /// Restarts the nodes with this TOML file.
    pub async fn reconfigure(&mut self, toml: &str) {
        self.nodes.iter_mut().for_each(|node| node.set_config(toml));
        self.forget().await;
    }

    /// Waits until a query counts none.
    pub async fn until_none(&self, rows: &str) -> Result<()> {
        while self
            .database()?
            .count(&format!("SELECT count(*) FROM (SELECT FROM tailwater.{rows} LIMIT 1) AS any_row"))
            .await
            > 0
        {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }

    /// Has a closed stream's rows packed now, on PostgreSQL, and tidies up after that as autovacuum would.
    pub async fn pack(&self) -> Result<()> {
        self.database()?.execute(HURRY).await;
        self.until_none("work WHERE task = 3").await?;
        self.database()?.execute("VACUUM ANALYZE").await;
        self.database()?.execute("CHECKPOINT").await;
        Ok(())
    }

    /// Restarts Tailwater's nodes, which empties their caches and resets their peak memory.
    pub async fn forget(&mut self) {
        for node in &mut self.nodes {
            node.stop().await;
            node.restart().await;
        }
    }
}

pub struct Servers {
    options: Options,
    selected: Vec<Kind>,
    peer: Option<PathBuf>,
    config: String,
    /// With a database from which to drop the others.
    postgres: Option<(Postgres, Database)>,
    databases: Mutex<Vec<Database>>,
}

impl Servers {
    pub async fn new(options: &Options) -> Result<Self> {
        let selected = options.servers();
        let mut servers = Self {
            options: options.clone(),
            peer: None,
            config: String::new(),
            postgres: None,
            databases: Mutex::default(),
            selected,
        };
        if let Some(file) = &options.config {
            servers.config = fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
        }
        if servers.has(Kind::Peer) {
            let peer = options.peer.as_ref().context("name the peer's binary with --peer")?;
            servers.peer = Some(fs::canonicalize(peer).with_context(|| format!("no peer at {peer:?}"))?);
        }
        if [Kind::Postgres, Kind::TwoNodes, Kind::Delayed, Kind::Ephemeral]
            .iter()
            .any(|kind| servers.has(*kind))
        {
            let settings = options.postgres_setting.iter();
            let postgres = settings.fold(Postgres::builder(), |it, (name, value)| it.setting(name, value));
            let postgres = postgres.start().await;
            let own = postgres.database().await;
            let off = "SELECT count(*) FROM pg_settings
                       WHERE name IN ('fsync', 'synchronous_commit', 'full_page_writes') AND setting = 'off'";
            ensure!(own.count(off).await == 0, "fsync, synchronous_commit and full_page_writes must stay on");
            servers.postgres = Some((postgres, own));
        }
        Ok(servers)
    }

    /// The same selection, on another instance of PostgreSQL.
    pub async fn on_another_postgres(&self) -> Result<Self> {
        Self::new(&self.options).await
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.selected.contains(&kind)
    }

    /// Starts those of `kinds` that were selected.
    pub async fn start(&self, kinds: &[Kind]) -> Result<Vec<Server>> {
        let kinds = kinds.iter().filter(|kind| self.has(**kind));
        try_join_all(
            kinds.map(|kind| self.start_one(*kind, (*kind == Kind::Delayed).then_some(ADDED_ROUND_TRIP))),
        )
        .await
    }

    /// With a `delay`, even of zero, nodes reach PostgreSQL through a [`Proxy`].
    pub async fn start_one(&self, kind: Kind, delay: Option<Duration>) -> Result<Server> {
        let rules = if kind == Kind::Ephemeral { KEEP_EPHEMERAL } else { "" };
        self.start_with(kind, delay, Node::builder().config(&format!("{}{rules}", self.config))).await
    }

    /// With the workload's own settings, in place of `--config`.
    pub async fn start_with(&self, kind: Kind, delay: Option<Duration>, node: NodeBuilder) -> Result<Server> {
        let mut server = Server::empty(kind);
        match kind {
            Kind::Url => server.targets.extend(self.options.url.clone()),
            Kind::Nothing => server.targets.push(server.nothing.insert(Nothing::start()?).target.clone()),
            Kind::Peer => {
                let peer = Peer::start(self.peer.as_ref().context("no peer")?).await;
                server.targets.push(Target::at(server.peer.insert(peer).port.address()));
            }
            Kind::Sqlite => server.nodes.push(node.start().await),
            Kind::Postgres | Kind::TwoNodes | Kind::Delayed | Kind::Ephemeral => {
                let (postgres, _) = self.postgres.as_ref().context("no PostgreSQL")?;
                let database = postgres.database().await;
                self.databases.lock().push(database.clone());
                server.database = Some(database);
                server.proxy = delay.map(|delay| Proxy::start(postgres.address(), delay)).transpose()?;
                let node = node.flag("--database-url", server.database_url()?);
                let count = if kind == Kind::TwoNodes { 2 } else { 1 };
                server.nodes = join_all((0..count).map(|_| node.clone().start())).await;
            }
        }
        server.targets.extend(server.nodes.iter().map(|node| Target::at(node.address())));
        Ok(server)
    }

    /// So that no workload pays for the vacuum or the checkpoint of the one before.
    pub async fn drop_databases(&mut self) {
        let Some((_, own)) = &self.postgres else { return };
        for database in self.databases.get_mut().drain(..) {
            own.execute(&format!("DROP DATABASE {} WITH (FORCE)", database.name())).await;
        }
    }

    pub async fn describe_postgres(&self) -> Result<Option<String>> {
        let Some((_, own)) = &self.postgres else { return Ok(None) };
        let query = sqlx::query_scalar(
            "SELECT format('PostgreSQL %s, with fsync %s and synchronous_commit %s. Changed from initdb''s settings: %s',
                           current_setting('server_version'), current_setting('fsync'),
                           current_setting('synchronous_commit'),
                           string_agg(name || '=' || current_setting(name), ', '))
             FROM pg_settings
             WHERE source = 'command line' AND name NOT IN ('listen_addresses', 'port', 'unix_socket_directories')",
        );
        Ok(Some(query.fetch_one(&mut own.connect().await).await?))
    }
}

struct Peer {
    process: Process,
    port: Port,
}

impl Peer {
    async fn start(binary: &Path) -> Self {
        let (mut process, port) = (Process::new("peer", Signal::KILL), Port::claim());
        let mut command = Command::new(binary);
        // It has variables that turn durability off.
        command.env_clear().args(["--host", "127.0.0.1", "--data-dir", "data"]);
        process.spawn(command.args(["--port", &port.address().port().to_string()]));
        process.wait_until_ready(|process| process.stdout().contains("listening on")).await;
        Self { process, port }
    }
}

/// Reads each request and answers it, on threads of its own.
struct Nothing {
    target: Target,
    runtime: Option<Runtime>,
}

impl Nothing {
    fn start() -> Result<Self> {
        let answer = async |method: Method, headers: HeaderMap, _body: bytes::Bytes| match method {
            Method::PUT => StatusCode::CREATED,
            _ if headers.contains_key("producer-id") => StatusCode::OK,
            _ => StatusCode::NO_CONTENT,
        };
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let target = Target::at(socket.local_addr()?);
        let runtime = Runtime::new()?;
        let listener = {
            let _inside = runtime.enter();
            socket.listen(1024)?.tap_io(|socket| drop(socket.set_nodelay(true)))
        };
        runtime.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Ok(Self { target, runtime: Some(runtime) })
    }
}

impl Drop for Nothing {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
