//! `Stream-Create`: a POST that creates its stream.

use serde_json::json;
use tailwater_conformance::{JSON, Request, Setup, Stream, TEXT, eventually};

use crate::kit::{CLOSE, CREATE, EPHEMERAL, Server, race};
use crate::samples::{MESSAGES, assert_messages, body, samples};

on_sqlite_and_cluster!(
    the_first_append_gives_the_stream_its_settings,
    racing_first_appends_are_all_stored_once,
    a_refused_append_creates_nothing,
    a_path_is_used_again_once_its_stream_has_ended,
    it_appends_to_old_streams_and_forks_them,
);

fn creating(stream: &Stream, body: impl ToString) -> Request {
    stream.post(body.to_string()).headers(&[CREATE])
}

async fn the_first_append_gives_the_stream_its_settings(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.stream("presence", "text/plain; charset=utf-8");
    let settings = [("stream-ttl", "3600"), ("stream-idle-close", "1800")];
    let first = creating(&stream, "a").headers(&settings).headers(&[EPHEMERAL]).await.expect(204);
    first.expect_header("stream-durability", "ephemeral");
    stream.head().await.expect_header("stream-durability", "durable");
    let others = [("stream-ttl", "1"), ("stream-idle-close", "1")];
    let tail = creating(&stream, "b").headers(&others).await.expect(204).offset();
    let head = stream.head().await.expect_header("content-type", "text/plain; charset=utf-8");
    assert_eq!(settings.map(|(name, _)| head.header(name)), settings.map(|(_, value)| Some(value)));
    assert_eq!((head.offset(), stream.text().await), (tail, "ab".into()));
    stream.put().headers(&settings).await.expect(200);
    creating(&server.stream("presence", JSON), 1).await.expect_error(409, "CONTENT_TYPE_MISMATCH");

    for (path, body, messages) in [("whole", "[1, 2]", json!([1, 2])), ("nothing", "", json!([]))] {
        let stream = server.stream(path, JSON);
        creating(&stream, body).headers(&[CLOSE, ("stream-close-reason", "done")]).await.expect(204);
        creating(&stream, 3).await.expect_error(409, "STREAM_CLOSED");
        assert_eq!(
            stream.get("offset=-1").await.expect_header("stream-close-reason", "done").json(),
            messages
        );
    }
}

async fn racing_first_appends_are_all_stored_once(setup: Setup) {
    let server = Server::start(setup).await;
    for round in 0..5 {
        let [plain, producer, keyed, guarded] = ["plain", "producer", "keyed", "guarded"]
            .map(|kind| server.stream(&format!("{kind}/{round}"), JSON));
        let replies = race((0..12).map(|racer| creating(&plain, racer))).await;
        let mut order = Vec::from_iter(0..12);
        order.sort_by_key(|racer| replies[*racer].clone().expect(204).offset());
        assert_eq!(plain.messages().await, order);

        let statuses = async |request: &dyn Fn() -> Request| {
            let mut statuses =
                Vec::from_iter(race((0..4).map(|_| request())).await.iter().map(|it| it.status));
            statuses.sort_unstable();
            statuses
        };
        assert_eq!(statuses(&|| creating(&producer, 1).producer("p", 0, 0)).await, [200, 204, 204, 204]);
        assert_eq!(statuses(&|| creating(&keyed, 1).header("idempotency-key", "k")).await, [204; 4]);
        assert_eq!(statuses(&|| creating(&guarded, 1).header("if-match", "-1")).await, [204, 412, 412, 412]);
        for stream in [&producer, &keyed, &guarded] {
            assert_eq!(stream.messages().await, [1]);
        }
        creating(&producer, 2).producer("p", 0, 1).await.expect(200);
    }
}

async fn a_refused_append_creates_nothing(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, source) = (server.stream("new", JSON), server.create("source", TEXT).await);
    let elsewhere = source.append("text").await;
    for (request, status, code) in [
        (stream.post("1"), 404, "STREAM_NOT_FOUND"),
        (stream.post("1").header("stream-create", false), 404, "STREAM_NOT_FOUND"),
        (creating(&stream, "{"), 400, "INVALID_JSON"),
        (creating(&stream, ""), 400, "EMPTY_BODY"),
        (creating(&stream, 1).header("stream-ttl", "soon"), 400, "INVALID_HEADER"),
        (creating(&stream, 1).header("stream-idle-close", "soon"), 400, "INVALID_HEADER"),
        (creating(&stream, 1).header("if-match", &elsewhere), 412, "OFFSET_MISMATCH"),
        (creating(&stream, 1).producer("p", 0, 99), 409, "PRODUCER_SEQ_GAP"),
        (creating(&stream, 1).header("stream-forked-from", "/v1/stream/missing"), 404, "STREAM_NOT_FOUND"),
        (creating(&stream, 1).header("stream-forked-from", source.path()), 409, "CONTENT_TYPE_MISMATCH"),
    ] {
        request.await.expect_error(status, code);
        stream.head().await.expect(404);
    }

    // With a fork left over, the source would answer 410.
    let fork = creating(&server.stream("new", TEXT), 1).header("stream-forked-from", source.path());
    fork.header("if-match", "-1").await.expect_error(412, "OFFSET_MISMATCH");
    source.delete().await.expect(204);
    source.head().await.expect(404);
    server.until_rows("streams", 0).await;
}

async fn a_path_is_used_again_once_its_stream_has_ended(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.stream("answer", JSON);
    let expired = creating(&stream, 1).header("stream-ttl", 1).producer("p", 0, 0).await.expect(200).offset();
    eventually("the stream has expired", async || stream.head().await.status == 404).await;
    let deleted = creating(&stream, 2).producer("p", 0, 0).await.expect(200).offset();
    stream.head().await.expect(200).expect_no_header("stream-ttl");
    stream.delete().await.expect(204);
    let tail = creating(&stream, 3).producer("p", 0, 0).await.expect(200).offset();
    assert_eq!(stream.messages().await, [3]);
    for old in [expired, deleted] {
        stream.get(&format!("offset={old}")).await.expect_error(410, "STALE_OFFSET");
    }

    let fork = server.fork("fork", "answer", &tail).await;
    stream.delete().await.expect(204);
    assert!(matches!(creating(&stream, 4).await.status, 409 | 410));
    assert_eq!(fork.messages().await, [3]);
}

async fn it_appends_to_old_streams_and_forks_them(setup: Setup) {
    let (server, samples) = samples(setup).await;
    for sample in &samples {
        creating(sample, body(MESSAGES..MESSAGES + 1)).await.expect(204);
        assert_messages(&sample.messages().await, 0..=MESSAGES, sample.name);

        let fork = server.stream(&format!("{}-fork", sample.name), JSON);
        let origin = [
            ("stream-forked-from", sample.path()),
            ("stream-fork-offset", &sample.offsets[15]),
            ("stream-fork-sub-offset", "1"),
        ];
        for seq in [0, 1] {
            creating(&fork, body(40..41)).headers(&origin).producer("p", 0, seq).await.expect(200);
        }
        assert_messages(&fork.messages().await, (0..16).chain([40, 40]), sample.name);
    }
}
