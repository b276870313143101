//! `tailwater serve`.

use futures_util::{Stream, StreamExt, stream};

use super::{Outcome, print};
use crate::{
    Server,
    config::{Config, ServeFlags},
    telemetry,
};

pub(super) async fn serve(flags: ServeFlags) -> Outcome {
    let mut config = flags.clone().load()?;
    let _logs = telemetry::start_logging(&config);
    fit_open_files(&mut config);
    let (mut signals, mut hangups) = (Signals::new()?, hangups()?);
    let has_ui = !config.no_ui;
    let server = tokio::select! {
        server = Server::start(config) => server?,
        () = signals.next() => return Ok(()),
    };
    let inspector = if has_ui { format!("; the inspector is at {}/ui", server.url()) } else { String::new() };
    print(format_args!("tailwater is listening on {} (store: {}){inspector}", server.url(), server.store()));

    let reloads = async {
        while hangups.next().await.is_some() {
            let flags = flags.clone();
            match server.reload(move || flags.load()).await {
                Ok(()) => tracing::info!("read the keys, secrets and grants again"),
                Err(error) => tracing::error!("the keys, secrets and grants stay as they were: {error}"),
            }
        }
    };
    tokio::select! {
        () = signals.next() => {}
        () = reloads => {}
    }
    tracing::info!("draining; a second signal stops at once");
    tokio::select! {
        () = server.shutdown() => Ok(()),
        () = signals.next() => Err("stopped before the drain had finished".into()),
    }
}

/// Raises the limit on open files as far as allowed, and keeps connections within it, since past it the
/// server could neither refuse a client properly nor reach its database.
#[cfg(unix)]
fn fit_open_files(config: &mut Config) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let reserved =
        crate::http::OVERFLOW_CONNECTIONS + config.database.pool_size + config.database.writers + 128;
    let (limit, wanted) = (getrlimit(Resource::Nofile), (config.limits.connections + reserved) as u64);
    let raised = limit.maximum.map_or(wanted, |maximum| maximum.min(wanted));
    if limit.current.is_some_and(|current| current < raised) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit }).ok();
    }
    if let Some(files) = getrlimit(Resource::Nofile).current.filter(|files| *files < wanted) {
        config.limits.connections = (files as usize).saturating_sub(reserved).max(files as usize / 4);
        tracing::debug!(
            connections = config.limits.connections,
            "the limit on open files lowers that on connections"
        );
    }
}

#[cfg(not(unix))]
fn fit_open_files(_: &mut Config) {}

#[cfg(unix)]
fn hangups() -> std::io::Result<impl Stream<Item = ()> + Unpin> {
    let mut signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    Ok(stream::poll_fn(move |context| signal.poll_recv(context)))
}

#[cfg(not(unix))]
fn hangups() -> std::io::Result<impl Stream<Item = ()> + Unpin> {
    Ok(stream::pending())
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(not(unix))]
impl Signals {
    fn new() -> std::io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
