//! The programs in `producer/examples`.

use tailwater_conformance::{Node, example, output_of, within};

async fn run(node: &Node, name: &str, args: &[&str]) -> String {
    let mut command = example(name);
    command.args(args).env("TAILWATER_URL", node.url()).env("no_proxy", "127.0.0.1");
    within("the example ends", output_of(command)).await
}

#[tokio::test]
async fn the_order_log_counts_each_order_once() {
    let node = Node::builder().start().await;
    let dir = tempfile::tempdir().unwrap();
    let ledger = dir.path().join("ledger.json");
    let tally = async || run(&node, "order_log", &["tally", ledger.to_str().unwrap()]).await;

    assert_eq!(run(&node, "order_log", &["place", "2500"]).await, "placed 2500 orders\n");
    assert_eq!(tally().await, "2500 new, 2500 orders and 312625000 cents in all\n");
    assert_eq!(tally().await, "0 new, 2500 orders and 312625000 cents in all\n");
    assert_eq!(run(&node, "order_log", &["place", "3"]).await, "placed 3 orders\n");
    assert_eq!(tally().await, "3 new, 2503 orders and 312625600 cents in all\n");
}

#[tokio::test]
async fn the_token_stream_resumes_where_it_was_left() {
    let node = Node::builder().start().await;
    assert_eq!(
        run(&node, "token_stream", &[]).await,
        "A stream outlives its connections. [connection lost] \
         So a reader can leave, come back with its offset, and miss nothing.\n"
    );
}

#[tokio::test]
async fn the_job_is_approved_once() {
    let node = Node::builder().start().await;
    let transcript = run(&node, "job_messages", &[]).await;
    let expected = [
        r#"job: progress "built""#,
        r#"job: question "deploy?""#,
        r#"progress so far: ["built"]"#,
        "approval: New",
        "approval: Repeat",
        r#"job: progress "deployed""#,
        r#"progress since: ["deployed"]"#,
        r#"approvals: ["yes"]"#,
    ];
    assert_eq!(transcript.lines().collect::<Vec<_>>(), expected);
}
