//! The protocol's official suite, in each set-up. Three of them pack and archive all data at once.

use serde_json::Value;
use tailwater_conformance::{AT_ONCE, Bucket, Deployment, Node, Setup, javascript, on_setups, output_of};

/// Of 338: official/suite.test.js excludes one, and says why.
const TESTS: u64 = 337;
/// Leaves that test out a second way, so that it stays out whatever becomes of the first.
const ALL_OTHERS: &str = "--testNamePattern=^(?!.*rejects unsafe webhook URLs)";

on_setups!(every_test_passes: sqlite Sqlite, postgres Postgres, cluster Cluster, shards Shards);

async fn every_test_passes(setup: Setup) {
    let node = Node::builder().flag("--long-poll-timeout", "500ms").arg("--allow-loopback-webhooks");
    let bucket = if setup == Setup::Postgres { None } else { Some(Bucket::start().await) };
    let node = bucket.iter().fold(node, |node, bucket| bucket.attach(node).config(AT_ONCE));
    let server = Deployment::with_nodes(setup, node).await;
    let report = tempfile::NamedTempFile::new().unwrap();

    let mut vitest = javascript("node_modules/vitest/vitest.mjs");
    vitest.args(["run", "official/suite.test.js", "--no-cache", "--testTimeout=60000", "--pool=threads"]);
    vitest.args(["--reporter=dot", "--reporter=json", "--outputFile.json"]).arg(report.path());
    vitest.env("SERVER_URL", server.url()).arg(ALL_OTHERS).env("NO_COLOR", "1");
    output_of(vitest).await;

    let report: Value = serde_json::from_slice(&std::fs::read(report.path()).unwrap()).unwrap();
    assert_eq!(report["numFailedTests"], 0);
    assert_eq!(report["numPassedTests"], TESTS);
    assert_eq!(server.rows("segments WHERE object_id IS NOT NULL").await > 100, bucket.is_some());
}
