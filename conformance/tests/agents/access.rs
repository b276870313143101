//! The grants that closing, trimming and creating need, and what CORS lets a page send and see.

use std::convert::Infallible;
use std::time::SystemTime;

use http::Method;
use jsonwebtoken::{EncodingKey, Header};
use serde_json::{Value, json};
use tailwater_conformance::{JSON, Node, Reply, Request, Setup};

use crate::kit::{Age, Alternating, CLOSE, CREATE, Server, TRIM_ALL, items};

on_sqlite_and_cluster!(
    the_close_grant_allows_a_close_without_data_and_nothing_else,
    the_close_grant_closes_a_stream_of_any_age,
    a_producer_may_ask_after_itself_with_the_append_grant,
    a_trim_needs_delete_and_a_snapshot_append_too,
    creating_with_an_append_needs_both_grants,
);

const SECRET: &str = "a-secret-of-thirty-two-bytes-7d3b";

/// A server that asks for tokens, and its stream `chat/a`, which holds the message `1`.
async fn guarded(setup: Setup) -> (Server, Alternating) {
    let server = Server::with(setup, Age::Rows, Node::builder().flag("--jwt-secret", SECRET)).await;
    let stream = server.stream("chat/a", JSON);
    allowing("create", stream.put().body("1")).await.expect(201);
    (server, stream)
}

/// Adds a token for `chat/*`. `allow` has spaces between the permissions.
fn allowing(allow: &str, request: Request) -> Request {
    let grant = json!({ "stream": "chat/*", "allow": Vec::from_iter(allow.split(' ')) });
    let claims =
        json!({ "exp": SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600, "grants": [grant] });
    let key = EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
    let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
    request.header("authorization", format!("Bearer {token}"))
}

async fn assert_open_with(stream: &Alternating, messages: Value) {
    let page = allowing("read", stream.get("offset=-1")).await.expect(200);
    assert_eq!(page.expect_no_header("stream-closed").json(), messages);
}

async fn the_close_grant_allows_a_close_without_data_and_nothing_else(setup: Setup) {
    let (server, stream) = guarded(setup).await;
    let (new, foreign) = (server.stream("chat/new", JSON), server.stream("other", JSON));
    let close = || stream.post("").headers(&[CLOSE]);
    let of_unknown_length =
        reqwest::Body::wrap_stream(futures_util::stream::iter([Ok::<_, Infallible>("2")]));
    for request in [
        close().body("2"),
        close().body(of_unknown_length),
        close().header("stream-seq", "z"),
        close().header("idempotency-key", "k"),
        close().headers(&[TRIM_ALL]),
        new.post("").headers(&[CLOSE, CREATE]),
        new.put().headers(&[CLOSE]),
        foreign.post("").headers(&[CLOSE]),
        stream.post("2"),
        stream.post(""),
        stream.get("offset=-1"),
        stream.delete(),
    ] {
        allowing("close", request).await.expect_error(403, "FORBIDDEN");
    }
    allowing("close", stream.head()).await.expect(403);
    allowing("close", close().producer("p", 0, 0)).await.expect(401);
    assert_eq!(allowing("close", server.get("/v1/streams")).await.json()["streams"], json!([]));
    allowing("read create delete admin", close()).await.expect(403);
    assert_open_with(&stream, json!([1])).await;

    for allow in ["close", "close", "append"] {
        let stop = allowing(allow, close().header("stream-close-reason", "stopped"));
        stop.await.expect(204).expect_header("stream-close-reason", "stopped");
    }
    allowing("append", stream.post("2")).await.expect_error(409, "STREAM_CLOSED");
}

async fn the_close_grant_closes_a_stream_of_any_age(setup: Setup) {
    let mut server = Server::with(setup, Age::Rows, Node::builder().flag("--jwt-secret", SECRET)).await;
    for age in Age::ALL {
        let path = format!("chat/{age:?}");
        allowing("create", server.stream(&path, JSON).put().body("1")).await.expect(201);
        server.age_to(age).await;
        server.assert_ages(&path, &[age]).await;
        let stream = server.stream(&path, JSON);
        allowing("close", stream.post("").headers(&[CLOSE])).await.expect(204);
        let page = allowing("read", stream.get("offset=-1")).await.expect_header("stream-closed", "true");
        assert_eq!(page.json(), json!([1]));
    }
}

async fn a_producer_may_ask_after_itself_with_the_append_grant(setup: Setup) {
    let (_server, stream) = guarded(setup).await;
    allowing("append", stream.post("2").producer("p", 3, 0)).await.expect(200);
    let head = || stream.head().header("producer-id", "p");
    allowing("append", head()).await.expect(200).expect_header("producer-epoch", "3");
    allowing("append", stream.head()).await.expect(403);
    for refused in [
        head(),
        allowing("create close delete", head()),
        allowing("append", stream.get("offset=-1").header("producer-id", "p")),
    ] {
        refused.await.expect(401).expect_no_header("producer-epoch");
    }
}

async fn a_trim_needs_delete_and_a_snapshot_append_too(setup: Setup) {
    let (_server, stream) = guarded(setup).await;
    let trim = |body: &'static str| stream.post(body).headers(&[TRIM_ALL]);
    for (allow, request) in [
        ("read append create close admin", trim("")),
        ("read append create close admin", trim("2")),
        ("delete close", trim("2")),
        ("delete", trim("").headers(&[CLOSE])),
    ] {
        allowing(allow, request).await.expect_error(403, "FORBIDDEN");
    }
    // A producer's state is a writer's to change.
    allowing("delete", trim("").producer("p", 9, 0)).await.expect(401);
    assert_open_with(&stream, json!([1])).await;
    allowing("delete append", trim("2")).await.expect(204);
    assert_open_with(&stream, json!([2])).await;
    allowing("delete", trim("")).await.expect(204);
    assert_open_with(&stream, json!([])).await;
}

async fn creating_with_an_append_needs_both_grants(setup: Setup) {
    let (server, stream) = guarded(setup).await;
    let new = server.stream("chat/new", JSON);
    for allow in ["append", "create"] {
        for target in [&new, &stream] {
            allowing(allow, target.post("2").headers(&[CREATE])).await.expect_error(403, "FORBIDDEN");
        }
    }
    let fork = || new.post("2").headers(&[CREATE]).header("stream-forked-from", stream.path());
    allowing("append create", fork()).await.expect_error(403, "FORBIDDEN");
    allowing("read", new.head()).await.expect(404);

    allowing("append create read", fork()).await.expect(204);
    assert_open_with(&new, json!([1, 2])).await;
    allowing("append create", server.stream("chat/b", JSON).post("2").headers(&[CREATE])).await.expect(204);
}

#[tokio::test]
async fn cors_covers_every_header() {
    let server = Server::start(Setup::Sqlite).await;
    let stream = server.create("chat", JSON).await;
    let from_a_page = |request: Request| request.header("origin", "http://localhost:5173");
    let assert_lists = |reply: Reply, header: &str, names: &str| {
        let listed = items(&reply, header);
        assert!(names.split(' ').all(|name| listed.contains(&name.to_owned())), "{names} in {listed:?}");
    };

    let preflight =
        from_a_page(stream.request(Method::OPTIONS)).header("access-control-request-method", "POST");
    let sent = "idempotency-key stream-close-reason stream-create stream-idle-close stream-trim-before";
    assert_lists(preflight.await, "access-control-allow-headers", sent);
    let seen =
        "idempotent-replayed stream-close-reason stream-first-message stream-first-offset stream-idle-close";
    for request in [stream.head(), stream.get("offset=-1"), stream.post("1"), stream.post("{")] {
        assert_lists(from_a_page(request).await, "access-control-expose-headers", seen);
    }
}
