//! Writers of short streams with `Stream-Idle-Close`, who go quiet, send only heartbeats, or close too late.

mod checker;
mod checker_tests;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tailwater_conformance::{PATIENCE, Reply, Stream};
use tokio::time::sleep;

use super::history::Fate;
use super::load::{Actor, Load};
use super::routes::{Failure, Routes, pause, send};
use checker::{Append, Closed, Kind, Reading, Record, WRITERS_REASON};

const PACE: Duration = Duration::from_millis(100);
const BY_SERVER: &str = "idle closes";
const AFTER_HEARTBEAT: &str = "idle closes after a heartbeat";
const BY_WRITER: &str = "closes by the writer of a stream that would go idle";

/// Takes one stream after another from its creation to its close. After the run it reads them all once more.
pub fn writer(load: &mut Load, name: &str, routes: &Routes) {
    load.require(&[BY_SERVER, AFTER_HEARTBEAT]);
    let records = Arc::new(Mutex::new(Vec::new()));
    let (writers_routes, writers_records) = (routes.clone(), records.clone());
    load.occasional_writer(name.into(), async move |mut actor| {
        let mut number = 0;
        while actor.goes_on_after(PACE).await {
            let record = Record {
                path: format!("idle/{}/{number}", actor.name),
                idle: Duration::from_secs(actor.random.u64(1..=2)),
                began_at: SystemTime::now(),
                appends: Vec::new(),
                closes: Vec::new(),
                readings: Vec::new(),
            };
            let mut writer = Writer { actor: &mut actor, routes: &writers_routes, record };
            writer.write().await;
            if writer.wait_for_close(Instant::now() + PATIENCE, true).await {
                writer.try_after_close().await;
                writer.read().await;
            }
            writers_records.lock().push(writer.record);
            number += 1;
        }
    });
    let routes = routes.clone();
    load.audit(name.into(), async move |mut actor| {
        let (records, deadline) = (std::mem::take(&mut *records.lock()), Instant::now() + PATIENCE);
        for record in records {
            let mut writer = Writer { actor: &mut actor, routes: &routes, record };
            writer.wait_for_close(deadline, false).await;
            // The run has failed, and each further stream could take as long.
            if !writer.read().await {
                return;
            }
            writer.judge();
        }
    });
}

struct Writer<'a> {
    actor: &'a mut Actor,
    routes: &'a Routes,
    record: Record,
}

impl Writer<'_> {
    async fn write(&mut self) {
        self.create().await;
        for _ in 0..self.actor.random.u8(..4) {
            self.append_after(PACE, Kind::Message).await;
        }
        if self.actor.random.bool() {
            // For longer than the stream would last without them.
            for _ in 0..6 {
                self.append_after(self.record.idle / 3, Kind::Heartbeat).await;
            }
        }
        if self.actor.random.bool() {
            // Sometimes in time, and sometimes a race with the server's close.
            let kind = if self.actor.random.bool() { Kind::Last } else { Kind::Message };
            let quiet = (self.record.idle + Duration::from_secs(1)).mul_f64(self.actor.random.f64());
            self.append_after(quiet, kind).await;
        }
    }

    /// By a PUT, or by the first append that gets through.
    async fn create(&mut self) {
        if self.actor.random.bool() {
            while !self.append(Kind::Message, true).await {
                pause().await;
            }
        } else {
            let seconds = self.record.idle.as_secs();
            let put = |stream: &Stream| stream.put().header("stream-idle-close", seconds);
            // A 409 if an unanswered PUT made the stream, and it has since been closed.
            self.routes.insist(self.actor, &self.record.path, &[200, 201, 409], put).await;
        }
    }

    async fn append_after(&mut self, quiet: Duration, kind: Kind) {
        if self.record.closes.is_empty() && !self.actor.is_stopping() {
            sleep(quiet).await;
            self.append(kind, false).await;
        }
    }

    /// Returns whether the stream answered, by storing the message or by being closed.
    async fn append(&mut self, kind: Kind, creates: bool) -> bool {
        let post = self.stream().post(self.record.appends.len().to_string());
        let post = match kind {
            Kind::Message if creates => {
                post.header("stream-create", true).header("stream-idle-close", self.record.idle.as_secs())
            }
            Kind::Message => post,
            Kind::Heartbeat => post.header("stream-durability", "ephemeral"),
            Kind::Last => post.header("stream-closed", true).header("stream-close-reason", WRITERS_REASON),
        };
        let sent_at = SystemTime::now();
        let outcome = send(self.actor, post, &[204, 409]).await;
        let fate = match &outcome {
            Ok(reply) if reply.status == 204 => Fate::Stored(None),
            Ok(_) | Err(Failure::NotStored) => Fate::NotStored,
            Err(Failure::Unknown) => Fate::Unknown,
        };
        self.record.appends.push(Append { kind, sent_at, fate });
        let Ok(reply) = outcome else { return false };
        if !self.note_close(&reply) && reply.status == 409 {
            self.actor.report(format!("{} is open, and answered {reply:?}", self.record.path));
        }
        true
    }

    /// Returns whether the close has been seen.
    async fn wait_for_close(&mut self, deadline: Instant, ends_with_run: bool) -> bool {
        while self.record.closes.is_empty() {
            if Instant::now() > deadline || (ends_with_run && self.actor.is_stopping()) {
                return false;
            }
            sleep(PACE).await;
            let head = self.stream().head();
            if let Ok(reply) = send(self.actor, head, &[200]).await {
                self.note_close(&reply);
            }
        }
        true
    }

    /// Neither another append nor another close may change anything.
    async fn try_after_close(&mut self) {
        let kind = self.actor.random.choice([Kind::Message, Kind::Heartbeat, Kind::Last]).unwrap();
        let creates = self.actor.random.bool();
        self.append(kind, creates).await;
        let close =
            self.stream().post("").header("stream-closed", true).header("stream-close-reason", "late");
        if let Ok(reply) = send(self.actor, close, &[204]).await {
            self.note_close(&reply);
        }
    }

    /// Returns whether the stream could be read.
    async fn read(&mut self) -> bool {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(pages) = self.routes.read(self.actor, &self.record.path).await {
                let is_closed = pages.last().is_some_and(|page| self.note_close(&page.reply));
                let messages = pages.into_iter().flat_map(|page| page.messages).collect();
                self.record.readings.push(Reading { messages, is_closed });
                return true;
            }
            pause().await;
        }
        self.actor.report(format!("{} cannot be read", self.record.path));
        false
    }

    fn judge(&self) {
        let record = &self.record;
        for rule in checker::check(record) {
            self.actor.report(format!("{rule}: {record:?}"));
        }
        if record.is_closed_by_writer() {
            return self.actor.count(BY_WRITER);
        }
        self.actor.count(BY_SERVER);
        if record.stored().next_back().is_some_and(|append| append.kind == Kind::Heartbeat) {
            self.actor.count(AFTER_HEARTBEAT);
        }
    }

    /// Returns whether the reply says that the stream is closed.
    fn note_close(&mut self, reply: &Reply) -> bool {
        let is_closed = reply.header("stream-closed").is_some();
        if is_closed {
            let reason = reply.header("stream-close-reason").map(str::to_owned);
            self.record.closes.push(Closed { seen_at: SystemTime::now(), reason });
        }
        is_closed
    }

    fn stream(&mut self) -> Stream {
        self.routes.any(self.actor, &self.record.path)
    }
}
