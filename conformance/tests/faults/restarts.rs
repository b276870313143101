//! The stock JavaScript producer never retries, so these must cost it no failed request at all.

use std::time::Duration;

use rustix::process::Signal;
use tailwater_conformance::{
    Deployment, Endpoint, JSON, Node, Postgres, Process, Setup, Stream, eventually, javascript,
};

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
