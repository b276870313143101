//! Loads heads by path. Lookups that arrive together share a query, which starts after all of them did.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures_util::StreamExt;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    model::{Head, Micros, Refusal, StreamPath},
    store::Store,
    streams::{Failure, failure::patiently},
};

const MAX_WAITING: usize = 65_536;
const MAX_PER_QUERY: usize = 1024;
const CONCURRENT_QUERIES: usize = 2;

#[derive(Debug, Clone)]
pub struct Found {
    pub head: Arc<Head>,
    /// The database's time when the head was read.
    pub now: Micros,
}

type Lookup = (StreamPath, oneshot::Sender<Result<Found, Failure>>);

pub struct HeadLoader {
    lookups: mpsc::Sender<Lookup>,
    wait: Duration,
}

pub struct Lookups {
    lookups: mpsc::Receiver<Lookup>,
    wait: Duration,
}

impl HeadLoader {
    pub fn new(wait: Duration) -> (Self, Lookups) {
        let (sender, receiver) = mpsc::channel(MAX_WAITING);
        (Self { lookups: sender, wait }, Lookups { lookups: receiver, wait })
    }

    /// The head may be that of a stream which has ended.
    pub async fn load(&self, path: &StreamPath) -> Result<Found, Failure> {
        let ask = async {
            loop {
                let (reply, answer) = oneshot::channel();
                let queued = self.lookups.try_send((path.clone(), reply));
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

impl Lookups {
    pub async fn serve(self, store: Arc<dyn Store>) {
        let batches = ReceiverStream::new(self.lookups).ready_chunks(MAX_PER_QUERY);
        let answers = batches.map(|lookups| answer(&*store, lookups, self.wait));
        answers.buffer_unordered(CONCURRENT_QUERIES).collect().await
    }
}

async fn answer(store: &dyn Store, lookups: Vec<Lookup>, wait: Duration) {
    let wanted: HashSet<_> =
        lookups.iter().filter(|(_, reply)| !reply.is_closed()).map(|(path, _)| path).collect();
    let paths: Vec<_> = wanted.into_iter().cloned().collect();
    if paths.is_empty() {
        return;
    }
    let found = patiently(wait, || store.heads(&paths)).await.map(|snapshot| {
        let entry = |head: Head| (head.spec.path.clone(), Found { head: Arc::new(head), now: snapshot.now });
        snapshot.heads.into_iter().map(entry).collect::<HashMap<_, _>>()
    });
    for (path, reply) in lookups {
        let result = match &found {
            Ok(found) => found.get(&path).cloned().ok_or(Refusal::NotFound.into()),
            Err(failure) => Err(failure.clone()),
        };
        reply.send(result).ok();
    }
}
