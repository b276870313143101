use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use tailwater_producer::{Batch, ErrorKind, Read, ReadMode, Result, Start};
use tokio::task::JoinHandle;

use crate::mock::{Call, JSON, Mock, quick_retries, soon, spawn};

const UP_TO_DATE: &str = "stream-up-to-date";
const CLOSED: &str = "stream-closed";

type Items = Vec<Result<Batch<Vec<u32>>>>;

fn collect(read: Read) -> JoinHandle<Items> {
    spawn(read.json().collect())
}

fn messages(items: Items) -> Vec<u32> {
    items.into_iter().flat_map(|batch| batch.unwrap().data).collect()
}

fn control(offset: &str, extra: &str) -> String {
    format!("event: control\ndata: {{\"streamNextOffset\":\"{offset}\"{extra}}}\n\n")
}

fn data(json: &str) -> String {
    format!("event: data\ndata: {json}\n\n")
}

async fn sse(mock: &Mock, query: &str, events: &[String]) -> Call {
    let mut call = mock.next().await;
    assert_eq!(call.query(), query);
    call.begin(200, &[("content-type", "text/event-stream")]).await;
    call.write(events.concat()).await;
    call
}

#[tokio::test]
async fn pages_are_followed_through_temporary_failures() {
    let mock = Mock::start().await;
    let read = collect(mock.stream().read().start(Start::Last(3)).limit(2).max_bytes(99));
    let first = mock.next().await;
    assert_eq!(first.query(), "last=3&limit=2&max-bytes=99");
    first.page("2", &[], "[1,2]").await;
    mock.next().await.refuse(503, "UNAVAILABLE").await;
    mock.next().await.reply(200, &[JSON, ("stream-next-offset", "4"), ("content-length", "5")], "[3").await;
    let again = mock.next().await;
    assert_eq!(again.query(), "offset=2&limit=2&max-bytes=99");
    again.page("3", &[UP_TO_DATE], "[3]").await;
    assert_eq!(messages(read.await.unwrap()), [1, 2, 3]);
}

#[tokio::test]
async fn sse_data_waits_for_its_control_event_and_comes_once() {
    let mock = Mock::start().await;
    let read = collect(mock.stream().read().start(Start::Now).mode(ReadMode::Sse));
    mock.next().await.page("0", &[UP_TO_DATE], "[]").await;
    let cut = [data("[1]"), data("[2]"), control("2", r#","streamCursor":"c""#), data("[3]")];
    drop(sse(&mock, "offset=0&live=sse", &cut).await);
    let end = [data("[3]"), control("3", r#","streamClosed":true,"streamGap":true"#)];
    sse(&mock, "offset=2&live=sse&cursor=c", &end).await.hung_up().await;
    let batches: Vec<_> = read.await.unwrap().into_iter().map(Result::unwrap).collect();
    let seen: Vec<_> = batches.iter().map(|b| (&b.data[..], b.offset.as_str(), b.gap, b.closed)).collect();
    assert_eq!(seen, [(&[][..], "0", false, false), (&[1, 2], "2", false, false), (&[3], "3", true, true)]);
}

#[tokio::test]
async fn the_events_of_a_json_batch_are_one_array_of_bytes() {
    let mock = Mock::start().await;
    let read = spawn(mock.stream().read().mode(ReadMode::Sse).bytes().collect::<Vec<_>>());
    mock.next().await.page("0", &[UP_TO_DATE], "[]").await;
    sse(
        &mock,
        "offset=0&live=sse",
        &[data("[1.10]"), data("[[2]]"), control("2", r#","streamClosed":true"#)],
    )
    .await;
    let chunks: Vec<_> = read.await.unwrap().into_iter().map(|batch| batch.unwrap().data).collect();
    assert_eq!(chunks, ["", "[1.10,[2]]"]);
}

#[tokio::test]
async fn a_permanent_refusal_is_reported_once() {
    let mock = Mock::start().await;
    let read = collect(mock.stream().read().mode(ReadMode::LongPoll));
    mock.next().await.reply(410, &[("stream-start-offset", "7")], "").await;
    let [Err(error)] = &read.await.unwrap()[..] else { panic!("expected one error") };
    assert_eq!((error.kind(), error.start_offset()), (ErrorKind::OffsetGone, Some(&"7".into())));
}

#[tokio::test]
async fn an_sse_error_event_is_retried_if_temporary_and_else_keeps_its_code() {
    let error = |code| [format!("event: error\ndata: {{\"code\":\"{code}\",\"message\":\"why\"}}\n\n")];
    for (codes, kind) in [
        (["UNAVAILABLE", "STREAM_DELETED"], ErrorKind::NotFound),
        (["UNAUTHORIZED", "UNAUTHORIZED"], ErrorKind::Unauthorized),
    ] {
        let mock = Mock::start().await;
        let read = collect(mock.stream().read().mode(ReadMode::Sse));
        mock.next().await.page("0", &[UP_TO_DATE], "[]").await;
        for code in codes {
            sse(&mock, "offset=0&live=sse", &error(code)).await;
        }
        let [Ok(_), Err(error)] = &read.await.unwrap()[..] else { panic!("expected a batch and an error") };
        assert_eq!((error.kind(), error.code(), error.reason()), (kind, Some(codes[1]), "why"));
    }
}

#[tokio::test]
async fn a_page_that_does_not_move_on_is_never_delivered() {
    let mock = Mock::start().await;
    let read = collect(mock.stream().read());
    mock.next().await.page("5", &[], "[5]").await;
    for (offset, body) in [("5", "[5]"), ("4", "[4]"), ("5", "[]"), ("6", "[6]")] {
        let call = mock.next().await;
        assert_eq!(call.query(), "offset=5");
        call.page(offset, if offset == "6" { &[CLOSED] } else { &[] }, body).await;
    }
    assert_eq!(messages(read.await.unwrap()), [5, 6]);

    let client = mock.client().retry(quick_retries().deadline(Duration::ZERO)).build().unwrap();
    let read = collect(client.stream("s").unwrap().read().start(Start::Offset("5".into())));
    mock.next().await.page("5", &[], "[]").await;
    assert_eq!(read.await.unwrap().remove(0).unwrap_err().kind(), ErrorKind::Protocol);
}

#[tokio::test]
async fn empty_live_answers_are_paced_and_are_no_news() {
    for mode in [ReadMode::LongPoll, ReadMode::Sse] {
        let mock = Mock::start().await;
        let (read, started) = (collect(mock.stream().read().mode(mode)), Instant::now());
        mock.next().await.page("0", &[UP_TO_DATE], "[]").await;
        for closed in ["false", "false", "true"] {
            if mode == ReadMode::Sse {
                sse(&mock, "offset=0&live=sse", &[control("0", &format!(r#","streamClosed":{closed}"#))])
                    .await;
            } else {
                mock.next().await.reply(204, &[("stream-next-offset", "0"), (CLOSED, closed)], "").await;
            }
        }
        assert_eq!(read.await.unwrap().len(), 2);
        assert!(started.elapsed() >= Duration::from_millis(500));
    }
}

#[tokio::test]
async fn a_silent_connection_is_replaced() {
    let mock = Mock::start().await;
    let stream = mock.client().idle_timeout(Duration::from_millis(200)).build().unwrap().stream("s").unwrap();
    let _read = collect(stream.read().mode(ReadMode::Sse));
    mock.next().await.page("0", &[UP_TO_DATE], "[]").await;
    sse(&mock, "offset=0&live=sse", &[]).await.hung_up().await;
    assert_eq!(mock.next().await.query(), "offset=0&live=sse");
}

#[tokio::test]
async fn waiting_can_be_cancelled_and_dropping_releases_the_connection() {
    let mock = Mock::start().await;
    let mut reader = mock.stream().read().mode(ReadMode::Sse).json::<u32>();
    tokio::join!(reader.next(), async { mock.next().await.page("0", &[UP_TO_DATE], "[]").await });
    let events = [data("[1]"), control("1", ""), data("[2]")];
    let (_, mut call) = tokio::join!(reader.next(), sse(&mock, "offset=0&live=sse", &events));
    assert!(reader.next_batch().now_or_never().is_none());
    call.write(control("2", "")).await;
    assert_eq!(soon(reader.next_batch()).await.unwrap().unwrap().data, [2]);
    drop(reader);
    call.hung_up().await;
}

#[tokio::test]
async fn a_page_that_cannot_be_taken_ends_the_read() {
    let mock = Mock::start().await;
    for (body, kind) in [("[1,2,3,4,5]", ErrorKind::TooLarge), ("[\"a\"]", ErrorKind::Decode)] {
        let read = collect(mock.stream().read().max_batch_bytes(10));
        mock.next().await.page("1", &[], body).await;
        let [Err(error)] = &read.await.unwrap()[..] else { panic!("expected one error") };
        assert_eq!(error.kind(), kind);
    }
}
