//! Addresses, credentials, and servers that are not Tailwater.

use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use rustix::process::Signal;
use tailwater_conformance::{Node, Port, Process, javascript};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::shell::{Ended, Running, Shell, start};

const TOKEN: &str = "s3cret-token";

#[tokio::test]
async fn a_flag_or_a_full_url_outranks_the_variable() {
    let (node, _) = start().await;
    let unused = Port::claim();
    let shell = Shell::new(&format!("http://{}", unused.address()));
    shell.output(&format!("create s --url {}/", node.url())).await;
    shell.output(&format!("info {}/v1/stream/s", node.url())).await;

    for command in ["info s", "append s 1", "create s", "tail s", "list"] {
        let ended = shell.run(&format!("{command} --retry-for 0")).await;
        ended.exits(9).says(&unused.address().to_string()).says("is the server running?");
    }
    shell.run(&format!("info s --url {}", node.address())).await.exits(2).says("must start with http://");
}

/// Lets `TOKEN` append and nothing else. It quotes what it refuses, as some gateways do.
async fn gateway(method: Method, headers: HeaderMap) -> Response {
    let credential = headers.get("authorization").map_or("", |value| value.to_str().unwrap());
    match (credential == format!("Bearer {TOKEN}"), method) {
        (true, Method::POST) => [("stream-next-offset", "1"), ("producer-epoch", "0")].into_response(),
        (true, _) => (StatusCode::FORBIDDEN, format!("{credential} may only write")).into_response(),
        (false, _) => (StatusCode::UNAUTHORIZED, format!("who is {credential}?")).into_response(),
    }
}

#[track_caller]
fn keeps_the_secret(ended: Ended) -> Ended {
    assert!(!format!("{}{}", ended.text(), ended.stderr).contains("s3cret"), "{}", ended.stderr);
    ended
}

#[tokio::test]
async fn a_credential_is_sent_and_never_printed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let serve = axum::serve(listener, axum::Router::new().fallback(gateway));
    let _server = AbortOnDropHandle::new(tokio::spawn(serve.into_future()));
    let shell = Shell::new(&format!("http://{address}"));
    let with_variable = async |name: &str, value: &str, line: &str| {
        let mut command = shell.command(line);
        command.env(name, value);
        keeps_the_secret(Running::spawn(command).finish().await)
    };

    shell.run("append s 1").await.exits(8).says("TAILWATER_TOKEN");
    keeps_the_secret(shell.run(&format!("append s 1 --token {TOKEN}")).await).exits(0);
    with_variable("TAILWATER_TOKEN", &format!("{TOKEN}\r\n"), "append s 1").await.exits(0);
    with_variable("TAILWATER_TOKEN", TOKEN, "delete s").await.exits(8).says("may only write");
    with_variable("TAILWATER_TOKEN", "s3cret-other", "list").await.exits(8).says("who is");
    with_variable("TAILWATER_TOKEN", "s3cret\nbroken", "list").await.exits(2);
    with_variable("TAILWATER_TOKEN", TOKEN, "read --help").await.exits(0);
    with_variable("TAILWATER_TOKEN", TOKEN, "read --no-such-flag").await.exits(2);

    let url = format!("http://me:s3cret-word@{address}/?signature=s3cret-query");
    with_variable("TAILWATER_URL", &url, "create s").await.exits(8);
    with_variable("TAILWATER_URL", &url, "create --help").await.exits(0);
    keeps_the_secret(shell.run(&format!("close {url}")).await).exits(8);
}

#[tokio::test]
async fn a_token_needs_only_the_permission_for_its_command() {
    let secret = "a secret that is long enough to sign tokens with";
    let node = Node::builder().env("TAILWATER_JWT_SECRET", secret).start().await;
    let shell = Shell::new(node.url());
    let mint = async |permissions: &str| {
        let mut command = shell.command(&format!("token --stream ** --allow {permissions}"));
        command.env("TAILWATER_JWT_SECRET", secret);
        format!("--token {}", Running::spawn(command).finish().await.exits(0).text().trim())
    };
    let (create, append, read) = (mint("create").await, mint("append").await, mint("read").await);

    shell.run("create log").await.exits(8);
    shell.output(&format!("create log -t text/plain {create}")).await;
    shell.pipe("1\n", &format!("append log {read}")).await.exits(8).says("nothing was stored");
    shell.pipe("1\n", &format!("append log {append}")).await.exits(5).says("text/plain");
    shell.pipe("one\n", &format!("append log -t text/plain {append}")).await.exits(0);
    shell.run(&format!("read log {append}")).await.exits(8);
    shell.run(&format!("read log {read}")).await.exits(0).prints("one\n");
}

#[tokio::test]
async fn another_server_works_but_is_not_asked_for_what_it_would_ignore() {
    let mut server = Process::new("reference-server", Signal::KILL);
    server.spawn(&mut javascript(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/library/reference-server.js")));
    server.wait_until_ready(|server| server.stdout().ends_with('\n')).await;
    let shell = Shell::new(server.stdout().trim());

    let empty = shell.run("create s --durability ephemeral").await.exits(0).says("had no effect");
    shell.output("append s 1").await;
    let conditional = format!("append s 9 --if-match {}", empty.text().trim());
    for command in [
        &conditional,
        "append s 9 --durability ephemeral",
        "append s 9 --request-key k",
        "append s 9 --trim-before now",
        "tail s -n 1",
        "read s --limit 1",
        "read s --match {}",
        "compact s",
    ] {
        shell.run(command).await.exits(2).says("needs a Tailwater server");
    }
    for command in ["read s --since 2020-01-01T00:00:00Z", "trim s --before now"] {
        shell.run(command).await.exits(2).says("not supported by this server");
    }
    shell.run("list").await.exits(2).says("no listing");
    shell.pipe("2\n3\n", "append s --close").await.exits(0);
    shell.run("tail s --offset -1").await.exits(0).prints("1\n2\n3\n");
}
