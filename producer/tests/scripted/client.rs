//! Single requests: their addresses, their retries and their errors.

use std::time::{Duration, Instant, UNIX_EPOCH};

use futures_util::TryStreamExt;
use tailwater_producer::{Client, Durability, ErrorKind, Message, Novelty, Outcome, RetryPolicy};

use crate::mock::{Mock, number, quick_retries, refusing_port, soon, spawn};

const TAIL: (&str, &str) = ("stream-next-offset", "9");

#[test]
fn paths_are_escaped_under_the_base() {
    let url = |base, path| Client::new(base).unwrap().stream(path).unwrap().url();
    assert_eq!(url("http://h:1", "a/b"), "http://h:1/v1/stream/a/b");
    assert_eq!(url("http://h/api/", "/orders:1"), "http://h/api/v1/stream/orders:1");
    assert_eq!(url("http://h/v1/stream/", "a"), "http://h/v1/stream/a");
    assert_eq!(url("http://h", "a b?#%2e\\\n€"), "http://h/v1/stream/a%20b%3F%23%252e%5C%0A%E2%82%AC");
}

#[tokio::test]
async fn bad_input_is_refused_before_anything_is_sent() {
    let mock = Mock::start().await;
    let (client, stream) = (mock.client().build().unwrap(), mock.stream());
    let ephemeral = number(2).durability(Durability::Ephemeral);
    let errors = [
        Client::new("localhost:4437").unwrap_err(),
        Client::new("ftp://h").unwrap_err(),
        mock.client().header("x", "a\r\nb").build().unwrap_err(),
        mock.client().timeout(Duration::ZERO).build().unwrap_err(),
        mock.client().retry(RetryPolicy::default().initial_delay(Duration::ZERO)).build().unwrap_err(),
        client.stream("").unwrap_err(),
        client.stream("a/../b").unwrap_err(),
        stream.producer("").build().unwrap_err(),
        stream.producer("a\nb").build().unwrap_err(),
        stream.producer("once:1").build().unwrap_err(),
        stream.producer("p").epoch(1 << 53).build().unwrap_err(),
        stream.producer("p").max_in_flight(0).build().unwrap_err(),
        stream.producer("p").buffer_bytes(usize::MAX).build().unwrap_err(),
        soon(stream.append(number(1)).seq(" 1")).await.unwrap_err(),
        soon(stream.append_all([number(1), ephemeral.clone()])).await.unwrap_err(),
        soon(stream.create().messages([ephemeral])).await.unwrap_err(),
        soon(stream.create().fork_offset("1")).await.unwrap_err(),
    ];
    for (index, error) in errors.iter().enumerate() {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{index}: {error}");
    }
    assert_eq!(Message::raw_json("1 2").unwrap_err().kind(), ErrorKind::InvalidMessage);
    assert_eq!(Message::raw_json(b"\"\xff\"").unwrap_err().kind(), ErrorKind::InvalidMessage);
}

#[tokio::test]
async fn a_plain_append_is_repeated_only_while_it_is_certainly_not_stored() {
    let mock = Mock::start().await;
    let append = spawn(mock.stream().append(number(1)));
    mock.next().await.refuse(429, "RATE_LIMITED").await;
    mock.next().await.refuse(503, "OVERLOADED").await;
    mock.next().await.reply(503, &[], "a proxy's 503 proves nothing").await;
    let error = append.await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Unavailable, Outcome::Unknown));

    let append = spawn(mock.stream().append(number(1)));
    drop(mock.next().await);
    let error = append.await.unwrap().unwrap_err();
    assert_eq!(
        (error.kind(), error.outcome(), error.status()),
        (ErrorKind::Connection, Outcome::Unknown, None)
    );
}

#[tokio::test]
async fn a_conflict_after_a_lost_answer_is_unknown() {
    let mock = Mock::start().await;
    let append = spawn(mock.stream().append(number(1)).seq("a"));
    drop(mock.next().await);
    mock.next().await.refuse(409, "SEQ_CONFLICT").await;
    let error = append.await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Conflict, Outcome::Unknown));
    let url = mock.stream().url();
    assert_eq!(error.to_string(), format!("{url}: conflict: because (HTTP 409 SEQ_CONFLICT)"));
}

#[tokio::test]
async fn a_refused_connection_stored_nothing() {
    let (_held, address) = refusing_port();
    let retry = quick_retries().deadline(Duration::from_millis(20));
    let stream =
        Client::builder(format!("http://{address}")).retry(retry).build().unwrap().stream("s").unwrap();
    let error = soon(stream.append(number(1))).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Connection, Outcome::NotStored));
    assert_eq!(soon(stream.exists()).await.unwrap_err().kind(), ErrorKind::Connection);
}

#[tokio::test]
async fn an_idempotency_key_is_a_producer_id_that_any_language_can_make() {
    let mock = Mock::start().await;
    let append = spawn(mock.stream().append_once("abc", number(1)));
    let call = mock.next().await;
    let sha256_of_abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(call.headers["producer-id"], format!("once:{sha256_of_abc}"));
    assert_eq!((call.epoch(), call.seq()), (0, 0));
    drop(call);
    mock.next().await.confirm(204).await;
    assert_eq!(append.await.unwrap().unwrap().novelty, Novelty::Unknown);
}

#[tokio::test]
async fn retry_after_is_obeyed_unless_it_is_past_the_deadline() {
    let mock = Mock::start().await;
    let append = spawn(mock.stream().append(number(1)));
    let (first, started) = (mock.next().await, Instant::now());
    first.reply(429, &[("retry-after", "1")], "").await;
    let second = mock.next().await;
    assert!(started.elapsed() >= Duration::from_secs(1));
    second.reply(429, &[("retry-after", &u64::MAX.to_string())], "").await;
    assert_eq!(append.await.unwrap().unwrap_err().retry_after(), Some(Duration::from_secs(u64::MAX)));
}

#[tokio::test]
async fn a_redirect_is_followed_only_if_it_keeps_the_method_and_the_origin() {
    let (mock, elsewhere) = (Mock::start().await, Mock::start().await);
    for (status, location) in [(302, "/moved"), (307, elsewhere.url.as_str())] {
        let append = spawn(mock.stream().append(number(1)));
        mock.next().await.reply(status, &[("location", location)], "").await;
        assert_eq!(append.await.unwrap().unwrap_err().status(), Some(status));
    }
    let append = spawn(mock.stream().append(number(1)));
    mock.next().await.reply(308, &[("location", "/moved")], "").await;
    let call = mock.next().await;
    assert_eq!((&*call.method, &*call.target, &*call.body), ("POST", "/moved", "[1]"));
    call.reply(204, &[TAIL], "").await;
    assert_eq!(append.await.unwrap().unwrap().offset, Some("9".into()));
}

#[tokio::test]
async fn a_delete_whose_answer_was_lost_succeeds() {
    let mock = Mock::start().await;
    let stream = mock.stream();
    let delete = spawn(async move { stream.delete().await });
    drop(mock.next().await);
    mock.next().await.refuse(404, "STREAM_NOT_FOUND").await;
    delete.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_listing_that_does_not_move_on_ends() {
    let mock = Mock::start().await;
    let list = spawn(mock.client().build().unwrap().list().prefix("a&b").all().try_collect::<Vec<_>>());
    for query in ["prefix=a%26b", "prefix=a%26b&after=x"] {
        let call = mock.next().await;
        assert_eq!(call.target, format!("/v1/streams?{query}"));
        call.reply(200, &[], r#"{"streams":[],"next":"x"}"#).await;
    }
    assert_eq!(list.await.unwrap().unwrap_err().kind(), ErrorKind::Protocol);
}

#[tokio::test]
async fn a_listing_gives_times_and_tolerates_new_fields() {
    let mock = Mock::start().await;
    let list = spawn(mock.client().build().unwrap().list().all().try_collect::<Vec<_>>());
    let entry = |expiry| {
        let state = r#""durability":"ephemeral","size":5,"next_offset":"9","closed":true,"colour":"red""#;
        format!(r#"{{"path":"a","content_type":"text/plain",{state},{expiry}}}"#)
    };
    let idle = entry(r#""ttl_seconds":60,"expires_at":null"#);
    let dated = entry(r#""ttl_seconds":null,"expires_at":"1970-01-01T01:01:00+01:00""#);
    mock.next().await.reply(200, &[], &format!(r#"{{"streams":[{idle}],"next":"a"}}"#)).await;
    mock.next().await.reply(200, &[], &format!(r#"{{"streams":[{dated}],"next":null}}"#)).await;
    let expiries: Vec<_> = list.await.unwrap().unwrap().iter().map(|s| (s.ttl, s.expires_at)).collect();
    let minute = Duration::from_secs(60);
    assert_eq!(expiries, [(Some(minute), None), (None, Some(UNIX_EPOCH + minute))]);
}
