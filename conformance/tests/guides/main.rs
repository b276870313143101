//! Runs the commands and the code of the guides, taken from their Markdown.
//!
//! A block's first line says what is done with it. Any other block fails the test.
//!
//! | Block | Is |
//! |---|---|
//! | `sh` | run in the guide's one bash session. It must succeed, and print only what the guide shows |
//! | `text` | compared with what the `sh` block before it printed. `…` stands for any part of a line |
//! | `sh terminal=NAME` | started in another session, and left running |
//! | `text terminal=NAME` | awaited as that session's next output |
//! | `js file=NAME`, in any language | saved in the sessions' folder |
//! | `js from=PATH`, in any language | looked for, line by line, in that file of the repository |
//! | `sh skip="REASON"`, in any language | left out |

mod guide;
mod markdown;
mod terminal;

use regex::Regex;
use tailwater_conformance::{JSON, Node, example, javascript, output_of};

use crate::guide::{Guide, repository_file};

#[tokio::test]
async fn readme() {
    let mut guide = Guide::open("README.md").await;
    guide.replace("cargo run --release --", "tailwater");
    let [serve, requests, tests, dependency] = &guide.blocks()[..] else {
        panic!("the README has other blocks than this test knows");
    };

    guide.terminal("server").start(&serve.text);
    guide.terminal("server").shows("tailwater is listening on …").await;
    let (_, read) = requests.text.lines().find_map(|line| line.split_once("# read: ")).unwrap();
    let control = r#"data:{"streamNextOffset":"…","streamCursor":"…","upToDate":true}"#;
    let output = format!("{read}event: data\ndata:{read}\nid:…\n\nevent: control\n{control}\nid:…");
    guide.terminal("client").start(&requests.text);
    guide.terminal("client").shows(&output).await;

    let command = tests.text.split_whitespace().next().unwrap();
    assert!(repository_file(".ci/run").contains(command), "CI does not run {command}");

    let line = Regex::new(r#"(?m)^(\S+) = \{ path = "\.\./tailwater/(\S+)" \}$"#).unwrap();
    let (_, [name, folder]) = line.captures(&dependency.text).expect("no dependency by path").extract();
    assert!(repository_file(&format!("{folder}/Cargo.toml")).contains(&format!("name = \"{name}\"")));
}

#[tokio::test]
async fn first_stream() {
    let mut guide = Guide::open("docs/first-stream.md").await;
    guide.replace("cargo run --quiet", &format!("{:?}", example("first_producer").get_program()));
    guide.follow().await;
}

#[tokio::test]
async fn chat() {
    let mut guide = Guide::open("docs/chat.md").await;
    // So that the page has to reconnect every second, and not every minute.
    let short_responses = "echo 'sse_max_age = \"1s\"' > short.toml; export TAILWATER_CONFIG=short.toml";
    guide.terminal("tailwater").run(short_responses).await;
    guide.follow().await;

    let token = tempfile::NamedTempFile::new().unwrap();
    let mint = "TAILWATER_JWT_SECRET=$(cat secret.txt) tailwater token --allow delete --stream '**'";
    guide.terminal("operator").run(&format!("{mint} > {:?}", token.path())).await;

    let mut script = javascript("tests/guides/browser-chat.js");
    script.env("DELETE_TOKEN", std::fs::read_to_string(token.path()).unwrap().trim());
    script.arg(format!("http://127.0.0.1:{}", guide.port("3000")));
    script.arg(guide.terminal("back-end").process_group().to_string());
    assert_eq!(output_of(script).await, "all passed\n");
    guide.terminal("back-end").shows("The model was stopped.").await;
}

#[tokio::test]
async fn order_log() {
    Guide::open("docs/order-log.md").await.follow().await;
}

#[tokio::test]
async fn production() {
    Guide::open("docs/production.md").await.follow().await;
}

#[tokio::test]
async fn the_alerts_of_production_name_real_metrics() {
    let node = Node::builder().start().await;
    node.create("orders", JSON).await;
    let metrics = node.get("/metrics").await.expect(200);

    let (page, alert) =
        (repository_file("docs/production.md"), Regex::new(r"(?m)^\| `\S*(tailwater_\w+)").unwrap());
    let names = Vec::from_iter(alert.captures_iter(&page).map(|found| found[1].to_owned()));
    assert!(!names.is_empty());
    for name in names {
        assert!(metrics.text().contains(&format!("# TYPE {name} ")), "a node has no metric {name}");
    }
}
