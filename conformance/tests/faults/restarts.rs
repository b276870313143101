//! The stock JavaScript producer never retries, so these must cost it no failed request at all.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Signal;
use tailwater_conformance::{
    Deployment, Endpoint, JSON, Node, Postgres, Process, Setup, Stream, eventually, javascript,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

struct StockClients {
    process: Process,
    stream: Stream,
}

impl StockClients {
    async fn start(endpoint: &Endpoint) -> Self {
        let stream = endpoint.create("orders", JSON).await;
        let mut process = Process::new("stock-clients", Signal::KILL);
        process.spawn(javascript(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/busy.js")).arg(stream.url()));
        let mut clients = Self { process, stream };
        clients.make_progress().await;
        clients
    }

    async fn make_progress(&mut self) {
        for _ in 0..10 {
            let tail = self.stream.tail().await;
            eventually("the stream grows", async || {
                assert!(self.process.try_wait().is_none(), "the clients failed:\n{}", self.process.logs());
                self.stream.tail().await > tail
            })
            .await;
        }
    }

    async fn finish(mut self) {
        self.make_progress().await;
        self.process.signal(Signal::USR2);
        assert!(self.process.wait().await.success(), "the clients failed:\n{}", self.process.logs());
    }
}

#[tokio::test]
async fn a_rolling_restart_costs_the_stock_clients_no_error() {
    let mut server = Deployment::start(Setup::Cluster).await;
    let mut clients = StockClients::start(&server).await;
    for node in [0, 1, 0, 1] {
        server.nodes[node].stop().await;
        clients.make_progress().await;
        server.nodes[node].restart().await;
        clients.make_progress().await;
    }
    clients.finish().await;
}

#[tokio::test]
async fn a_database_outage_of_three_seconds_costs_the_stock_clients_no_error() {
    let mut postgres = Postgres::start().await;
    let server = Deployment::on_database(postgres.database().await, 2, Node::builder()).await;
    let clients = StockClients::start(&server).await;
    postgres.crash().await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    postgres.restart().await;
    clients.finish().await;
}

/// A load balancer can move a write to another node only if its connection was never made.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_draining_node_answers_on_every_connection_that_was_made() {
    let mut node = Node::builder().start().await;
    for _ in 0..50 {
        let (answered, exited) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let clients: JoinSet<_> =
            (0..16).map(|_| keep_asking(node.address(), answered.clone(), exited.clone())).collect();
        eventually("the node is busy", async || answered.load(Relaxed) > 16).await;
        node.stop().await;
        exited.cancel();
        clients.join_all().await;
        node.restart().await;
    }
}

async fn keep_asking(address: SocketAddr, answered: Arc<AtomicUsize>, exited: CancellationToken) {
    while let Some(Ok(mut socket)) = exited.run_until_cancelled(TcpStream::connect(address)).await {
        let request = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n";
        let mut reply = String::new();
        socket.write_all(request).await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply:?}");
        answered.fetch_add(1, Relaxed);
    }
}
