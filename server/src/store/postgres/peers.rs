//! Runs all that a node does about other nodes: sending hints, receiving them, and watching for frozen ones.

use std::sync::Arc;

use async_trait::async_trait;

use super::{hints::Hints, listener, watchdog};
use crate::{
    model::StreamId,
    store::{Peers, Watcher},
};

#[async_trait]
impl Peers for Hints {
    fn announce(&self, streams: &mut dyn Iterator<Item = StreamId>) {
        self.add_changed(streams);
    }

    fn ask_for_hints(&self) {
        self.say_readers_soon();
    }

    fn hints_arrive(&self) -> bool {
        self.is_listening()
    }

    fn announce_growth(&self, tenant: u16) {
        self.add_grown(&[tenant]);
    }

    fn growth_heard(&self, tenant: u16) -> Option<u32> {
        self.is_listening().then(|| self.times_grown(tenant))
    }

    async fn run(&self, watcher: Arc<dyn Watcher>) {
        tokio::join!(
            self.send_forever(&*watcher),
            listener::listen_forever(self, &*watcher),
            watchdog::run(&self.pool)
        );
    }
}
