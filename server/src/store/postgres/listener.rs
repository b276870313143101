//! Receives the hints of other nodes.

use std::{convert::Infallible, io, time::Duration};

use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    hints::{BEAT, CHANNEL, Hint, Hints, in_time},
    outbox::PUBLISHED,
};
use crate::store::Watcher;

/// Without this node's own beat for so long, the listener is dead or sits behind a transaction pooler.
const SILENCE: Duration = Duration::from_secs(3);

pub(super) async fn listen_forever(hints: &Hints, watcher: &dyn Watcher) {
    let mut has_warned = false;
    loop {
        let Err(error) = listen(hints, watcher).await;
        if hints.set_listening(false) || !has_warned {
            tracing::warn!(
                %error,
                "LISTEN is not working, so live readers are served by polling; \
                 behind a transaction pooler, set --database-listen-url"
            );
            has_warned = true;
        }
        sleep(BEAT / 2).await;
    }
}

async fn listen(hints: &Hints, watcher: &dyn Watcher) -> sqlx::Result<Infallible> {
    let options =
        hints.database.listen_options.clone().ok_or(io::Error::other("the URL leads to a pooler"))?;
    let options = options.application_name("tailwater-listener");
    let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(2 * BEAT).connect_lazy_with(options);
    let mut listener = in_time(PgListener::connect_with(&pool)).await?;
    listener.eager_reconnect(false);
    in_time(listener.listen(CHANNEL)).await?;
    watcher.check_all();

    let mut heard_self = Instant::now();
    loop {
        // Unlike `recv`, this reports a lost connection.
        let notification = timeout_at(heard_self + SILENCE, listener.try_recv())
            .await
            .map_err(|_| io::Error::other("no notification arrives"))??
            .ok_or_else(|| io::Error::other("the connection was lost"))?;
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
            Some((_, Hint::CheckAll)) => watcher.check_all(),
            Some((_, Hint::Beat { has_readers: true })) => hints.peer_has_readers(),
            None if notification.payload() == PUBLISHED => hints.published.notify_one(),
            Some((_, Hint::Beat { has_readers: false })) | None => {}
        }
    }
}
