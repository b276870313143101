//! Which web pages may use a server.

use http::Method;
use tailwater_conformance::{Endpoint, Node, TEXT};

use crate::support::{Bearer, KEY, guarded};

const APP: &str = "https://app.example";
const FOREIGN: &str = "https://foreign.example";

/// Whether a browser would let a page of this origin send a request and see the answer.
async fn is_allowed(server: &Endpoint, origin: &str) -> bool {
    let preflight =
        server.request(Method::OPTIONS, "/v1/stream/a").header("access-control-request-method", "PUT");
    let mut verdicts = Vec::new();
    for request in [preflight, server.get("/v1/stream/a"), server.get("/v1/stream/a").bearer(KEY)] {
        let reply = request.header("origin", origin).await;
        assert_eq!(reply.header("access-control-allow-credentials"), None);
        verdicts
            .push(reply.header("access-control-allow-origin").is_some_and(|it| it == "*" || it == origin));
    }
    assert!(verdicts.iter().all(|verdict| *verdict == verdicts[0]), "{origin}: {verdicts:?}");
    verdicts[0]
}

#[tokio::test]
async fn the_default_depends_on_credentials_and_a_list_replaces_it() {
    let local = "http://localhost:5173";
    for (node, expected) in [
        (guarded(), [true, true, true]),
        (guarded().flag("--cors-origin", APP), [true, false, false]),
        (Node::builder(), [false, false, true]),
        (Node::builder().arg("--allow-anonymous"), [false, false, true]),
        (Node::builder().flag("--cors-origin", APP).flag("--cors-origin", local), [true, false, true]),
        (Node::builder().flag("--cors-origin", "*"), [true, true, true]),
    ] {
        let server = node.clone().start().await;
        for (origin, expected) in [APP, FOREIGN, local].into_iter().zip(expected) {
            assert_eq!(is_allowed(&server, origin).await, expected, "{origin} on {node:?}");
        }
        assert!(is_allowed(&server, server.url()).await, "its own origin on {node:?}");
    }
}

#[tokio::test]
async fn an_open_server_refuses_other_origins_and_stores_nothing() {
    let server = Node::builder().start().await;
    let (stream, new) = (server.create("log", TEXT).await, server.stream("new", TEXT));
    for origin in [FOREIGN, "null", "http://localhost.example"] {
        for request in
            [stream.post("x"), stream.get(""), stream.delete(), new.put(), server.get("/v1/streams")]
        {
            request.header("origin", origin).await.expect_error(403, "FORBIDDEN");
        }
    }
    // A page that has pointed its own name at this machine.
    let rebound =
        stream.post("x").header("origin", "http://rebound.example").header("host", "rebound.example");
    rebound.await.expect_error(403, "FORBIDDEN");

    stream.post("mine").header("origin", "http://localhost:5173").await.expect(204);
    assert_eq!(stream.text().await, "mine");
    new.head().await.expect(404);
}
