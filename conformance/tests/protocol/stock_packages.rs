//! The published packages that are built on the protocol, and the set-up in which they survive a lost node.

use tailwater_conformance::{Deployment, LossyProxy, Nginx, Setup, javascript, output_of};

async fn run(script: &str, arguments: &[&str]) {
    let mut script = javascript(script);
    script.args(arguments);
    // The Yjs server logs to the same output.
    assert_eq!(output_of(script).await.lines().last(), Some("ok"));
}

#[tokio::test]
async fn state_yjs_and_tanstack_work_across_nodes() {
    let server = Deployment::start(Setup::Cluster).await;
    for package in ["state", "yjs", "tanstack"] {
        run("clients/packages.js", &[package, server.url()]).await;
    }
}

#[tokio::test]
async fn tanstacks_subscription_gets_the_pages_that_its_snapshot_misses() {
    let server = Deployment::with_config(Setup::Sqlite, "limits.page_messages = 10").await;
    run("clients/packages.js", &["tanstack-pages", server.url()]).await;
}

#[tokio::test]
async fn with_the_wrapper_a_cut_at_any_byte_loses_and_repeats_nothing() {
    // Responses also end cleanly, and sooner than the stock reader puts up with.
    let server = Deployment::with_config(Setup::Cluster, "sse_max_age = '300ms'").await;
    let proxy = LossyProxy::start(server.address(), 1).await;
    proxy.set_cut_percent(10);
    run("clients/reliable-fetch.js", &["cuts", proxy.url()]).await;
    assert!(proxy.cut_requests() > 10 && proxy.cut_replies() > 10);
}

#[tokio::test]
async fn the_wrapper_resumes_past_last_event_id_and_knows_what_it_stored_before_a_close() {
    let server = Deployment::with_config(Setup::Sqlite, "sse_max_age = '300ms'").await;
    run("clients/reliable-fetch.js", &["resuming", server.url()]).await;
}

#[tokio::test]
async fn the_wrapper_passes_on_refusals_and_aborts() {
    run("clients/reliable-fetch.js", &["refusals", Deployment::start(Setup::Sqlite).await.url()]).await;
}

#[tokio::test]
async fn twenty_chats_in_one_page_outlive_a_killed_node_over_both_versions_of_http() {
    let mut server = Deployment::start(Setup::Cluster).await;
    let (_balancer, secure_url) = Nginx::with_tls(server.nodes.iter().map(|node| node.address())).await;
    // Over HTTP/1.1 the browser makes the others wait.
    for (victim, read_url, at_once) in [(0, server.url().to_owned(), "6"), (1, secure_url, "20")] {
        let pid = server.nodes[victim].pid().to_string();
        run("clients/browser-chats.js", &[server.url(), &read_url, &pid, at_once]).await;
        assert!(!server.nodes[victim].wait().await.success());
        server.nodes[victim].restart().await;
    }
}
