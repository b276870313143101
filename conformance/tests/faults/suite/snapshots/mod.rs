//! Writers of key-value updates, beside a compactor that stores snapshots in place of all that came before.

mod checker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tailwater_conformance::{PATIENCE, Stream};

use super::load::{Actor, Load};
use super::routes::{Page, Routes, pause, send};
use checker::{Acknowledged, Message, State};

const WRITERS_PACE: Duration = Duration::from_millis(80);
const COMPACTORS_PACE: Duration = Duration::from_millis(300);
const KEYS_PER_WRITER: u8 = 8;
const STORED: &str = "snapshots";
const OVERTAKEN: &str = "snapshots overtaken by an update";

/// What makes a writer's repeats safe. Both must outlast the trimming of the appends that they guard.
#[derive(Debug, Clone, Copy)]
enum Guard {
    Producer,
    Key,
}

#[derive(Clone)]
struct Shared {
    routes: Routes,
    path: &'static str,
    acknowledged: Arc<Mutex<Acknowledged>>,
    /// How many snapshots in a row were overtaken. The writers slow down with it, so that some get through on any machine.
    misses: Arc<AtomicU32>,
}

/// The stream is created by whichever update comes first.
pub fn writers_and_compactor(load: &mut Load, routes: &Routes, path: &'static str) {
    load.require(&[STORED]);
    let shared =
        Shared { routes: routes.clone(), path, acknowledged: Arc::default(), misses: Arc::default() };
    for guard in [Guard::Producer, Guard::Key] {
        load.writer(format!("{path}-{guard:?}"), |actor| shared.clone().write(actor, guard));
    }
    load.occasional_writer(format!("{path}-compactor"), |actor| shared.clone().compact(actor));
    load.audit(format!("{path}-audit"), |actor| shared.audit(actor));
}

impl Shared {
    /// Repeats each update until it is acknowledged, so that all are stored, and in order.
    async fn write(self, mut actor: Actor, guard: Guard) {
        let (name, mut seq) = (actor.name.clone(), 0);
        while actor.goes_on_after(WRITERS_PACE * (1 + 2 * self.misses.load(Relaxed).min(3))).await {
            let key = format!("{guard:?}-{}", actor.random.u8(..KEYS_PER_WRITER));
            let version = self.acknowledged.lock().state.get(&key).map_or(1, |version| version + 1);
            let body = serde_json::to_string(&Message::Update { key: key.clone(), version }).unwrap();
            let post = |stream: &Stream| {
                let post = stream.post(body.clone());
                let post = if seq == 0 { post.header("stream-create", true) } else { post };
                match guard {
                    Guard::Producer => post.producer(&name, 0, seq),
                    Guard::Key => post.header("idempotency-key", format!("update-{seq}")),
                }
            };
            let began = actor.history().now();
            self.routes.insist(&mut actor, self.path, &[200, 204], post).await;
            self.acknowledged.lock().state.insert(key, version);
            actor.history().progress.insert(name.clone(), began);
            seq += 1;
        }
    }

    /// Each snapshot follows a replay, so nothing is trimmed before it has been judged.
    async fn compact(self, mut actor: Actor) {
        let mut number = 0;
        while actor.goes_on_after(COMPACTORS_PACE).await {
            if self.acknowledged.lock().state.is_empty() {
                continue;
            }
            let Some((state, tail)) = self.replay(&mut actor).await else { continue };
            number += 1;
            let body = serde_json::to_string(&Message::Snapshot { number, state }).unwrap();
            let post = |stream: Stream| {
                stream.post(body.clone()).header("stream-trim-before", "now").header("if-match", &tail)
            };
            // A repeat must not trim again, which would take the snapshot itself. Without a key it gets 412.
            let (has_key, mut outcomes) = (actor.random.bool(), Vec::new());
            for _ in 0..actor.random.u8(1..=2) {
                let post = post(self.routes.any(&mut actor, self.path));
                let post =
                    if has_key { post.header("idempotency-key", format!("snapshot-{number}")) } else { post };
                outcomes.extend(send(&actor, post, &[204, 412]).await.map(|reply| reply.status));
            }
            if outcomes.contains(&204) {
                self.acknowledged.lock().snapshot = number;
                self.misses.store(0, Relaxed);
                actor.count(STORED);
            } else if !outcomes.is_empty() {
                self.misses.fetch_add(1, Relaxed);
                actor.count(OVERTAKEN);
            }
        }
    }

    async fn audit(self, mut actor: Actor) {
        let deadline = Instant::now() + PATIENCE;
        while self.replay(&mut actor).await.is_none() {
            if Instant::now() > deadline {
                return actor.report(format!("{} cannot be read", self.path));
            }
            pause().await;
        }
    }

    /// Reads the stream from its start and judges it. Returns the state, and the offset up to which that holds.
    async fn replay(&self, actor: &mut Actor) -> Option<(State, String)> {
        let due = self.acknowledged.lock().clone();
        let pages: Vec<Page<Message>> = self.routes.read(actor, self.path).await?;
        // A snapshot whose answer was lost can arrive between two pages, and trim the first.
        if pages[1..].iter().any(|page| matches!(page.messages.first(), Some(Message::Snapshot { .. }))) {
            return None;
        }
        let (is_trimmed, tail) =
            (pages[0].reply.header("stream-gap").is_some(), pages.last()?.reply.offset());
        let messages = Vec::from_iter(pages.into_iter().flat_map(|page| page.messages));
        let (state, broken) = checker::replay(&messages, is_trimmed, &due);
        for rule in broken {
            actor.report(format!("{rule}: {due:?}, and up to {tail} the stream holds {messages:?}"));
        }
        Some((state, tail))
    }
}
