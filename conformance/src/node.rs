//! One `tailwater serve` process.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rustix::process::Signal;

use crate::{Database, Endpoint, Port, Process, eventually_some, tailwater};

/// Settings for a node. With no store named, it keeps SQLite in a directory of its own.
#[derive(Debug, Default, Clone)]
pub struct NodeBuilder {
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    config: String,
    /// `None` is the current build.
    binary: Option<PathBuf>,
}

impl NodeBuilder {
    pub fn database(self, database: &Database) -> Self {
        self.flag("--database-url", database.url())
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().to_owned());
        self
    }

    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(name).arg(value)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    /// The text of the node's TOML file.
    pub fn config(mut self, toml: &str) -> Self {
        toml.clone_into(&mut self.config);
        self
    }

    /// Runs another build of `tailwater`, such as a release. The path must be absolute.
    pub fn binary(mut self, path: impl Into<PathBuf>) -> Self {
        self.binary = Some(path.into());
        self
    }

    /// Starts the node on a free port, and waits until it says that it is listening.
    pub async fn start(self) -> Node {
        let port = Port::claim();
        let endpoint = Endpoint::new(&format!("http://{}", port.address()));
        let settings = self.flag("--listen", port.address().to_string());
        let mut node = Node { process: Process::new("node", Signal::KILL), settings, endpoint, _port: port };
        node.restart().await;
        node
    }

    /// Starts the process and waits for nothing. It gets no `--listen` unless one was given.
    pub fn spawn(&self) -> Process {
        let mut process = Process::new("node", Signal::KILL);
        self.spawn_in(&mut process);
        process
    }

    /// Runs a node that must refuse to start, and returns its stderr.
    pub async fn refusal(mut self) -> String {
        if !self.args.iter().any(|arg| arg == "--listen") {
            self = self.flag("--listen", "127.0.0.1:0");
        }
        let mut process = self.spawn();
        let status = process.wait().await;
        assert!(matches!(status.code(), Some(1 | 2)), "not a refusal ({status}): {}", process.logs());
        assert_eq!(process.stdout(), "");
        process.logs()
    }

    fn command(&self) -> Command {
        let current = tailwater();
        let Some(binary) = &self.binary else { return current };
        let mut command = Command::new(binary);
        // The developer's settings are kept from this build too.
        for (name, _) in current.get_envs() {
            command.env_remove(name);
        }
        command
    }

    fn spawn_in(&self, process: &mut Process) {
        let mut command = self.command();
        command.arg("serve").args(&self.args).envs(self.env.iter().cloned());
        if !self.config.is_empty() {
            fs::write(process.dir().join("tailwater.toml"), &self.config)
                .expect("cannot write the TOML file");
            command.args(["--config", "tailwater.toml"]);
        }
        process.spawn(&mut command);
    }
}

/// A server process. It dereferences to its [`Endpoint`], for making requests.
#[derive(Debug)]
pub struct Node {
    process: Process,
    settings: NodeBuilder,
    endpoint: Endpoint,
    _port: Port,
}

impl Node {
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// Starts a node that has exited again, on the same port and store.
    pub async fn restart(&mut self) {
        self.settings.spawn_in(&mut self.process);
        self.process.wait_until_ready(|process| process.stdout().contains("is listening on")).await;
        // The old client's pooled connections died with the old process.
        self.endpoint = Endpoint::new(self.endpoint.url());
    }

    /// Replaces the TOML file from the next [`Self::restart`] on.
    pub fn set_config(&mut self, toml: &str) {
        toml.clone_into(&mut self.settings.config);
    }

    /// Replaces the TOML file, sends SIGHUP, and returns the line of the log that says what came of it.
    pub async fn reload(&self, toml: &str) -> String {
        fs::write(self.process.dir().join("tailwater.toml"), toml).expect("cannot write the TOML file");
        let before = self.logs().len();
        self.process.signal(Signal::HUP);
        let said = |line: &&str| line.contains("keys, secrets and grants");
        eventually_some("the node reloads", async || {
            self.logs()[before..].lines().find(said).map(str::to_owned)
        })
        .await
    }

    /// Undoes [`NodeBuilder::binary`] from the next [`Self::restart`] on.
    pub fn use_current_binary(&mut self) {
        self.settings.binary = None;
    }

    /// `kill -9`, and waits until the process is gone.
    pub async fn kill(&mut self) {
        self.process.signal(Signal::KILL);
        self.process.wait().await;
    }

    /// Sends SIGTERM and returns at once. See [`Self::wait`].
    pub fn terminate(&self) {
        self.process.signal(Signal::TERM);
    }

    pub async fn wait(&mut self) -> ExitStatus {
        self.process.wait().await
    }

    /// Sends SIGTERM and waits for a successful exit.
    pub async fn stop(&mut self) {
        self.terminate();
        let status = self.wait().await;
        assert!(status.success(), "the node did not stop cleanly ({status})");
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.process.signal(Signal::CONT);
    }

    /// Where SQLite is kept.
    pub fn data_dir(&self) -> PathBuf {
        let named = self.settings.args.iter().skip_while(|arg| *arg != "--data-dir").nth(1);
        self.process.dir().join(named.map_or("tailwater-data".as_ref(), OsString::as_os_str))
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn stdout(&self) -> String {
        self.process.stdout()
    }

    /// All that was written to stderr, restarts included.
    pub fn logs(&self) -> String {
        self.process.logs()
    }

    /// In bytes, since the last start.
    pub fn peak_rss(&self) -> u64 {
        self.process.peak_rss()
    }
}

impl Deref for Node {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Drop for Node {
    /// A panic in one of the server's tasks fails the test, even if every reply was right.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let logs = self.logs();
            assert!(!logs.contains("panicked at"), "the node panicked:\n{logs}");
        }
    }
}
