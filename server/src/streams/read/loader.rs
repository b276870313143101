//! Lookups in one shard that arrive together share a query, which starts after all of them did.

use std::{hash::Hash, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures_util::StreamExt;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    store::{self, Shard},
    streams::{Failure, failure::patiently, node::Node},
};

const MAX_WAITING: usize = 65_536;
const CONCURRENT_QUERIES: usize = 2;

type Lookup<K, V> = (K, oneshot::Sender<Result<Option<V>, Failure>>);

pub(super) struct Loader<K, V> {
    /// By shard.
    lookups: Vec<mpsc::Sender<Lookup<K, V>>>,
    wait: Duration,
}

impl<K: Clone + Eq + Hash + Send + Sync + 'static, V: Clone + Send + 'static> Loader<K, V> {
    /// `query` leaves out the keys that it does not find.
    pub fn start<F>(node: &Node, max_per_query: usize, query: fn(Arc<dyn Shard>, Arc<[K]>) -> F) -> Self
    where
        F: Future<Output = store::Result<HashMap<K, V>>> + Send + 'static,
    {
        let in_shard =
            |shard: usize| Self::start_in(node, node.shards.with_home[shard].clone(), max_per_query, query);
        Self { lookups: node.shards.sharding.all().map(in_shard).collect(), wait: node.config.database_wait }
    }

    fn start_in<F>(
        node: &Node,
        store: Arc<dyn Shard>,
        max_per_query: usize,
        query: fn(Arc<dyn Shard>, Arc<[K]>) -> F,
    ) -> mpsc::Sender<Lookup<K, V>>
    where
        F: Future<Output = store::Result<HashMap<K, V>>> + Send + 'static,
    {
        let ((sender, receiver), wait) = (mpsc::channel(MAX_WAITING), node.config.database_wait);
        let answer = move |lookups: Vec<Lookup<K, V>>| {
            let store = store.clone();
            async move {
                let awaited = lookups.iter().filter(|(_, reply)| !reply.is_closed());
                let keys: Arc<[K]> =
                    HashSet::from_iter(awaited.map(|(key, _)| key.clone())).into_iter().collect();
                if keys.is_empty() {
                    return;
                }
                let found = patiently(wait, || query(store.clone(), keys.clone())).await;
                for (key, reply) in lookups {
                    reply
                        .send(found.as_ref().map(|found| found.get(&key).cloned()).map_err(Failure::clone))
                        .ok();
                }
            }
        };
        let batches = ReceiverStream::new(receiver).ready_chunks(max_per_query);
        node.spawn(batches.for_each_concurrent(CONCURRENT_QUERIES, answer));
        sender
    }

    pub async fn load(&self, shard: usize, key: &K) -> Result<Option<V>, Failure> {
        let ask = async {
            loop {
                let (reply, answer) = oneshot::channel();
                let queued = self.lookups[shard].try_send((key.clone(), reply));
                queued.map_err(|_| Failure::Overloaded("too many reads are waiting for the database"))?;
                // A shared query can give up while this lookup still has time.
                match answer.await.map_err(|_| Failure::Unavailable)? {
                    Err(Failure::Unavailable) => {}
                    result => return result,
                }
            }
        };
        timeout(self.wait, ask).await.unwrap_or(Err(Failure::Unavailable))
    }
}
