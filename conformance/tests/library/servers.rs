use std::time::Duration;

use futures_util::TryStreamExt;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tailwater_conformance::{Process, javascript};
use tailwater_producer::{Client, Message, Read, RetryPolicy, StreamHandle};

/// Runs each `async fn(&Server)` as one test on each server.
macro_rules! on_both_servers {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn reference() {
                let server = $crate::servers::Server::reference().await;
                tailwater_conformance::within("the test ends", super::$test(&server)).await;
            }
        }
    )+};
}
pub(crate) use on_both_servers;

pub struct Server {
    pub url: String,
    pub client: Client,
    _process: Process,
}

impl Server {
    pub async fn reference() -> Self {
        let mut process = Process::new("reference-server", Signal::KILL);
        process.spawn(&mut javascript(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/library/reference-server.js"
        )));
        process.wait_until_ready(|process| process.stdout().ends_with('\n')).await;
        let url = process.stdout().trim().to_owned();
        Self { client: client(&url), url, _process: process }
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

pub fn number(value: u32) -> Message {
    Message::json(&value).unwrap()
}

pub async fn messages<T: DeserializeOwned + Send + 'static>(read: Read) -> Vec<T> {
    read.json().map_ok(|batch| batch.data).try_concat().await.unwrap()
}

pub async fn numbers(stream: &StreamHandle) -> Vec<u32> {
    messages(stream.read()).await
}
