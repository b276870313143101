//! Tells other nodes which streams have changed, and ends the transactions of nodes that have frozen.
//!
//! NOTIFY is sent after the commit, on a connection of its own: inside a transaction it would serialise
//! every commit in the database. Each node also sends a beat twice a second. Hearing its own proves that
//! its listener works, and the others' say whether anyone has readers, without which no hint is sent.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use foldhash::HashSet;
use parking_lot::Mutex;
use sqlx::{ConnectOptions, PgConnection};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Database, listener};
use crate::{
    model::StreamId,
    store::{Peers, Watcher},
};

pub(super) const CHANNEL: &str = "tailwater";
pub(super) const BEAT: Duration = Duration::from_millis(500);
/// How long a node is taken to have readers after it last said so.
const INTEREST: Duration = Duration::from_secs(3);
/// Keeps a payload under PostgreSQL's limit of 8,000 bytes.
const STREAMS_PER_HINT: usize = 400;
/// Past this many waiting streams, one hint to check them all is cheaper.
const MAX_PENDING: usize = 10 * STREAMS_PER_HINT;
/// The least time between two sends, in which hints for a busy stream merge.
const COALESCE: Duration = Duration::from_millis(2);
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

/// A payload is the sender's id, a kind, and for `Changed` the stream ids, separated by spaces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Hint {
    Beat { has_readers: bool },
    Changed(Vec<StreamId>),
    CheckAll,
}

impl Hint {
    fn encode(&self, node: u64) -> String {
        match self {
            Self::Beat { has_readers: true } => format!("{node:x} readers"),
            Self::Beat { has_readers: false } => format!("{node:x} beat"),
            Self::CheckAll => format!("{node:x} all"),
            Self::Changed(streams) => streams
                .iter()
                .fold(format!("{node:x} changed"), |text, stream| text + &format!(" {stream:x}")),
        }
    }

    pub fn decode(payload: &str) -> Option<(u64, Self)> {
        let mut words = payload.split(' ');
        let node = u64::from_str_radix(words.next()?, 16).ok()?;
        let hint = match words.next()? {
            "readers" => Self::Beat { has_readers: true },
            "beat" => Self::Beat { has_readers: false },
            "all" => Self::CheckAll,
            "changed" => {
                Self::Changed(words.map(|id| i64::from_str_radix(id, 16).ok()).collect::<Option<_>>()?)
            }
            _ => return None,
        };
        Some((node, hint))
    }
}

struct Pending {
    streams: HashSet<StreamId>,
    check_all: bool,
    /// Until when some other node is known to have readers.
    wanted_until: Instant,
}

pub(super) struct Hints {
    pub database: Arc<Database>,
    pub node: u64,
    /// Whether this node has lately heard its own beat.
    listening: AtomicBool,
    said_readers: AtomicBool,
    pending: Mutex<Pending>,
    wake: Notify,
    /// Told when an application has published from SQL.
    pub published: Notify,
}

impl Hints {
    pub fn new(database: Arc<Database>) -> Self {
        let pending = Pending { streams: HashSet::default(), check_all: false, wanted_until: Instant::now() };
        Self {
            database,
            node: crate::random::number(),
            listening: AtomicBool::new(false),
            said_readers: AtomicBool::new(false),
            pending: Mutex::new(pending),
            wake: Notify::new(),
            published: Notify::new(),
        }
    }

    /// Returns whether that is a change.
    pub fn set_listening(&self, listening: bool) -> bool {
        let changed = self.listening.load(Relaxed) != listening;
        if changed && listening {
            // Until their next beats, nothing is known of the others.
            self.pending.lock().wanted_until = Instant::now() + INTEREST;
        }
        self.listening.store(listening, Relaxed);
        changed
    }

    pub fn peer_has_readers(&self) {
        let (mut pending, now) = (self.pending.lock(), Instant::now());
        // Hints were held back while the request for them was on its way.
        if pending.wanted_until < now {
            pending.check_all = true;
            self.wake.notify_one();
        }
        pending.wanted_until = now + INTEREST;
    }

    fn take_pending(&self) -> Vec<Hint> {
        let mut pending = self.pending.lock();
        let streams: Vec<_> = pending.streams.drain().collect();
        if std::mem::take(&mut pending.check_all) {
            return vec![Hint::CheckAll];
        }
        streams.chunks(STREAMS_PER_HINT).map(|streams| Hint::Changed(streams.to_vec())).collect()
    }

    async fn send_forever(&self, watcher: &dyn Watcher) {
        loop {
            let Err(error) = self.send_on_one_connection(watcher).await;
            tracing::debug!(%error, "the connection that sends hints failed");
            self.pending.lock().check_all = true;
            sleep(BEAT / 2).await;
        }
    }

    async fn send_on_one_connection(&self, watcher: &dyn Watcher) -> sqlx::Result<std::convert::Infallible> {
        let mut connection = in_time(self.database.options.connect()).await?;
        in_time(forget_old_writers(&mut connection)).await?;
        let mut next_beat = Instant::now();
        loop {
            let (mut hints, has_readers) = (self.take_pending(), watcher.has_readers());
            let is_beat = next_beat <= Instant::now();
            if is_beat || (has_readers && !self.said_readers.load(Relaxed)) {
                hints.push(Hint::Beat { has_readers });
                self.said_readers.store(has_readers, Relaxed);
            }
            let sent_at = Instant::now();
            if !hints.is_empty() {
                let payloads: Vec<_> = hints.iter().map(|hint| hint.encode(self.node)).collect();
                let query = sqlx::query("SELECT pg_notify($1, payload) FROM unnest($2::text[]) AS payload");
                in_time(query.bind(CHANNEL).bind(payloads).execute(&mut connection)).await?;
            }
            if is_beat {
                next_beat = sent_at + BEAT;
                let was_blocked = self.database.was_blocked.swap(false, Relaxed);
                in_time(end_stalled_back_ends(&mut connection, was_blocked)).await?;
            }
            sleep_until(sent_at + COALESCE).await;
            tokio::select! {
                () = self.wake.notified() => {}
                () = sleep_until(next_beat) => {}
            }
        }
    }
}

pub(super) async fn in_time<T>(call: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(SEND_TIMEOUT, call).await.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())))
}

/// PostgreSQL's own time-outs miss a back end whose client has frozen in mid-message.
async fn end_stalled_back_ends(connection: &mut PgConnection, was_blocked: bool) -> sqlx::Result<()> {
    let ended: Vec<(i32, bool)> = sqlx::query_as(
        "WITH ours AS MATERIALIZED (
             SELECT pid, wait_event_type, xact_start, state_change FROM pg_stat_activity
             WHERE datname = current_database() AND usename = session_user
               AND (application_name = 'tailwater' OR application_name LIKE 'tailwater-writer %'))
         SELECT pid, pg_terminate_backend(pid) FROM ours stalled
         WHERE wait_event_type = 'Client' AND xact_start IS NOT NULL
           AND state_change < clock_timestamp() - interval '3 seconds'
           AND ($1 OR EXISTS (SELECT FROM ours waiting WHERE CASE WHEN waiting.wait_event_type = 'Lock'
                                     THEN stalled.pid = ANY (pg_blocking_pids(waiting.pid)) END))",
    )
    .bind(was_blocked)
    .fetch_all(connection)
    .await?;
    for (pid, _) in ended {
        tracing::warn!(pid, "ended the database connection of a node that stalled while holding locks");
    }
    Ok(())
}

/// A receipt is needed only while its requests wait, and every start of a node adds some.
async fn forget_old_writers(connection: &mut PgConnection) -> sqlx::Result<()> {
    let query = sqlx::query(concat!(
        "DELETE FROM tailwater.writers WHERE id = ANY (ARRAY(SELECT id FROM tailwater.writers WHERE seen_at < ",
        now!(),
        " - 7 * 86400 * 1000000::bigint FOR UPDATE SKIP LOCKED))"
    ));
    query.execute(connection).await.map(drop)
}

#[async_trait]
impl Peers for Hints {
    fn announce(&self, streams: &mut dyn Iterator<Item = StreamId>) {
        let mut pending = self.pending.lock();
        if pending.wanted_until < Instant::now() && self.hints_arrive() {
            return;
        }
        pending.streams.extend(streams);
        if pending.streams.len() > MAX_PENDING {
            pending.streams.clear();
            pending.check_all = true;
        }
        self.wake.notify_one();
    }

    fn ask_for_hints(&self) {
        if !self.said_readers.load(Relaxed) {
            self.wake.notify_one();
        }
    }

    fn hints_arrive(&self) -> bool {
        self.listening.load(Relaxed)
    }

    async fn run(&self, watcher: Arc<dyn Watcher>) {
        tokio::join!(self.send_forever(&*watcher), listener::listen_forever(self, &*watcher));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn the_largest_hint_fits_a_notification() {
        assert!(Hint::Changed(vec![i64::MAX; STREAMS_PER_HINT]).encode(u64::MAX).len() < 8000);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn hints_round_trip(node: u64, has_readers: bool, streams in vec(0..i64::MAX, 0..5)) {
            for hint in [Hint::Beat { has_readers }, Hint::CheckAll, Hint::Changed(streams)] {
                prop_assert_eq!(Hint::decode(&hint.encode(node)), Some((node, hint)));
            }
        }
    }
}
