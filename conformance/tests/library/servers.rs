use std::time::Duration;

use futures_util::TryStreamExt;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tailwater_conformance::{Deployment, Process, javascript, within};
use tailwater_producer::{Client, Message, Read, ReadMode, RetryPolicy, StreamHandle};

/// Runs each `async fn(&Server)` as one test on each server.
macro_rules! on_both_servers {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn reference() {
                $crate::servers::on_reference(super::$test).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn tailwater() {
                $crate::servers::on_tailwater("", super::$test).await;
            }
        }
    )+};
}
pub(crate) use on_both_servers;

pub async fn on_reference(test: impl AsyncFnOnce(&Server)) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/library/reference-server.js");
    let mut process = Process::new("reference-server", Signal::KILL);
    process.spawn(&mut javascript(script));
    process.wait_until_ready(|process| process.stdout().ends_with('\n')).await;
    within("the test ends", test(&Server::at(process.stdout().trim()))).await;
}

/// Runs `test` on Tailwater in this process, with `config` added to its configuration file.
pub async fn on_tailwater(config: &str, test: impl AsyncFnOnce(&Server)) {
    let dir = tempfile::tempdir().unwrap();
    let config = format!("long_poll_timeout = \"500ms\"\n{config}");
    let server =
        tailwater::Server::builder().data_dir(dir.path()).config_toml(&config).start().await.unwrap();
    within("the test ends", test(&Server::at(server.url()))).await;
    server.shutdown().await;
}

/// A running server, as a test sees it.
pub struct Server {
    pub url: String,
    pub client: Client,
}

impl Server {
    fn at(url: &str) -> Self {
        Self { url: url.to_owned(), client: client(url) }
    }

    /// Creates a JSON stream.
    pub async fn create(&self, path: &str) -> StreamHandle {
        let stream = self.client.stream(path).unwrap();
        stream.create().await.unwrap();
        stream
    }
}

pub fn client(url: &str) -> Client {
    let retry =
        RetryPolicy::default().initial_delay(Duration::from_millis(1)).max_delay(Duration::from_millis(20));
    Client::builder(url).retry(retry).build().unwrap()
}

/// The stream at `path` through each of two nodes, if the set-up has two.
pub fn on_two_nodes(server: &Deployment, path: &str) -> [StreamHandle; 2] {
    [0, 1].map(|index| client(server.node(index).url()).stream(path).unwrap())
}

pub const MODES: [ReadMode; 3] = [ReadMode::CatchUp, ReadMode::LongPoll, ReadMode::Sse];

pub fn number(value: u32) -> Message {
    Message::json(&value).unwrap()
}

pub async fn messages<T: DeserializeOwned + Send + 'static>(read: Read) -> Vec<T> {
    read.json().map_ok(|batch| batch.data).try_concat().await.unwrap()
}

pub async fn numbers(stream: &StreamHandle) -> Vec<u32> {
    messages(stream.read()).await
}
