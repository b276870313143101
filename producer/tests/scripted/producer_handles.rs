//! Batching, the buffer, cancelling and dropping.

use std::time::Duration;

use futures_util::FutureExt;
use tailwater_producer::{Durability, ErrorKind, Message, Outcome, ProducerBuilder};

use crate::mock::{Mock, number, soon, spawn};

/// Nothing leaves because of time.
fn patient(mock: &Mock) -> ProducerBuilder {
    mock.stream().producer("p").linger(Duration::MAX).max_in_flight(1)
}

async fn confirm(mock: &Mock, body: &str) {
    let call = mock.next().await;
    assert_eq!(call.body, body);
    call.confirm(200).await;
}

#[tokio::test]
async fn a_batch_ends_at_its_size_and_at_a_change_of_durability() {
    let mock = Mock::start().await;
    let producer = patient(&mock).max_batch_bytes(7).build().unwrap();
    let ephemeral = number(5).durability(Durability::Ephemeral);
    let long = Message::raw_json(" [1.10, 2] ").unwrap();
    for message in [number(1), number(2), number(3), number(4), ephemeral, number(6), long] {
        producer.try_append(message).unwrap();
    }
    mock.probe().await;
    for body in ["[1,2,3]", "[4]", "[5]", "[6]", "[[1.10, 2]]"] {
        let call = mock.next().await;
        assert_eq!(call.body, body);
        let mode = call.headers.get("stream-durability").map(String::as_str);
        assert_eq!(mode, (body == "[5]").then_some("ephemeral"));
        call.confirm(200).await;
    }
}

#[tokio::test]
async fn a_refused_message_harms_nothing_else() {
    let mock = Mock::start().await;
    let producer = patient(&mock).max_message_bytes(4).build().unwrap();
    producer.try_append(number(1)).unwrap();
    let refusal = |text: &'static str| producer.try_append(Message::bytes(text)).unwrap_err().kind();
    assert_eq!([refusal("1,2"), refusal("")], [ErrorKind::InvalidMessage; 2]);
    assert_eq!(refusal("12345"), ErrorKind::TooLarge);
    assert!(producer.close_stream(Some(Message::bytes("{"))).await.is_err());
    producer.try_append(number(2)).unwrap();
    let close = spawn(async move { producer.close().await });
    mock.probe().await;
    confirm(&mock, "[1,2]").await;
    close.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_full_buffer_makes_appends_wait_and_a_cancelled_one_takes_nothing() {
    let mock = Mock::start().await;
    let producer = patient(&mock).linger(Duration::ZERO).buffer_bytes(100).build().unwrap();
    producer.try_append(number(1)).unwrap();
    assert_eq!(producer.try_append(number(2)).unwrap_err().kind(), ErrorKind::BufferFull);
    assert!(producer.append(number(3)).now_or_never().is_none());
    assert!(producer.flush().now_or_never().is_none());
    let waiting = spawn(async move { producer.append_json(&4).await?.await });
    mock.probe().await;
    confirm(&mock, "[1]").await;
    confirm(&mock, "[4]").await;
    waiting.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_failure_releases_those_who_wait_for_room() {
    let mock = Mock::start().await;
    let producer = patient(&mock).linger(Duration::ZERO).buffer_bytes(100).build().unwrap();
    producer.try_append(number(1)).unwrap();
    let waiting = spawn(async move { producer.append(number(2)).await });
    mock.next().await.refuse(404, "STREAM_NOT_FOUND").await;
    assert_eq!(waiting.await.unwrap().unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn dropping_the_last_handle_delivers_what_is_buffered() {
    let mock = Mock::start().await;
    let producer = patient(&mock).build().unwrap();
    drop(producer.clone().try_append(number(1)).unwrap());
    let ticket = producer.try_append(number(2)).unwrap();
    drop(producer);
    mock.probe().await;
    confirm(&mock, "[1,2]").await;
    soon(ticket).await.unwrap();
}

#[tokio::test]
async fn a_cancelled_close_goes_on_and_can_be_asked_again() {
    let mock = Mock::start().await;
    let producer = patient(&mock).build().unwrap();
    producer.try_append(number(1)).unwrap();
    assert!(producer.close_stream(Some(number(2))).now_or_never().is_none());
    assert_eq!(producer.clone().try_append(number(3)).unwrap_err().kind(), ErrorKind::ProducerClosed);
    mock.probe().await;
    confirm(&mock, "[1]").await;
    drop(mock.next().await);
    let close = mock.next().await;
    assert_eq!((&*close.body, &*close.headers["stream-closed"]), ("[2]", "true"));
    close.confirm(204).await;
    assert_eq!(soon(producer.close_stream(Some(number(2)))).await.unwrap().offset, Some("o1".into()));
    let other = soon(producer.close_stream(Some(number(9)))).await.unwrap_err();
    assert_eq!((other.kind(), other.outcome()), (ErrorKind::ProducerClosed, Outcome::NotStored));
}

#[test]
fn tickets_are_true_when_the_runtime_shuts_down() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (tickets, _unanswered) = runtime.block_on(async {
        let mock = Mock::start().await;
        let producer = patient(&mock).max_batch_bytes(1).build().unwrap();
        let tickets = [1, 2].map(|value| producer.try_append(number(value)).unwrap());
        mock.probe().await;
        (tickets, mock.next().await)
    });
    drop(runtime);
    let outcomes = tickets.map(|ticket| ticket.now_or_never().unwrap().unwrap_err().outcome());
    assert_eq!(outcomes, [Outcome::Unknown, Outcome::NotStored]);
}

#[tokio::test]
async fn a_message_that_nests_too_deeply_is_refused_at_the_call() {
    let mock = Mock::start().await;
    let nested = |depth: usize| "[".repeat(depth) + &"]".repeat(depth);
    let producer = patient(&mock).build().unwrap();
    let taken = [nested(128), format!(r#""\"{}""#, nested(200)), format!("[{}1]", "{},".repeat(200))];
    for text in &taken {
        producer.try_append(Message::raw_json(text).unwrap()).unwrap();
        for deep in [Message::raw_json(nested(129)).unwrap(), Message::bytes(nested(100_000))] {
            assert_eq!(producer.append(deep).await.unwrap_err().kind(), ErrorKind::InvalidMessage);
        }
    }
    let shallow = patient(&mock).max_json_depth(1).build().unwrap();
    let error = shallow.append_json(&serde_json::json!({ "a": [] })).await.unwrap_err();
    assert!(error.to_string().contains("more than 1 levels"), "{error}");

    let close = spawn(async move { producer.close().await });
    mock.probe().await;
    confirm(&mock, &format!("[{}]", taken.join(","))).await;
    close.await.unwrap().unwrap();
}
