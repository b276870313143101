//! Tells other nodes which streams have changed, and which tenants have grown.
//!
//! NOTIFY is sent after the commit, in a transaction of its own: inside the batch's it would serialise
//! every commit in the database. Each node also sends a regular heartbeat. Hearing its own proves that
//! its listener works, and the others' say whether anyone has readers, without which no stream is named.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    pool::{Borrower, Pool},
    url::Target,
};
use crate::{
    model::StreamId,
    store::{Result, StoreError, Watcher},
};

pub(super) const CHANNEL: &str = "tailwater";
/// The payload of the notification that a publisher's commit sends.
pub(super) const PUBLISHED: &str = "published";
const HEARTBEAT: Duration = Duration::from_millis(500);
const HEARTBEAT_WITHOUT_READERS: Duration = Duration::from_secs(2);
/// How long a node is taken to have readers after it last said so.
const INTEREST: Duration = Duration::from_secs(3);
/// Keeps a payload under PostgreSQL's limit of 8,000 bytes.
const STREAMS_PER_HINT: usize = 400;
/// Past this many waiting streams, one hint to check them all is cheaper.
const MAX_PENDING: usize = 10 * STREAMS_PER_HINT;
/// The pause between two sends, in which hints merge. Each send makes the other nodes ask the database, so a busy
/// node sends fewer and larger ones.
const PAUSE_PER_STREAM: Duration = Duration::from_micros(300);
const LEAST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(5);

/// A payload is the sender's id, a kind, and any streams or tenants, separated by spaces.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Hint {
    Heartbeat { has_readers: bool },
    Changed(Vec<StreamId>),
    CheckAll,
    Grown(Vec<u16>),
}

impl Hint {
    fn encode(&self, node: u64) -> String {
        match self {
            Self::Heartbeat { has_readers: true } => format!("{node:x} readers"),
            Self::Heartbeat { has_readers: false } => format!("{node:x} beat"),
            Self::CheckAll => format!("{node:x} all"),
            Self::Changed(streams) => streams
                .iter()
                .fold(format!("{node:x} changed"), |text, stream| text + &format!(" {stream:x}")),
            Self::Grown(tenants) => {
                tenants.iter().fold(format!("{node:x} grown"), |text, tenant| text + &format!(" {tenant:x}"))
            }
        }
    }

    pub fn decode(payload: &str) -> Option<(u64, Self)> {
        let mut words = payload.split(' ');
        let node = u64::from_str_radix(words.next()?, 16).ok()?;
        let hint = match words.next()? {
            "readers" => Self::Heartbeat { has_readers: true },
            "beat" => Self::Heartbeat { has_readers: false },
            "all" => Self::CheckAll,
            "changed" => {
                Self::Changed(words.map(|id| i64::from_str_radix(id, 16).ok()).collect::<Option<_>>()?)
            }
            "grown" => Self::Grown(words.map(|id| u16::from_str_radix(id, 16).ok()).collect::<Option<_>>()?),
            _ => return None,
        };
        Some((node, hint))
    }
}

struct Pending {
    streams: HashSet<StreamId>,
    tenants: HashSet<u16>,
    check_all: bool,
    heartbeat: bool,
    /// Until when some other node is known to have readers.
    wanted_until: Instant,
}

pub(super) struct Hints {
    pub pool: Arc<Pool>,
    pub listen_target: Target,
    pub node: u64,
    /// Whether this node has lately heard its own heartbeat.
    listening: AtomicBool,
    said_readers: AtomicBool,
    /// For each hash of a tenant, how often another node has said that it has grown.
    grown: Box<[AtomicU32]>,
    pending: Mutex<Pending>,
    wake: Notify,
    /// Told when an application has published from SQL.
    pub published: Notify,
}

impl Hints {
    pub fn new(pool: Arc<Pool>, listen_target: Target) -> Self {
        let pending = Pending {
            streams: HashSet::default(),
            tenants: HashSet::default(),
            check_all: false,
            heartbeat: false,
            wanted_until: Instant::now(),
        };
        Self {
            pool,
            listen_target,
            node: crate::random::number(),
            listening: AtomicBool::new(false),
            said_readers: AtomicBool::new(false),
            grown: (0..=u16::MAX).map(|_| AtomicU32::new(0)).collect(),
            pending: Mutex::new(pending),
            wake: Notify::new(),
            published: Notify::new(),
        }
    }

    /// Returns whether that is a change.
    pub fn set_listening(&self, listening: bool) -> bool {
        let changed = self.listening.load(Relaxed) != listening;
        if changed && listening {
            // Until their next heartbeats, nothing is known of the others.
            self.pending.lock().wanted_until = Instant::now() + INTEREST;
            self.heard_grown(0..=u16::MAX);
        }
        self.listening.store(listening, Relaxed);
        changed
    }

    pub fn heartbeat_now(&self) {
        self.pending.lock().heartbeat = true;
        self.wake.notify_one();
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

    pub fn add_changed(&self, streams: &mut dyn Iterator<Item = StreamId>) {
        let mut pending = self.pending.lock();
        if pending.wanted_until < Instant::now() && self.is_listening() {
            return;
        }
        pending.streams.extend(streams);
        if pending.streams.len() > MAX_PENDING {
            pending.streams.clear();
            pending.check_all = true;
        }
        self.wake.notify_one();
    }

    pub fn add_grown(&self, tenants: &[u16]) {
        self.pending.lock().tenants.extend(tenants);
        self.wake.notify_one();
    }

    pub fn heard_grown(&self, tenants: impl IntoIterator<Item = u16>) {
        for tenant in tenants {
            self.grown[usize::from(tenant)].fetch_add(1, Relaxed);
        }
    }

    pub fn times_grown(&self, tenant: u16) -> u32 {
        self.grown[usize::from(tenant)].load(Relaxed)
    }

    pub fn say_readers_soon(&self) {
        if !self.said_readers.load(Relaxed) {
            self.wake.notify_one();
        }
    }

    pub fn is_listening(&self) -> bool {
        self.listening.load(Relaxed)
    }

    fn take_pending(&self) -> Vec<Hint> {
        let mut pending = self.pending.lock();
        let streams: Vec<_> = pending.streams.drain().collect();
        let tenants: Vec<_> = pending.tenants.drain().collect();
        let mut hints = match std::mem::take(&mut pending.check_all) {
            true => vec![Hint::CheckAll],
            false => {
                streams.chunks(STREAMS_PER_HINT).map(|streams| Hint::Changed(streams.to_vec())).collect()
            }
        };
        hints.extend(tenants.chunks(STREAMS_PER_HINT).map(|tenants| Hint::Grown(tenants.to_vec())));
        hints
    }

    pub async fn send_forever(&self, watcher: &dyn Watcher) {
        let mut next_heartbeat = Instant::now();
        loop {
            let (mut hints, has_readers, sent_at) =
                (self.take_pending(), watcher.has_readers(), Instant::now());
            let is_asked_for = std::mem::take(&mut self.pending.lock().heartbeat);
            if is_asked_for || next_heartbeat <= sent_at || (has_readers && !self.said_readers.load(Relaxed))
            {
                hints.push(Hint::Heartbeat { has_readers });
                self.said_readers.store(has_readers, Relaxed);
                next_heartbeat = sent_at + if has_readers { HEARTBEAT } else { HEARTBEAT_WITHOUT_READERS };
            }
            if !hints.is_empty()
                && let Err(error) = in_time(self.send(&hints)).await
            {
                tracing::debug!(%error, "hints could not be sent");
                self.pending.lock().check_all = true;
                for hint in &hints {
                    if let Hint::Grown(tenants) = hint {
                        self.add_grown(tenants);
                    }
                }
                sleep(HEARTBEAT / 2).await;
                continue;
            }
            let streams =
                hints.iter().map(|hint| if let Hint::Changed(streams) = hint { streams.len() } else { 0 });
            let pause = PAUSE_PER_STREAM * streams.sum::<usize>() as u32;
            sleep_until(sent_at + pause.clamp(LEAST_PAUSE, LONGEST_PAUSE)).await;
            tokio::select! {
                () = self.wake.notified() => {}
                () = sleep_until(next_heartbeat) => {}
            }
        }
    }

    /// Payloads hold only letters, digits and spaces, so they need no parameters. The lock that is waited for
    /// is that of another NOTIFY, whose commit may be waiting for a standby.
    async fn send(&self, hints: &[Hint]) -> Result<()> {
        let calls =
            hints.iter().map(|hint| format!(", pg_notify('{CHANNEL}', '{}')", hint.encode(self.node)));
        let sql = format!(
            "SELECT set_config('synchronous_commit', 'off', true), set_config('lock_timeout', '2s', true){}",
            String::from_iter(calls)
        );
        self.pool.fetch_plain(Borrower::Writer, &sql).await.map(drop)
    }
}

pub(super) async fn in_time<T, E>(call: impl Future<Output = Result<T, E>>) -> Result<T>
where
    StoreError: From<E>,
{
    Ok(timeout(STATEMENT_TIMEOUT, call).await.map_err(|_| StoreError::timed_out())??)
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
        fn hints_round_trip(node: u64, has_readers: bool, tenants: Vec<u16>, streams in vec(0..i64::MAX, 0..5)) {
            for hint in [Hint::Heartbeat { has_readers }, Hint::CheckAll, Hint::Changed(streams), Hint::Grown(tenants)] {
                prop_assert_eq!(Hint::decode(&hint.encode(node)), Some((node, hint)));
            }
        }
    }
}
