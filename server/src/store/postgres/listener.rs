//! Receives the hints of other nodes.

use std::{convert::Infallible, time::Duration};

use sqlx::{
    Executor,
    postgres::{PgConnectOptions, PgListener, PgPoolOptions},
};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    hints::{CHANNEL, Hint, Hints, PUBLISHED, in_time},
    pool::{Borrower, only},
};
use crate::store::{Result, StoreError, Watcher, columns::Fields};

/// Without this node's own heartbeat for so long, the listener is dead.
const SILENCE: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const WHERE_AM_I: &str = "SELECT pg_backend_pid()::bigint, current_setting('transaction_read_only')::boolean";

pub(super) async fn listen_forever(hints: &Hints, watcher: &dyn Watcher) {
    let (mut has_warned, mut pause) = (false, FIRST_PAUSE);
    loop {
        // If the database has one slot left, requests need it more.
        while hints.pool.usage().open == 0 || hints.pool.connector.is_failing() {
            pause = FIRST_PAUSE;
            sleep(FIRST_PAUSE / 5).await;
        }
        let Err(error) = listen(hints, watcher).await;
        let was_listening = hints.set_listening(false);
        if was_listening || !has_warned {
            tracing::warn!(
                cause = error.cause(),
                "LISTEN is not working, so live readers are served by polling"
            );
            has_warned = true;
        }
        pause = if was_listening { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
        sleep(pause).await;
    }
}

fn unavailable(cause: &str) -> StoreError {
    StoreError::Unavailable(cause.into())
}

async fn connect(hints: &Hints, host: &PgConnectOptions) -> Result<PgListener> {
    let options = host.clone().application_name("tailwater-listener");
    let pool =
        PgPoolOptions::new().max_connections(1).acquire_timeout(SILENCE / 2).connect_lazy_with(options);
    let mut listener = PgListener::connect_with(&pool).await?;
    listener.eager_reconnect(false);

    // Through a transaction pooler, LISTEN would stay on a connection that goes on to other clients. Such a
    // pooler gives the same back end to the next client, or another back end to this one.
    let first = listener.fetch_one(WHERE_AM_I).await?;
    if first.flag(1)? {
        return Err(StoreError::read_only(false));
    }
    let own = first.int(0)?;
    let mut is_shared = only(&hints.pool.fetch_plain(Borrower::Writer, WHERE_AM_I).await?)?.int(0)? == own;
    for _ in 0..2 {
        is_shared |= listener.fetch_one(WHERE_AM_I).await?.int(0)? != own;
    }
    if is_shared {
        return Err(unavailable(
            "the URL leads to a transaction pooler; set --database-listen-url to a direct one",
        ));
    }
    listener.listen(CHANNEL).await?;
    Ok(listener)
}

async fn listen(hints: &Hints, watcher: &dyn Watcher) -> Result<Infallible> {
    let mut connected = Err(unavailable("the URL names no host"));
    for host in &hints.listen_target.hosts {
        connected = in_time(connect(hints, host)).await;
        if connected.is_ok() {
            break;
        }
    }
    let mut listener = connected?;
    watcher.check_all();
    hints.heartbeat_now();

    let mut heard_self = Instant::now();
    loop {
        // Unlike `recv`, this reports a lost connection.
        let notification = timeout_at(heard_self + SILENCE, listener.try_recv())
            .await
            .map_err(|_| {
                unavailable(
                    "no notification arrives; --database-listen-url must be direct, and of the same database",
                )
            })??
            .ok_or_else(|| unavailable("the connection was lost"))?;
        match Hint::decode(notification.payload()) {
            Some((node, _)) if node == hints.node => {
                heard_self = Instant::now();
                if hints.set_listening(true) {
                    tracing::debug!("LISTEN is working");
                }
            }
            Some((_, Hint::Changed(streams))) => {
                streams.into_iter().for_each(|stream| watcher.changed(stream))
            }
            Some((_, Hint::Grown(tenants))) => hints.heard_grown(tenants),
            Some((_, Hint::CheckAll)) => watcher.check_all(),
            Some((_, Hint::Heartbeat { has_readers: true })) => hints.peer_has_readers(),
            None if notification.payload() == PUBLISHED => hints.published.notify_one(),
            Some((_, Hint::Heartbeat { has_readers: false })) | None => {}
        }
    }
}
