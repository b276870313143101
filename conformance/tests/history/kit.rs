//! What the tests of this suite share.

use std::process::Output;

use tailwater_conformance::{AT_ONCE, BINARY, Bucket, Deployment, Endpoint, Node, Setup, Stream, eventually};

pub const NEVER: &str = "packing.after = 'never'\n";
pub const PACK_AT_ONCE: &str = "packing.after = '0s'\n";
pub const UNARCHIVED: &str = "segments WHERE object_id IS NULL";

/// Archives at once, with these further settings.
pub async fn archiving(setup: Setup, bucket: &Bucket, config: &str) -> Deployment {
    Deployment::with_nodes(setup, bucket.attach(Node::builder()).config(&format!("{AT_ONCE}{config}"))).await
}

pub async fn until_rows(server: &Deployment, table: &str, count: i64) {
    eventually(&format!("{table} has {count} rows"), async || server.rows(table).await == count).await;
}

pub async fn until_archived(server: &Deployment) {
    until_rows(server, "chunks", 0).await;
    until_rows(server, UNARCHIVED, 0).await;
}

/// Bytes that do not compress.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A closed stream.
pub async fn finished(server: &Endpoint, path: &str, data: &[u8]) -> Stream {
    let stream = server.stream(path, BINARY);
    stream.put().header("stream-closed", true).body(data.to_vec()).await.expect(201);
    stream
}

/// `series` is without the prefix `tailwater_`.
pub async fn metric(node: &Endpoint, series: &str) -> f64 {
    let reply = node.get("/metrics").await.expect(200);
    let line = reply.text().lines().find_map(|line| line.strip_prefix("tailwater_")?.strip_prefix(series));
    line.unwrap_or_else(|| panic!("no {series}")).trim().parse().unwrap()
}

/// The exit code and the standard output of `tailwater archive verify`.
pub async fn verify(bucket: &Bucket, server: &Deployment) -> (i32, String) {
    let mut command = tokio::process::Command::from(bucket.verify());
    match &server.database {
        Some(database) => command.args(["--database-url", database.url()]),
        None => command.arg("--data-dir").arg(server.node(0).data_dir()),
    };
    let Output { status, stdout, .. } = command.output().await.unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap())
}
