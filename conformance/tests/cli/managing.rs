//! `create`, `info`, `close`, `delete` and `list`.

use futures_util::StreamExt;
use serde_json::{Value, json};
use tailwater_conformance::{Deployment, JSON, Setup, on_each_setup};

use crate::shell::{Shell, numbers, start};

on_each_setup!(a_stream_goes_from_create_to_delete);

async fn a_stream_goes_from_create_to_delete(setup: Setup) {
    let server = Deployment::start(setup).await;
    let shell = Shell::new(server.url());
    let url = format!("{}/v1/stream/orders/42", server.url());

    shell.run("create orders/42").await.exits(0).says(&format!("created {url} (durable)"));
    shell.run("create /orders/42").await.exits(0).says("already there");
    shell.run("create orders/42 -t text/plain").await.exits(5).says("STREAM_EXISTS");
    shell.run(r#"append orders/42 {"id":1}"#).await.exits(0).says("stored 1 message\n");
    let tail = shell.pipe("2\n3\n", "append -q orders/42").await.exits(0).says_nothing();
    shell.run(&format!("read {url}")).await.exits(0).prints("{\"id\":1}\n2\n3\n").says_nothing();

    let end = shell.output("close orders/42").await;
    assert_eq!(end, tail.text().trim_end());
    shell.run("info orders/42").await.exits(0).prints(&format!(
        "url           {url}\ncontent type  application/json\ndurability    durable\n\
         next offset   {end}\nstate         closed\n"
    ));
    shell.run("append orders/42 4").await.exits(5).says("closed");
    shell.pipe("4\n", "append orders/42").await.exits(5).says("closed").says("nothing was stored");

    shell.run("delete orders/42").await.exits(0).prints("");
    for command in ["info", "read", "tail", "append", "close", "delete"] {
        shell.run(&format!("{command} orders/42")).await.exits(4).says(&url).prints("");
    }
}

pub async fn info(shell: &Shell, stream: &str) -> Value {
    serde_json::from_str(&shell.output(&format!("info --json {stream}")).await).unwrap()
}

#[tokio::test]
async fn create_sets_the_mode_and_the_lifetime() {
    let (_node, shell) = start().await;
    shell.output("create a --durability ephemeral --ttl 2h").await;
    let a = info(&shell, "a").await;
    assert_eq!((&a["durability"], &a["ttl_seconds"]), (&json!("ephemeral"), &json!(7200)));
    assert!(shell.output("info a").await.ends_with("expires       after 2h idle"));

    shell.output("create b --ttl 90").await;
    assert_eq!(info(&shell, "b").await["ttl_seconds"], 90);
    shell.output("create c --expires-at 2100-01-01T02:00:00+02:00").await;
    assert_eq!(info(&shell, "c").await["expires_at"], "2100-01-01T00:00:00Z");

    shell.run("create d --expires-at 2100-01-01T02:00:00").await.exits(2).says("with its zone");
    shell.run("create d --durability forever").await.exits(2).says("\"ephemeral\"");
    shell.run("create d --ttl 1h --expires-at 2100-01-01T00:00:00Z").await.exits(2);
    shell.run("create a/../d").await.exits(2).says("\"..\"");
    shell.run("info d").await.exits(4);
}

#[tokio::test]
async fn a_fork_starts_with_its_sources_data_and_type() {
    let (node, shell) = start().await;
    shell.output("create log -t text/plain").await;
    let first = shell.output("append log one,").await;
    shell.output("append log two").await;

    shell.output("create whole --fork log --closed").await;
    shell.output(&format!("create early --fork {}/v1/stream/log --fork-offset {first}", node.url())).await;
    shell.output(&format!("create part --fork log --fork-offset {first} --fork-sub-offset 1")).await;
    shell.output("append early else").await;

    for (stream, text) in [("log", "one,two"), ("whole", "one,two"), ("early", "one,else"), ("part", "one,t")]
    {
        assert_eq!(shell.output(&format!("read {stream}")).await, text);
    }
    assert_eq!(info(&shell, "whole").await["closed"], true);
    shell.run("create orphan --fork nothing").await.exits(4);
}

#[tokio::test]
async fn list_filters_and_describes() {
    let (_node, shell) = start().await;
    shell.run("list").await.exits(0).prints("");
    for stream in ["chat/b", "chat/a --ttl 1m --durability ephemeral", "café?#%", "orders"] {
        shell.output(&format!("create {stream}")).await;
    }
    shell.pipe(numbers(1..=3), "append orders --close").await.exits(0);

    assert_eq!(shell.output("list").await, "café?#%\nchat/a\nchat/b\norders");
    assert_eq!(shell.output("list chat/").await, "chat/a\nchat/b");
    assert_eq!(shell.output("list --after chat/a --limit 1").await, "chat/b");
    let long = shell.output("list -l chat/a").await;
    let columns = ["ephemeral", "open", "0", "B", "after", "1m", "idle", JSON, "chat/a"];
    assert_eq!(long.split_whitespace().collect::<Vec<_>>(), columns);

    let orders: Value = serde_json::from_str(&shell.output("list --json ord").await).unwrap();
    assert_eq!((&orders["path"], &orders["closed"]), (&json!("orders"), &json!(true)));
    assert_eq!(orders["next_offset"], info(&shell, "orders").await["next_offset"]);
}

#[tokio::test]
async fn list_follows_pages() {
    let (node, shell) = start().await;
    let paths: Vec<_> = (0..1005).map(|number| format!("s{number:04}")).collect();
    let creations = futures_util::stream::iter(&paths).map(|path| node.create(path, JSON));
    creations.buffer_unordered(64).count().await;
    assert_eq!(shell.output("list").await, paths.join("\n"));
    assert_eq!(shell.output("list --limit 1002").await, paths[..1002].join("\n"));
}

#[tokio::test]
async fn an_expiry_can_be_the_last_second_of_the_year_9999() {
    let (node, shell) = start().await;
    let never = "9999-12-31T23:59:59Z";
    shell.output(&format!("create s --expires-at {never}")).await;
    node.stream("s", "").head().await.expect(200).expect_header("stream-expires-at", never);
    for line in ["info s", "list --json"] {
        assert!(shell.output(line).await.contains(never), "{line}");
    }
}
