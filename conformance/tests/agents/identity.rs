//! `Stream-Id` and `Stream-If-Id`: telling a stream from another that has taken its path.

use serde_json::json;
use tailwater_conformance::{JSON, Setup};

use crate::kit::{EPHEMERAL, Server, race};

on_sqlite_and_cluster!(a_request_for_a_stream_that_was_replaced_changes_nothing);

async fn a_request_for_a_stream_that_was_replaced_changes_nothing(setup: Setup) {
    let server = Server::start(setup).await;
    let chat = server.stream("chat", JSON);
    let old = chat.put().await.expect(201).header("stream-id").unwrap().to_owned();
    // Twice, so that each node remembers the old stream.
    for _ in 0..2 {
        chat.post("0").header("stream-if-id", &old).await.expect(204);
    }
    chat.get("offset=-1").await.expect_header("stream-id", &old);
    chat.head().await.expect_header("stream-id", &old).expect_header("stream-next-message", "2");
    chat.delete().header("stream-if-id", &old).await.expect(204);
    chat.delete().header("stream-if-id", &old).await.expect_error(404, "STREAM_NOT_FOUND");
    let recreating = chat.post("0").headers(&[("stream-create", "true"), ("stream-if-id", &old)]);
    recreating.await.expect_error(404, "STREAM_NOT_FOUND");

    let new = chat.put().body("1").await.expect(201).header("stream-id").unwrap().to_owned();
    chat.post("2").header("idempotency-key", "used").await.expect(204);
    for _ in 0..2 {
        for request in [
            chat.post("2").header("idempotency-key", "used"),
            chat.post("0"),
            chat.post("0").headers(&[EPHEMERAL]),
            chat.post("").header("stream-closed", "true"),
            chat.post("").header("stream-trim-before", "now"),
            chat.delete(),
        ] {
            request.header("stream-if-id", &old).await.expect_error(412, "STREAM_REPLACED");
        }
    }
    for _ in 0..2 {
        chat.post("2").header("stream-if-id", &new).await.expect(204);
    }
    chat.delete().header("stream-if-id", "latest").await.expect_error(400, "INVALID_HEADER");
    assert_eq!(chat.get("offset=-1").await.json(), json!([1, 2, 2, 2]));

    let deletes = race((0..4).map(|_| chat.delete().header("stream-if-id", &new))).await;
    assert_eq!(deletes.iter().filter(|reply| reply.status == 204).count(), 1);
}
