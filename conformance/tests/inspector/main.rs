//! The inspector: how it is served, and what it does in Chromium. The steps there are in `browser.js`.

use std::{fs, path::Path};

use tailwater_conformance::{Deployment, Node, Setup, javascript, output_of, tailwater};

const KEY: &str = "a-service-key-for-the-inspector";
const SECRET: &str = "a-secret-of-more-than-thirty-two-bytes";

const OPEN: &str = r#"
[[streams.rules]]
glob = "brief/**"
window = { max_bytes = "1KiB" }
"#;

#[tokio::test]
async fn works_in_chromium() {
    let guarded = Node::builder().flag("--api-key", KEY).flag("--jwt-secret", SECRET);
    let (open, guarded, lone) =
        tokio::join!(Deployment::with_config(Setup::Cluster, OPEN), guarded.start(), Node::builder().start());
    let mut script = javascript("tests/inspector/browser.js");
    script.env("OPEN_URL", open.url()).env("GUARDED_URL", guarded.url()).env("KEY", KEY);
    script.env("LONE_URL", lone.url()).env("LONE_PID", lone.pid().to_string());
    script.env("TAILWATER", tailwater().get_program()).env("TAILWATER_JWT_SECRET", SECRET);
    let report = output_of(script).await;
    assert!(report.ends_with("all passed\n"), "{report}");
    print!("{report}");
}

#[tokio::test]
async fn every_file_is_served_under_a_strict_policy_without_a_credential() {
    let node = Node::builder().flag("--api-key", KEY).start().await;
    node.get("/ui/main.js").await.expect(200).expect_header("content-type", "text/javascript; charset=utf-8");
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../server/ui")).unwrap() {
        let file = file.unwrap();
        let name = file.file_name().into_string().unwrap().replace("index.html", "");
        let reply = node.get(&format!("/ui/{name}")).await.expect(200);
        assert_eq!(reply.text(), fs::read_to_string(file.path()).unwrap(), "{name}");
        let policy = reply.header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none';") && !policy.contains("unsafe"), "{policy}");
    }
    node.get("/ui/missing.js").await.expect_error(404, "NOT_FOUND");
}

#[tokio::test]
async fn the_first_line_and_the_root_lead_to_it() {
    let node = Node::builder().flag("--api-key", KEY).start().await;
    assert!(
        node.stdout().ends_with(&format!("the inspector is at {}/ui\n", node.url())),
        "{}",
        node.stdout()
    );
    let like_curl = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let root = like_curl.build().unwrap().get(node.url()).send().await.unwrap();
    assert_eq!((root.status().as_u16(), root.headers()["location"].to_str().unwrap()), (307, "ui/"));
    assert!(root.text().await.unwrap().contains("the inspector at /ui"));
}

#[tokio::test]
async fn a_flag_a_variable_or_a_key_turns_it_off() {
    let node = Node::builder;
    for off in [node().arg("--no-ui"), node().env("TAILWATER_NO_UI", "true"), node().config("no_ui = true")] {
        let node = off.start().await;
        assert!(!node.stdout().contains("inspector"), "{}", node.stdout());
        for route in ["/", "/ui", "/ui/", "/ui/main.js"] {
            node.get(route).await.expect_error(404, "NOT_FOUND");
        }
        node.get("/v1/streams").await.expect(200);
    }
}
