//! What the tests of this suite share.

use serde_json::Value;
use tailwater_conformance::{Endpoint, Request, Stream, TEXT};

/// Streams, and bytes.
pub async fn usage(server: &Endpoint, prefix: &str) -> (i64, i64) {
    let usage = server.get(&format!("/v1/usage?prefix={prefix}")).await.expect(200).json();
    (usage["streams"].as_i64().unwrap(), usage["bytes"].as_i64().unwrap())
}

pub async fn stream_with(server: &Endpoint, path: &str, text: &str) -> Stream {
    let stream = server.stream(path, TEXT);
    stream.put().body(text.to_owned()).await.expect(201);
    stream
}

/// At the source's tail.
pub async fn fork(server: &Endpoint, path: &str, source: &Stream) -> Stream {
    let fork = server.stream(path, TEXT);
    fork.put().header("stream-forked-from", source.path()).await.expect(201);
    fork
}

pub fn trim(stream: &Stream, before: &str) -> Request {
    stream.post("").header("stream-trim-before", before)
}

pub async fn listed(server: &Endpoint) -> Vec<Value> {
    let page = server.get("/v1/streams?limit=1000").await.expect(200).json();
    page["streams"].as_array().unwrap().iter().map(|entry| entry["path"].clone()).collect()
}
