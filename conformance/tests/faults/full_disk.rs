//! A disk that really fills up: a small tmpfs in a user namespace, which needs no privilege.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tailwater_conformance::{BINARY, Endpoint, Node, Port, Postgres, Process, Stream, output_of, tailwater};

const APPEND_BYTES: usize = 128 << 10;

/// The mount lasts as long as the process that made it, and is seen only from its namespace.
struct SmallDisk {
    holder: Process,
    /// The user and group.
    owner: (u32, u32),
}

impl SmallDisk {
    /// It belongs to the owner of `like`, and a ballast file takes 8 MiB of it.
    async fn mount(mebibytes: usize, like: &Path) -> Self {
        let owner = like.metadata().map(|file| (file.uid(), file.gid())).unwrap();
        let mut holder = Process::new("disk", Signal::KILL);
        std::fs::create_dir(holder.dir().join("disk")).unwrap();
        let script = format!(
            "mount -t tmpfs -o size={mebibytes}m tmpfs disk && head -c 8M /dev/zero > disk/ballast \
             && mkdir disk/data && echo mounted && exec sleep infinity"
        );
        let mut unshare = Command::new("unshare");
        unshare.args(["--user", "--map-root-user", "--mount", "sh", "-c", &script]).uid(owner.0).gid(owner.1);
        holder.spawn(&mut unshare);
        holder.wait_until_ready(|holder| holder.stdout().contains("mounted")).await;
        Self { holder, owner }
    }

    /// A program that is to run inside the namespace.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--user",
            "--mount",
            "--preserve-credentials",
            "--target",
            &self.holder.pid().to_string(),
        ]);
        command.arg(program.as_ref()).uid(self.owner.0).gid(self.owner.1);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    fn data_dir(&self) -> PathBuf {
        self.holder.dir().join("disk/data")
    }

    fn data_dir_from_outside(&self) -> String {
        format!("/proc/{}/root{}", self.holder.pid(), self.data_dir().display())
    }

    async fn make_room(&self) {
        let mut remove = self.command("rm");
        remove.arg(self.data_dir().with_file_name("ballast"));
        output_of(remove).await;
    }
}

/// A producer, and all that was acknowledged to it.
struct Filler {
    stream: Stream,
    stored: Vec<u8>,
}

impl Filler {
    /// A refused batch is sent again under the same seq, so it must have left no producer state behind.
    async fn append(&mut self) -> bool {
        let seq = self.stored.len() / APPEND_BYTES;
        let data = vec![seq as u8; APPEND_BYTES];
        let reply = self.stream.post(data.clone()).producer("filler", 0, seq as u64).await;
        if reply.status == 200 {
            self.stored.extend(data);
            return true;
        }
        let (_, message) = reply.expect_error(507, "STORAGE_FULL").error();
        assert!(message.contains("disk is full"), "{message}");
        false
    }

    async fn fill(endpoint: &Endpoint) -> Self {
        let mut filler = Self { stream: endpoint.create("log", BINARY).await, stored: Vec::new() };
        while filler.append().await {
            assert!(filler.stored.len() < 32 << 20, "the disk never filled");
        }
        assert!(!filler.stored.is_empty());
        assert!(!filler.append().await);
        filler.check(endpoint).await;
        filler
    }

    async fn resume(&mut self, disk: &SmallDisk) {
        disk.make_room().await;
        for _ in 0..8 {
            assert!(self.append().await, "refused although there is room");
        }
    }

    async fn check(&self, endpoint: &Endpoint) {
        let found = self.stream.via(endpoint).bytes().await;
        assert!(found == self.stored, "{} bytes were acknowledged, {} found", self.stored.len(), found.len());
    }
}

#[tokio::test]
async fn sqlite_refuses_writes_while_the_disk_is_full_and_loses_nothing() {
    let (mut node, port) = (Process::new("node", Signal::KILL), Port::claim());
    let disk = SmallDisk::mount(16, node.dir()).await;
    let start = async |node: &mut Process| {
        let mut serve = disk.command(tailwater().get_program());
        serve.args(["serve", "--listen", &port.address().to_string(), "--data-dir"]).arg(disk.data_dir());
        node.spawn(&mut serve);
        node.wait_until_ready(|node| node.stdout().contains("is listening on")).await;
        Endpoint::new(&format!("http://{}", port.address()))
    };
    let crash = async |node: &mut Process| {
        node.signal(Signal::KILL);
        node.wait().await;
    };

    let mut filler = Filler::fill(&start(&mut node).await).await;
    assert!(node.logs().contains("disk is full"), "{}", node.logs());
    crash(&mut node).await;
    let endpoint = start(&mut node).await;
    filler.stream = filler.stream.via(&endpoint);
    filler.check(&endpoint).await;
    while filler.append().await {}

    filler.resume(&disk).await;
    crash(&mut node).await;
    filler.check(&start(&mut node).await).await;
}

#[tokio::test]
async fn postgresql_refuses_writes_while_the_disk_is_full_and_loses_nothing() {
    let mut postgres = Postgres::start().await;
    let disk = SmallDisk::mount(20, &postgres.data_dir()).await;
    let (database, other) = (postgres.database().await, postgres.database().await);
    other.execute(&format!("CREATE TABLESPACE small LOCATION '{}'", disk.data_dir_from_outside())).await;
    other.execute(&format!("ALTER DATABASE {} SET TABLESPACE small", database.name())).await;
    let node = Node::builder().database(&database).config("database_wait = \"60s\"").start().await;

    let mut filler = Filler::fill(&node).await;
    assert!(node.logs().contains("No space left on device"), "{}", node.logs());
    filler.resume(&disk).await;
    postgres.crash().await;
    postgres.restart().await;
    filler.check(&node).await;
}
