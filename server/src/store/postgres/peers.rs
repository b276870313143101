//! Runs all that a node does about other nodes: sending hints, receiving them, and watching for frozen ones.

use std::sync::Arc;

use async_trait::async_trait;

use super::{listener, shared::Postgres, watchdog};
use crate::{
    model::StreamId,
    store::{Peers, Watcher},
};

#[async_trait]
impl Peers for Postgres {
    fn announce(&self, streams: &mut dyn Iterator<Item = StreamId>) {
        self.hints.add_changed(streams);
    }

    fn ask_for_hints(&self) {
        self.hints.say_readers_soon();
    }

    fn hints_arrive(&self) -> bool {
        self.hints.is_listening()
    }

    fn announce_growth(&self, tenant: u16) {
        self.hints.add_grown(&[tenant]);
    }

    fn growth_heard(&self, tenant: u16) -> Option<u32> {
        self.hints.is_listening().then(|| self.hints.times_grown(tenant))
    }

    async fn run(&self, watcher: Arc<dyn Watcher>) {
        tokio::join!(
            self.hints.send_forever(&*watcher),
            listener::listen_forever(&self.hints, &*watcher),
            watchdog::run(&self.home.database)
        );
    }
}
