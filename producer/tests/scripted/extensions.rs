//! Extensions, when answers are lost or the server ignores them.

use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use tailwater_producer::{Durability, ErrorKind, Novelty, Outcome, ReadMode, Start};

use crate::mock::{JSON, Mock, number, soon, spawn};

/// How every Tailwater answers an append.
const STORED: [(&str, &str); 2] = [("stream-next-offset", "1"), ("stream-durability", "durable")];

#[tokio::test]
async fn a_read_that_the_server_misunderstands_gives_no_data() {
    let mock = Mock::start().await;
    let read = mock.stream().read();
    for (read, query) in [
        (read.clone().start(Start::Message(7)), "from-message=7"),
        (read.clone().start(Start::Since(SystemTime::UNIX_EPOCH)), "since=1970-01-01T00%3A00%3A00Z"),
        (read.clone().start(Start::LastBefore(2, "9".into())), "last=2&before=9"),
        (read.matching("{}"), "offset=-1&match=%7B%7D"),
    ] {
        let batches = spawn(read.bytes().try_collect::<Vec<_>>());
        let call = mock.next().await;
        assert_eq!(call.query(), query);
        call.page("1", &["stream-up-to-date"], "[1]").await;
        assert_eq!(batches.await.unwrap().unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[tokio::test]
async fn a_match_resumes_after_pages_and_events_without_data() {
    let mock = Mock::start().await;
    let read = mock.stream().read().start(Start::Message(0)).matching("{}").mode(ReadMode::Sse);
    let batches = spawn(read.json::<u32>().try_collect::<Vec<_>>());
    for (start, next, at_tail) in [("from-message=0", "1", ""), ("offset=1", "2", "true")] {
        let call = mock.next().await;
        assert_eq!(call.query(), format!("{start}&match=%7B%7D"));
        let offsets = [("stream-first-offset", "0"), ("stream-next-offset", next)];
        call.reply(200, &[JSON, offsets[0], offsets[1], ("stream-up-to-date", at_tail)], "[]").await;
    }
    for (offset, events) in [
        (2, "event: control\ndata: {\"streamNextOffset\":\"3\"}\n\nevent: data\ndata: [4]\n\n"),
        (
            3,
            "event: data\ndata: [4]\n\nevent: control\ndata: {\"streamNextOffset\":\"4\",\"streamClosed\":true}\n\n",
        ),
    ] {
        let call = mock.next().await;
        assert_eq!(call.query(), format!("offset={offset}&match=%7B%7D&live=sse"));
        call.reply(200, &[("content-type", "text/event-stream")], events).await;
    }
    let batches = batches.await.unwrap().unwrap();
    let seen: Vec<_> = batches.iter().map(|batch| (&batch.data[..], batch.offset.as_str())).collect();
    assert_eq!(seen, [(&[][..], "1"), (&[], "2"), (&[], "3"), (&[4], "4")]);
    assert_eq!(batches[3].first_offset, Some("3".into()));
}

#[tokio::test]
async fn a_write_that_the_server_misunderstands_is_an_error() {
    let mock = Mock::start().await;
    let stream = mock.stream();
    let unsupported = |error: tailwater_producer::Error, outcome| {
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::Unsupported, outcome));
    };

    let create = spawn(stream.create().idle_close(Duration::from_millis(1500)));
    let call = mock.next().await;
    assert_eq!(call.headers["stream-idle-close"], "2");
    call.reply(201, &STORED, "").await;
    unsupported(create.await.unwrap().unwrap_err(), Outcome::Unknown);

    let snapshot = spawn(stream.append(number(1)).trim_before("now"));
    mock.next().await.reply(204, &STORED, "").await;
    unsupported(snapshot.await.unwrap().unwrap_err(), Outcome::Unknown);

    let trim = spawn(stream.trim_before("1"));
    mock.next().await.refuse(400, "EMPTY_BODY").await;
    unsupported(trim.await.unwrap().unwrap_err(), Outcome::NotStored);

    let keyed = spawn(stream.append(number(1)).request_key("k"));
    mock.next().await.reply(204, &STORED, "").await;
    unsupported(keyed.await.unwrap().unwrap_err(), Outcome::Unknown);
}

#[tokio::test]
async fn a_request_key_is_sent_again_after_a_lost_answer() {
    let mock = Mock::start().await;
    let append = spawn(mock.stream().append(number(1)).request_key("k"));
    drop(mock.next().await);
    let again = mock.next().await;
    assert_eq!((&*again.headers["idempotency-key"], again.headers.get("producer-id")), ("k", None));
    again.reply(204, &[STORED[0], STORED[1], ("idempotent-replayed", "true")], "").await;
    assert_eq!(append.await.unwrap().unwrap().novelty, Novelty::Unknown);
}

#[tokio::test]
async fn only_a_trim_to_a_fixed_offset_is_sent_again_after_a_lost_answer() {
    let mock = Mock::start().await;
    let trim = spawn(mock.stream().trim_before("now"));
    drop(mock.next().await);
    assert_eq!(trim.await.unwrap().unwrap_err().outcome(), Outcome::Unknown);

    let trim = spawn(mock.stream().trim_before("1"));
    drop(mock.next().await);
    mock.next().await.reply(204, &[STORED[0], ("stream-start-offset", "1")], "").await;
    assert_eq!(trim.await.unwrap().unwrap().start_offset, Some("1".into()));
}

#[tokio::test]
async fn an_append_creates_in_one_request_unless_the_stream_is_given_a_mode() {
    let mock = Mock::start().await;
    let stream = mock.stream();
    let append = spawn(stream.append(number(1)).or_create(stream.create().ttl(Duration::from_secs(9))));
    let call = mock.next().await;
    assert_eq!((&*call.headers["stream-create"], &*call.headers["stream-ttl"]), ("true", "9"));
    call.reply(204, &STORED, "").await;
    append.await.unwrap().unwrap();

    let append = spawn(stream.append(number(1)).or_create(stream.create().durability(Durability::Ephemeral)));
    // The conflict is a stream that another writer has just created.
    for (method, mode, status) in [("POST", false, 404), ("PUT", true, 409), ("POST", false, 204)] {
        let call = mock.next().await;
        assert_eq!((&*call.method, call.headers.contains_key("stream-durability")), (method, mode));
        assert!(!call.headers.contains_key("stream-create"));
        call.reply(status, &STORED, "").await;
    }
    append.await.unwrap().unwrap();
}

#[tokio::test]
async fn settings_that_cannot_work_send_nothing() {
    let mock = Mock::start().await;
    let (stream, other) = (mock.stream(), mock.client().build().unwrap().stream("other").unwrap());
    let append = || stream.append(number(1));
    for append in [
        append().or_create(other.create()),
        append().or_create(stream.create().closed()),
        append().or_create(stream.create().fork_of(&other)),
        append().request_key("a").idempotency_key("b"),
        append().request_key(""),
        append().and_close_with_reason("a\tb"),
    ] {
        assert_eq!(soon(append).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let mut live = stream.read().start(Start::LastBefore(1, "1".into())).mode(ReadMode::Sse).bytes();
    assert_eq!(soon(live.next_batch()).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}
