//! `examples/chat` in Chromium. The steps are in `clients/chat-example`.

use std::process::Command;

use tailwater_conformance::{Deployment, Node, Setup, javascript, output_of, tailwater};

const KEY: &str = "a-service-key-for-the-chat-tests";
const SECRET: &str = "a-secret-of-more-than-thirty-two-bytes";

async fn passes(script: Command) {
    let report = output_of(script).await;
    assert!(report.ends_with("all passed\n"), "{report}");
    print!("{report}");
}

#[tokio::test]
async fn loses_and_doubles_nothing_on_two_nodes() {
    let node = Node::builder().flag("--api-key", KEY).flag("--jwt-secret", SECRET);
    let mut server = Deployment::with_nodes(Setup::Cluster, node).await;
    let mut script = javascript("clients/chat-example/browser-cluster.js");
    script.env("TAILWATER_URL", server.url()).env("TAILWATER_JWT_SECRET", SECRET).env("KEY", KEY);
    script.env("VICTIM_URL", server.node(0).url()).env("VICTIM_PID", server.node(0).pid().to_string());
    passes(script).await;
    assert!(!server.nodes[0].wait().await.success());
}

#[tokio::test]
async fn one_command_starts_it_with_a_server_and_stops_both() {
    let data = tempfile::tempdir().unwrap();
    let mut script = javascript("clients/chat-example/browser-start.js");
    script.env("TAILWATER_BIN", tailwater().get_program()).env("TAILWATER_DATA_DIR", data.path());
    passes(script).await;
}

#[tokio::test]
async fn its_fetch_wrapper_leaves_keys_alone_and_resumes_from_any_start() {
    let server = Deployment::with_config(Setup::Sqlite, "sse_max_age = '300ms'").await;
    let mut script = javascript("clients/reliable-fetch-extensions.js");
    script.arg(server.url());
    passes(script).await;
}
