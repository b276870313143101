//! The ways into a cluster, for the clients that choose one for each request and repeat requests themselves.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tailwater_conformance::{Endpoint, JSON, Node, Reply, Request, Stream};
use tokio::time::{sleep, timeout};

use super::load::Actor;
use super::workloads::NOT_STORED;

/// A client gives up on a request after this long, as on one to a frozen node.
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Routes {
    /// The load balancer's first.
    endpoints: Vec<Endpoint>,
}

impl Routes {
    pub fn new(front: &Endpoint, nodes: &[Node]) -> Self {
        Self { endpoints: [front].into_iter().chain(nodes.iter().map(|node| &**node)).cloned().collect() }
    }

    /// Through the load balancer, or straight to a node.
    pub fn any(&self, actor: &mut Actor, path: &str) -> Stream {
        actor.random.choice(&self.endpoints).unwrap().stream(path, JSON)
    }

    /// Through two different nodes.
    pub fn two_nodes(&self, actor: &mut Actor, path: &str) -> [Stream; 2] {
        let mut nodes = Vec::from_iter(&self.endpoints[1..]);
        actor.random.shuffle(&mut nodes);
        [nodes[0].stream(path, JSON), nodes[1].stream(path, JSON)]
    }

    /// Repeats a request, by any route, until it gets one of the `expected` statuses.
    pub async fn insist(
        &self,
        actor: &mut Actor,
        path: &str,
        expected: &[u16],
        request: impl Fn(&Stream) -> Request,
    ) -> Reply {
        loop {
            let stream = self.any(actor, path);
            match send(actor, request(&stream), expected).await {
                Ok(reply) => return reply,
                Err(_) => pause().await,
            }
        }
    }

    /// Reads from the start to the tail through one node, and gives each page with its messages. It gives nothing
    /// if a fault or a trim came in between.
    pub async fn read<T: DeserializeOwned>(&self, actor: &mut Actor, path: &str) -> Option<Vec<Page<T>>> {
        let [stream, _] = self.two_nodes(actor, path);
        let (mut offset, mut pages) = ("-1".to_owned(), Vec::new());
        loop {
            let reply = send(actor, stream.get(&format!("offset={offset}")), &[200, 410]).await.ok()?;
            if reply.status == 410 && reply.error().0 == "OFFSET_TRIMMED" {
                return None;
            }
            let Ok(messages) = serde_json::from_slice(&reply.body) else {
                actor.report(format!("a read of {path} from {offset} gave {reply:?}"));
                return None;
            };
            let is_last = reply.header("stream-up-to-date").is_some();
            offset = reply.offset();
            pages.push(Page { reply, messages });
            if is_last {
                return Some(pages);
            }
        }
    }
}

pub struct Page<T> {
    pub reply: Reply,
    pub messages: Vec<T>,
}

/// What a fault can make of any request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    NotStored,
    Unknown,
}

/// A status that is neither `expected` nor due to a fault is a violation, after which the run goes on.
pub async fn send(actor: &Actor, request: Request, expected: &[u16]) -> Result<Reply, Failure> {
    match timeout(TIMEOUT, request.try_send()).await {
        Ok(Ok(reply)) if expected.contains(&reply.status) => Ok(reply),
        Ok(Ok(reply)) if NOT_STORED.contains(&reply.status) => Err(Failure::NotStored),
        Ok(Ok(reply)) if matches!(reply.status, 502 | 504) => Err(Failure::Unknown),
        Ok(Ok(reply)) => {
            actor.report(format!("expected one of {expected:?}, got {reply:?}"));
            Err(Failure::Unknown)
        }
        Ok(Err(error)) if error.is_connect() => Err(Failure::NotStored),
        Ok(Err(_)) | Err(_) => Err(Failure::Unknown),
    }
}

/// Between a failed request and its repeat.
pub async fn pause() {
    sleep(RETRY_PAUSE).await;
}
