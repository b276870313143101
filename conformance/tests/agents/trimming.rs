//! `Stream-Trim-Before`, and snapshots.

use serde_json::json;
use tailwater_conformance::{JSON, Request, Setup, Stream, TEXT, eventually};

use crate::kit::{CLOSE, EPHEMERAL, Server, TRIM_ALL, messages_in, race};
use crate::samples::{HUGE, MESSAGES, assert_messages, samples};

on_sqlite_and_cluster!(
    ephemeral_messages_before_the_offset_go_too,
    a_trim_removes_just_what_comes_before_its_offset,
    a_snapshot_frees_all_that_no_fork_needs,
    one_of_many_snapshots_wins_and_the_others_trim_nothing,
    a_repeat_does_not_trim_again,
    a_refused_request_neither_appends_nor_trims,
    a_delete_with_the_parameters_of_a_read_deletes_nothing,
);

const START: &str = "stream-start-offset";

fn trim(stream: &Stream, offset: &str) -> Request {
    stream.post("").header("stream-trim-before", offset)
}

async fn a_trim_removes_just_what_comes_before_its_offset(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let offsets = &sample.offsets;
        // Between appends, inside one, on both sides of a message that spans segments, and at the tail.
        for start in [3, 5, HUGE, HUGE + 1, 21, MESSAGES] {
            if start == 21 {
                sample.close().await;
            }
            let trimmed =
                trim(sample, &offsets[start]).await.expect(204).expect_header(START, &offsets[start]);
            assert_eq!(trimmed.offset(), offsets[MESSAGES]);
            for earlier in ["-1", &offsets[start - 1]] {
                trim(sample, earlier).await.expect(204).expect_header(START, &offsets[start]);
            }

            let kept = sample.get("offset=-1").await.expect(200).expect_header("stream-gap", "true");
            assert_messages(&kept.messages(), start..MESSAGES, sample.name);
            sample
                .get(&format!("offset={}&limit=1", offsets[start]))
                .await
                .expect(200)
                .expect_no_header("stream-gap");
            for mode in ["", "&live=long-poll", "&live=sse"] {
                let behind = sample.get(&format!("offset={}{mode}", offsets[start - 1])).await;
                behind.expect_error(410, "OFFSET_TRIMMED").expect_header(START, &offsets[start]);
            }
        }
    }
}

async fn a_snapshot_frees_all_that_no_fork_needs(setup: Setup) {
    let (server, samples) = samples(setup).await;
    let pieces = async |path: &str| server.stored(path).await.into_iter().sum::<i64>();
    let mut forks = Vec::new();
    for sample in &samples {
        let fork = server.fork(&format!("{}-fork", sample.name), sample.name, &sample.offsets[5]).await;
        forks.push((fork, pieces(sample.name).await));
        let tail = &sample.offsets[MESSAGES];
        let readers = [sample.sse(tail).await, sample.sse(tail).await];
        let snapshot = sample.post(r#"["snap", "shot"]"#).headers(&[TRIM_ALL, CLOSE, ("if-match", tail)]);
        snapshot.await.expect(204).expect_header(START, tail).expect_header("stream-closed", "true");
        for reader in readers {
            assert_eq!(messages_in(&reader.rest().await), ["snap", "shot"]);
        }
        assert_eq!(server.listed(sample.name).await["size"], r#""snap","shot","#.len());
    }
    for (sample, (fork, before)) in samples.iter().zip(&forks) {
        // The snapshot has added a row.
        eventually("what follows the fork is freed", async || pieces(sample.name).await - 1 < *before).await;
        assert_messages(&fork.messages().await, 0..5, sample.name);
        fork.delete().await.expect(204);
    }
    for sample in &samples {
        eventually("only the snapshot is left", async || server.stored(sample.name).await == [1, 0, 0]).await;
        let page = sample.get("offset=-1").await.expect_header("stream-first-message", &MESSAGES.to_string());
        assert_eq!(page.json(), json!(["snap", "shot"]));
    }
    // A fork's trim takes nothing from its source.
    assert_messages(&server.stream("source", JSON).get("offset=-1&limit=9").await.messages(), 0..9, "source");
}

async fn one_of_many_snapshots_wins_and_the_others_trim_nothing(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("state", JSON).await;
    for _ in 0..10 {
        let read_up_to = stream.append(r#""update""#).await;
        let snapshot =
            |racer: usize| stream.post(racer.to_string()).headers(&[TRIM_ALL, ("if-match", &read_up_to)]);
        let replies = race((0..8).map(snapshot)).await;
        let won = Vec::from_iter((0..8).filter(|racer| replies[*racer].status != 412));
        assert!(won.len() == 1 && replies[won[0]].header(START) == Some(&read_up_to), "{replies:?}");
        assert_eq!(stream.messages().await, won);
    }

    // Without a condition, the snapshot takes its place among plain appends, and all after it are kept.
    let post =
        |racer: usize| stream.post(racer.to_string()).headers(if racer == 8 { &[TRIM_ALL] } else { &[] });
    let offsets = Vec::from_iter(race((0..16).map(post)).await.into_iter().map(|it| it.expect(204).offset()));
    let mut kept = Vec::from_iter((0..16).filter(|racer| offsets[*racer] >= offsets[8]));
    kept.sort_by_key(|racer| &offsets[*racer]);
    assert_eq!(stream.messages().await, kept);
}

async fn a_repeat_does_not_trim_again(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("log", TEXT).await;
    let by_producer = [("producer-id", "p"), ("producer-epoch", "0"), ("producer-seq", "0")];
    for (identity, body, status) in [
        (&by_producer[..], "snapshot ", 200),
        (&[("idempotency-key", "with data")], "snapshot ", 204),
        (&[("idempotency-key", "without")], "", 204),
    ] {
        let start = stream.append("old ").await;
        let snapshot = || stream.post(body).headers(identity).headers(&[TRIM_ALL]);
        snapshot().await.expect(status).expect_header(START, &start);
        stream.append("new").await;
        snapshot().await.expect(204).expect_header(START, &start);
        assert_eq!(stream.text().await, format!("{body}new"));
    }
}

async fn a_refused_request_neither_appends_nor_trims(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.stream("state", JSON);
    trim(&stream, "now").await.expect_error(404, "STREAM_NOT_FOUND");
    let of_an_earlier_life = stream.put().body("0").await.expect(201).offset();
    stream.delete().await.expect(204);
    stream.put().await.expect(201);
    let tail = stream.post("[1, 2]").producer("p", 1, 0).header("stream-seq", "b").await.expect(200).offset();
    let past_the_tail = server.fork("fork", "state", &tail).await.append("3").await;

    let snapshot = |body: &'static str| stream.post(body).headers(&[TRIM_ALL]);
    snapshot("{").await.expect_error(400, "INVALID_JSON");
    snapshot("0").headers(&[EPHEMERAL]).await.expect_error(400, "INVALID_HEADER");
    snapshot("0").header("stream-seq", "a").await.expect_error(409, "SEQ_CONFLICT");
    snapshot("0").producer("p", 0, 1).await.expect_error(403, "PRODUCER_FENCED");
    for body in ["", "0"] {
        snapshot(body).header("if-match", "-1").await.expect_error(412, "OFFSET_MISMATCH");
        let before = |offset: &str| stream.post(body).header("stream-trim-before", offset);
        before("nonsense").await.expect_error(400, "INVALID_OFFSET");
        before(&of_an_earlier_life).await.expect_error(410, "STALE_OFFSET");
        assert!(matches!(before(&past_the_tail).await.status, 400 | 410));
    }
    stream.close().await;
    snapshot("0").await.expect_error(409, "STREAM_CLOSED");
    assert_eq!(stream.messages().await, [1, 2]);
}

async fn a_delete_with_the_parameters_of_a_read_deletes_nothing(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("state", JSON).await;
    let tail = stream.append("1").await;
    let delete =
        |query: &str| server.node(1).request(http::Method::DELETE, &format!("{}?{query}", stream.path()));
    let (offset, before) = (format!("offset={tail}"), format!("before={tail}"));
    for query in [
        &offset,
        &before,
        "offset=",
        "last=1",
        "from-message=1",
        "since=2020-01-01T00:00:00Z",
        "match=%7B%7D",
    ] {
        delete(query).await.expect_error(400, "INVALID_QUERY");
    }
    assert_eq!(stream.messages().await, [1]);
    delete("unknown=1").await.expect(204);
}

#[tokio::test]
async fn a_live_reader_that_a_trim_overtakes_is_told_so() {
    let server = Server::start(Setup::Cluster).await;
    let (asleep, awake) = (server.node(0), server.node(1));
    let stream = asleep.create("state", JSON).await;
    let mut reader = stream.sse("-1").await;
    reader.expect("control").await;
    asleep.freeze();
    // Too large to travel with the news of it.
    stream.via(awake).append(json!("x".repeat(100_000)).to_string()).await;
    stream.via(awake).post("1").headers(&[TRIM_ALL]).await.expect(204);
    server.until_rows("chunks", 1).await;
    asleep.thaw();
    assert_eq!(reader.expect("error").await.json()["code"], "OFFSET_TRIMMED");
}

#[tokio::test]
async fn a_live_reader_gets_the_message_just_before_a_snapshot() {
    let server = Server::start(Setup::Cluster).await;
    let (asleep, awake) = (server.node(0), server.node(1));
    let stream = asleep.create("state", JSON).await;
    let mut reader = stream.sse("-1").await;
    reader.expect("control").await;
    asleep.freeze();
    stream.via(awake).append(r#""update""#).await;
    // The fork keeps the trimmed row from being freed, however long the node sleeps.
    awake.stream("fork", JSON).put().header("stream-forked-from", stream.path()).await.expect(201);
    stream.via(awake).post(r#""snapshot""#).headers(&[TRIM_ALL, CLOSE]).await.expect(204);
    asleep.thaw();
    assert_eq!(messages_in(&reader.rest().await), ["update", "snapshot"]);
}

async fn ephemeral_messages_before_the_offset_go_too(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("s", JSON).await;
    stream.append("1").await;
    let offset = stream.post("2").headers(&[EPHEMERAL]).await.expect(204).offset();
    stream.post("3").headers(&[EPHEMERAL]).await.expect(204);
    stream.append("4").await;
    stream
        .post("")
        .header("stream-trim-before", &offset)
        .await
        .expect(204)
        .expect_header("stream-start-offset", &offset);
    assert_eq!(stream.messages().await, [3, 4]);
}
