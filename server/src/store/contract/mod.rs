//! What every store must do. One suite, run against a real SQLite file and a real PostgreSQL.

/// Makes the tests `NAME::sqlite` and `NAME::postgres` of each `async fn NAME(Subject)`.
macro_rules! on_each_store {
    ($($test:ident),+ $(,)?) => {
        $(mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Subject::sqlite().await).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$test(super::Subject::postgres().await).await;
            }
        })+
    };
}

mod objects;
mod queue;
mod reads;
mod segments;
mod sharing;
mod subscriptions;
mod upkeep;
mod writes;

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use sqlx::{Connection, SqliteConnection, sqlite::SqliteConnectOptions};
use tailwater_conformance::Database;
use tempfile::TempDir;

use super::*;
use crate::{
    config::{Config, values::Secret},
    model::{
        testing::{append, create, path},
        *,
    },
    server::open_store,
};

const BYTES: &str = "application/octet-stream";
const HOUR: Micros = 3600 * SECOND;
const LOCKED: Lock = Lock::Wait(Duration::from_millis(100));
const FIRST: ProducerState = ProducerState { epoch: 0, seq: 0 };
const RULES: &str = r#"
[streams]
rules = [
    { glob = "small/*", window = { max_age = "2h", max_bytes = 4 } },
    { glob = "**", window = { max_age = "2h" } },
]"#;

struct Subject {
    store: Arc<dyn Store>,
    shard: Arc<dyn Shard>,
    writer: Box<dyn Writer>,
    config: Config,
    /// How long ago the next batches are dated, so that no test waits for time to pass.
    age: Micros,
    database: Option<Database>,
    directory: Option<TempDir>,
}

impl Subject {
    async fn sqlite() -> Self {
        Self::open(None, Some(tempfile::tempdir().unwrap())).await
    }

    async fn postgres() -> Self {
        Self::open(Some(Database::fresh().await), None).await
    }

    async fn open(database: Option<Database>, directory: Option<TempDir>) -> Self {
        let mut config = Config::from_toml(RULES, "test").unwrap();
        config.database_url = database.as_ref().map(|database| Secret(database.url().into()));
        config.data_dir = directory.as_ref().map(|directory| directory.path().into());
        let store = open_store(&config).await.unwrap();
        let shard = store.clone().shards().with_home[0].clone();
        Self { writer: shard.writer(), store, shard, config, age: 0, database, directory }
    }

    /// How long it is until each of the task's entries is due, however far off that is.
    async fn queued(&self, task: Task) -> Vec<Micros> {
        let times: Vec<Micros> = if let Some(database) = &self.database {
            let query = sqlx::query_scalar("SELECT due_at FROM tailwater.work WHERE task = $1");
            query.bind(task as i64).fetch_all(&mut database.connect().await).await.unwrap()
        } else {
            let file = self.directory.as_ref().unwrap().path().join("tailwater.db");
            let mut sqlite =
                SqliteConnection::connect_with(&SqliteConnectOptions::new().filename(file)).await.unwrap();
            let query = sqlx::query_scalar("SELECT due_at FROM work WHERE task = $1");
            query.bind(task as i64).fetch_all(&mut sqlite).await.unwrap()
        };
        let now = micros(std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap());
        times.into_iter().map(|time| time - now).collect()
    }

    /// Loads every stream and those that are named, and decides operations that must all be accepted.
    async fn decide(&mut self, lock: Lock, ops: &[(&str, Op)]) -> Changes {
        let existing = self.shard.scan("", 10_000).await.unwrap().heads;
        let named = ops.iter().map(|(name, _)| path(name));
        let paths: Vec<_> = named.chain(existing.iter().map(|head| head.spec.path.clone())).collect();
        let Loaded { moment, heads, .. } = self.writer.load(&paths, lock).await.unwrap();
        let dated = Moment { now: moment.now - self.age, ..moment };
        let mut batch = Batch::new(&self.config.rules, dated, crate::random::number());
        paths.into_iter().for_each(|path| batch.load(path, None));
        heads.into_iter().for_each(|head| batch.load(head.spec.path.clone(), Some(head)));
        for (name, op) in ops {
            let verdict = batch.decide(&path(name), op);
            assert!(matches!(verdict, Verdict::Accepted(_)), "{verdict:?}");
        }
        Changes { save_by: moment.now + HOUR, ..batch.finish() }
    }

    async fn save(&mut self, ops: &[(&str, Op)]) -> Changes {
        let mut changes = self.decide(LOCKED, ops).await;
        let Receipt { now, missed } = self.writer.save(&changes).await.unwrap();
        assert_eq!(missed, [0; 0]);
        now.inspect(|now| changes.saved_at(*now));
        changes
    }

    async fn run(&mut self, name: &str, op: impl Into<Op>) -> Changes {
        self.save(&[(name, op.into())]).await
    }

    /// A new stream with one row for each part.
    async fn stream(&mut self, name: &str, parts: &[&str]) -> StreamId {
        self.run(name, create(BYTES)).await;
        for part in parts {
            self.run(name, bytes(part)).await;
        }
        self.head(name).await.id()
    }

    /// Gives these producers of the stream a row each, as if its list had been full.
    async fn add_producer_rows(&mut self, name: &str, ids: &[&str], state: ProducerState) {
        let mut changes = self.decide(LOCKED, &[(name, Op::Reap)]).await;
        let known =
            |id: &&str| KnownProducer { id: id.as_bytes().into(), state, used_at: changes.moment.now };
        changes.streams[0].evicted = ids.iter().map(known).collect();
        self.writer.save(&changes).await.unwrap();
    }

    async fn fork(&mut self, name: &str, source: &str, position: Position) -> Changes {
        let head = self.head(source).await;
        let at = head.offset(Mark { position, ..Mark::default() });
        let point = Ok(ForkPoint { source_id: head.id(), anchor: position - 1, at, messages: 0 });
        let fork = Fork { source: path(source), from: Start::At(at), sub_offset: 1, max_depth: 9, point };
        self.run(name, Create { fork: Some(fork), ..create(BYTES) }).await
    }

    async fn trim(&mut self, name: &str, position: Position) -> Changes {
        let head = self.head(name).await;
        let start = head.offset(Mark { position, tick: head.tail.tick, messages: 0 });
        self.run(name, Op::Trim(Trim { stream: head.id(), start, messages: 1, oldest_at: 77 })).await
    }

    async fn head(&self, name: &str) -> Head {
        self.shard.heads(&[path(name)]).await.unwrap().heads.remove(0)
    }

    async fn data(&self, stream: StreamId) -> Bytes {
        let rows = self.shard.rows(&[(stream, 0..1 << 30)], 10_000).await.unwrap();
        rows.into_iter().flat_map(|(_, _, data)| data).collect()
    }

    /// A range that is in rows.
    async fn read(&self, stream: StreamId, range: Range<Position>) -> Bytes {
        let Stored::Rows(data) = self.shard.read(stream, range).await.unwrap() else {
            panic!("it is packed")
        };
        data
    }

    /// The stream's rows that begin within `range`, as segments.
    async fn packed(&self, stream: StreamId, range: Range<Position>) -> Packed {
        let (rows, mut run) =
            (self.shard.rows(&[(stream, range.clone())], 999).await.unwrap(), Run::at(range.start));
        assert!(rows.iter().all(|(_, row, data)| run.push(row.clone(), data)));
        Packed { stream, range, rows: rows.len(), extended: None, segments: run.into_segments(stream) }
    }

    async fn pack(&self, packed: &[&Packed]) -> Result<Vec<StreamId>> {
        self.shard.pack(self.shard.boot().await?, packed.iter().copied().cloned().collect()).await
    }

    /// Frees all that lies within `range`, and returns the renewed claim.
    async fn free(&self, mut claim: Garbage, mut range: Range<Position>) -> Garbage {
        while !range.is_empty() {
            claim = self.shard.free(&[(claim, range.clone())], 2, SECOND).await.unwrap().remove(0);
            range.start = claim.freed_to;
        }
        claim
    }

    /// The data of each ephemeral row that is kept.
    async fn window(&self, name: &str) -> Vec<String> {
        let rows =
            self.shard.ephemeral(&self.head(name).await, Point::default(), 1 << 30, 1000).await.unwrap();
        rows.into_iter().map(|row| String::from_utf8(row.block.data).unwrap()).collect()
    }

    async fn producer(&mut self, stream: StreamId, id: &'static str) -> Option<ProducerState> {
        let nothing = self.decide(LOCKED, &[]).await;
        let mut found = self.writer.producers(&[(stream, id.into())]).await.unwrap();
        self.writer.save(&nothing).await.unwrap();
        found.pop().map(|(_, _, state)| state)
    }
}

fn bytes(body: impl AsRef<[u8]>) -> Append {
    append(BYTES, body)
}

fn lasting(lifetime: Lifetime) -> Create {
    Create { lifetime: Some(lifetime), ..create(BYTES) }
}

fn names(heads: &[Head]) -> Vec<&str> {
    heads.iter().map(|head| head.spec.path.as_str()).collect()
}
