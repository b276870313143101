//! A throwaway PostgreSQL with its durability settings left on.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use uuid::Uuid;

use crate::{Database, Port, Process, output_of, tools};

const USER: &str = "tester";

#[derive(Debug, Default)]
pub struct PostgresBuilder {
    tls: bool,
    wal_dir: Option<PathBuf>,
    settings: Vec<String>,
    password: Option<String>,
}

impl PostgresBuilder {
    /// With the same password, so that the two can reach each other.
    pub fn beside(self, other: &Postgres) -> Self {
        Self { password: Some(other.password.clone()), ..self }
    }

    /// Accepts only TLS, with a certificate for 127.0.0.1 signed by [`Postgres::root_certificate`].
    pub fn tls(mut self) -> Self {
        self.tls = true;
        self.setting("ssl", "on")
    }

    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push(format!("--{name}={value}"));
        self
    }

    /// Commits wait for a standby, so start one with [`Self::standby_of`] before anything else.
    pub fn synchronous(self) -> Self {
        self.setting("synchronous_standby_names", "*").setting("wal_keep_size", "64MB")
    }

    /// Keeps the WAL in this empty directory.
    pub fn wal_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.wal_dir = Some(dir.into());
        self
    }

    pub async fn start(self) -> Postgres {
        let mut postgres =
            self.build(self.password.clone().unwrap_or_else(|| Uuid::new_v4().simple().to_string()));
        postgres.initialise(self.making_files(&postgres, "initdb")).await;
        if self.tls {
            postgres.require_tls().await;
        }
        postgres.restart().await;
        postgres
    }

    /// Starts a copy of `primary` that follows it.
    pub async fn standby_of(self, primary: &Postgres) -> Postgres {
        let mut standby = self.build(primary.password.clone());
        let mut copy = self.making_files(&standby, "pg_basebackup");
        copy.args(["--checkpoint=fast", "--write-recovery-conf", "--port"]);
        copy.arg(primary.address().port().to_string());
        output_of(copy).await;
        standby.restart().await;
        standby
    }

    fn build(&self, password: String) -> Postgres {
        let process = Process::unprivileged("postgres", Signal::QUIT);
        Postgres { process, port: Port::claim(), password, settings: self.settings.clone() }
    }

    fn making_files(&self, postgres: &Postgres, program: &str) -> Command {
        let mut command = postgres.command(program);
        // --no-sync is about these first files alone. The server runs with fsync on.
        command.args(["-D", "data", "--no-sync"]);
        command.args(self.wal_dir.iter().flat_map(|dir| ["--waldir".as_ref(), dir.as_os_str()]));
        command
    }
}

/// A PostgreSQL instance of one's own.
#[derive(Debug)]
pub struct Postgres {
    process: Process,
    port: Port,
    password: String,
    settings: Vec<String>,
}

impl Postgres {
    pub fn builder() -> PostgresBuilder {
        PostgresBuilder::default()
    }

    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// A primary, and the standby that its commits wait for.
    pub async fn with_standby() -> (Self, Self) {
        let primary = Self::builder().synchronous().start().await;
        let standby = Self::builder().standby_of(&primary).await;
        (primary, standby)
    }

    /// Makes a standby the primary.
    pub async fn promote(&self) {
        assert_eq!(self.named("postgres").count("SELECT pg_promote()::int::bigint").await, 1);
    }

    /// Makes a new, empty database.
    pub async fn database(&self) -> Database {
        let database = self.named(&format!("test_{}", Uuid::new_v4().simple()));
        self.named("postgres").execute(&format!("CREATE DATABASE {}", database.name)).await;
        database
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.process.dir().join("data")
    }

    pub fn root_certificate(&self) -> PathBuf {
        self.data_dir().join("ca.crt")
    }

    pub fn logs(&self) -> String {
        self.process.logs()
    }

    /// A clean shutdown, as `pg_ctl stop -m fast`.
    pub async fn stop(&mut self) {
        self.process.signal(Signal::INT);
        self.process.wait().await;
    }

    /// As `pg_ctl stop -m immediate`: the next start recovers from the WAL and empties unlogged tables.
    pub async fn crash(&mut self) {
        self.process.signal(Signal::QUIT);
        self.process.wait().await;
    }

    /// The server's process, and then its children. Linux only.
    pub fn pids(&self) -> Vec<u32> {
        let pid = self.process.pid();
        let children =
            fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).expect("cannot read /proc");
        [pid].into_iter().chain(children.split_whitespace().flat_map(str::parse)).collect()
    }

    /// Stops all its processes, so that connections stay open and nothing answers.
    pub fn freeze(&self) {
        // First, so that it starts no more.
        self.process.signal(Signal::STOP);
        self.signal_all(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal_all(Signal::CONT);
    }

    fn signal_all(&self, signal: Signal) {
        for pid in self.pids().into_iter().rev().filter_map(|pid| Pid::from_raw(pid as i32)) {
            // It may have just ended.
            let _ = kill_process(pid, signal);
        }
    }

    /// Starts a stopped instance again, on the same port, and waits until it accepts connections.
    pub async fn restart(&mut self) {
        let mut command = self.command("postgres");
        command
            .args(["-D", "data", "--listen_addresses=127.0.0.1", "--unix_socket_directories="])
            .args([&format!("--port={}", self.address().port()), "--max_connections=1000"])
            .args(&self.settings);
        self.process.spawn(&mut command);
        // The lock file starts with the server's process id and ends with its state.
        let ready = |process: &Process| {
            let lock = process.read("data/postmaster.pid");
            lock.starts_with(&format!("{}\n", process.pid())) && lock.trim_end().ends_with("ready")
        };
        self.process.wait_until_ready(ready).await;
    }

    /// One of PostgreSQL's programs, such as `pg_dump`, run as the instance's owner and set to reach it.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.process.command(&bin_dir().join(program));
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.address().port().to_string());
        command.env("PGUSER", USER).env("PGPASSWORD", &self.password);
        command
    }

    /// Runs `pg_dump` or `pg_restore` on a database of this instance.
    pub async fn run(&self, database: &Database, program: &str, arguments: &str) {
        let mut command = self.command(program);
        command.args(["--dbname", database.name()]).args(arguments.split(' '));
        output_of(command).await;
    }

    pub(crate) fn named(&self, name: &str) -> Database {
        let url = format!("postgres://{USER}:{}@{}/{name}", self.password, self.address());
        Database { name: name.to_owned(), url, shards: 0 }
    }

    async fn initialise(&self, mut initdb: Command) {
        let password_file = self.process.dir().join("password");
        fs::write(&password_file, &self.password).expect("cannot write the password");
        initdb.args(["--username", USER, "--pwfile=password", "--auth=scram-sha-256"]);
        // As in most real databases, text does not sort as bytes unless a column says so.
        initdb.args(["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]);
        output_of(initdb).await;
        fs::remove_file(password_file).expect("cannot remove the password");
    }

    async fn require_tls(&self) {
        let authority = "-keyout ca.key -out ca.crt -subj /CN=test-authority";
        let server = "-keyout server.key -out server.crt -subj /CN=127.0.0.1 -CA ca.crt -CAkey ca.key \
                      -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        for arguments in [authority, server] {
            let mut openssl = self.process.command(&tools::find("openssl", []));
            openssl.args("req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
            openssl.args(arguments.split_whitespace()).current_dir(self.data_dir());
            output_of(openssl).await;
        }
        let data = self.data_dir();
        fs::set_permissions(data.join("server.key"), Permissions::from_mode(0o600)).expect("no server key");
        fs::write(data.join("pg_hba.conf"), "hostssl all all 127.0.0.1/32 scram-sha-256\n")
            .expect("cannot write pg_hba.conf");
    }
}

/// Debian keeps the server's programs off PATH, in a directory for each version.
fn bin_dir() -> PathBuf {
    if let Some(dir) = std::env::var_os("POSTGRES_BIN") {
        return fs::canonicalize(dir).expect("POSTGRES_BIN names no directory");
    }
    let versions = (15..40).rev().map(|version| PathBuf::from(format!("/usr/lib/postgresql/{version}/bin")));
    let initdb = fs::canonicalize(tools::find("initdb", versions)).expect("cannot resolve initdb");
    initdb.with_file_name("")
}
