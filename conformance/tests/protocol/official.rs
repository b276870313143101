//! The protocol's official suite, in each set-up.

use serde_json::Value;
use tailwater_conformance::{Deployment, Node, Setup, javascript, on_each_setup, output_of};

const SUBSCRIPTIONS: bool = false;
/// Subscriptions add six tests, of which official/suite.test.js excludes one.
const TESTS: u64 = if SUBSCRIPTIONS { 337 } else { 332 };

on_each_setup!(every_test_passes);

async fn every_test_passes(setup: Setup) {
    let server = Deployment::with_nodes(setup, Node::builder().flag("--long-poll-timeout", "500ms")).await;
    let report = tempfile::NamedTempFile::new().unwrap();

    let mut vitest = javascript("node_modules/vitest/vitest.mjs");
    vitest.args(["run", "official/suite.test.js", "--no-cache", "--testTimeout=60000", "--pool=threads"]);
    vitest.args(["--reporter=dot", "--reporter=json", "--outputFile.json"]).arg(report.path());
    vitest
        .env("SERVER_URL", server.url())
        .env("SUBSCRIPTIONS", SUBSCRIPTIONS.to_string())
        .env("NO_COLOR", "1");
    output_of(vitest).await;

    let report: Value = serde_json::from_slice(&std::fs::read(report.path()).unwrap()).unwrap();
    assert_eq!(report["numFailedTests"], 0);
    assert_eq!(report["numPassedTests"], TESTS);
}
