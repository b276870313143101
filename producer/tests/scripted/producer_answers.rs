//! What the producer makes of a server's answers. The simulation covers their combinations.

use std::time::Duration;

use tailwater_producer::{ErrorKind, Outcome, Producer, Ticket};

use crate::mock::{Mock, PROBE_SEQ, number, soon};

/// A producer with one message to a batch, whose batch 0 is stored.
pub async fn claimed(mock: &Mock) -> Producer {
    let producer = mock.stream().producer("p").max_batch_bytes(1).build().unwrap();
    let ticket = producer.try_append(number(0)).unwrap();
    mock.probe().await;
    mock.next().await.confirm(200).await;
    soon(ticket).await.unwrap();
    producer
}

fn append<const N: usize>(producer: &Producer) -> [Ticket; N] {
    std::array::from_fn(|index| producer.try_append(number(index as u32 + 1)).unwrap())
}

async fn failure(ticket: Ticket) -> (ErrorKind, Outcome) {
    let error = soon(ticket).await.unwrap_err();
    (error.kind(), error.outcome())
}

#[tokio::test]
async fn a_claim_goes_above_the_highest_epoch_known_and_again_if_refused() {
    let mock = Mock::start().await;
    let producer = mock.stream().producer("p").max_batch_bytes(1).build().unwrap();
    let [first, _] = append(&producer);
    let mut call = mock.next().await;
    assert_eq!((call.epoch(), call.seq()), (0, PROBE_SEQ));
    for highest in [1 << 30, 1 << 40] {
        call.fence(highest).await;
        call = mock.next().await;
        assert!((1..=1 << 24).contains(&(call.epoch() - highest)));
        assert_eq!((call.seq(), &*call.body), (0, "[1]"));
    }
    let epoch = call.epoch();
    call.confirm(200).await;
    assert_eq!(soon(first).await.unwrap().offset, Some("o0".into()));
    assert_eq!(producer.epoch(), Some(epoch));
}

#[tokio::test]
async fn a_claim_that_may_be_stored_is_not_made_again() {
    let mock = Mock::start().await;
    let producer = mock.stream().producer("p").max_batch_bytes(1).build().unwrap();
    let [first, second] = append(&producer);
    mock.probe().await;
    drop(mock.next().await);
    mock.next().await.fence(1 << 40).await;
    assert_eq!(failure(first).await, (ErrorKind::Fenced, Outcome::Unknown));
    assert_eq!(failure(second).await, (ErrorKind::Fenced, Outcome::NotStored));
    assert_eq!(soon(producer.flush()).await.unwrap_err().outcome(), Outcome::Unknown);
    assert_eq!(producer.try_append(number(3)).unwrap_err().outcome(), Outcome::NotStored);
    let progress = producer.progress();
    assert_eq!((progress.stored, progress.unknown, progress.not_stored, progress.pending), (0, 1, 1, 0));
}

#[tokio::test]
async fn temporary_failures_are_retried_with_the_same_bytes_and_numbers() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let [ticket] = append(&producer);
    let first = mock.next().await;
    let sent = (first.headers.clone(), first.body.clone());
    drop(first);
    for status in [408, 429, 500, 502, 503, 504] {
        let call = mock.next().await;
        assert_eq!((call.headers.clone(), call.body.clone()), sent);
        call.reply(status, &[], "").await;
    }
    mock.next().await.confirm(204).await;
    soon(ticket).await.unwrap();
}

#[tokio::test]
async fn an_attempt_that_hangs_is_timed_out_and_made_again() {
    let mock = Mock::start().await;
    let stream = mock.client().timeout(Duration::from_millis(200)).build().unwrap().stream("s").unwrap();
    let [_ticket] = append(&stream.producer("p").build().unwrap());
    mock.next().await.hung_up().await;
    assert_eq!(mock.next().await.body, "[1]");
}

#[tokio::test]
async fn five_batches_fly_and_one_that_overtook_is_sent_again() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let tickets: [_; 5] = append(&producer);
    let [one, two, three, four, five] = mock.batches().await;
    two.gap(1).await;
    one.confirm(200).await;
    let again = mock.next().await;
    assert_eq!((again.seq(), &*again.body), (2, "[2]"));
    // The last acknowledgement settles the three that never get their own.
    five.confirm(200).await;
    soon(producer.flush()).await.unwrap();
    let [.., fourth, _] = tickets;
    assert_eq!(fourth.await.unwrap().offset, Some("o5".into()));
    drop((again, three, four));
}

#[tokio::test]
async fn a_duplicate_of_what_was_never_sent_is_no_success() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let [ticket] = append(&producer);
    mock.next().await.confirm(204).await;
    assert_eq!(failure(ticket).await, (ErrorKind::EpochReused, Outcome::Unknown));
}

#[tokio::test]
async fn a_server_that_forgot_an_acknowledged_batch_stops_the_producer() {
    let mock = Mock::start().await;
    let [ticket] = append(&claimed(&mock).await);
    mock.next().await.gap(0).await;
    assert_eq!(failure(ticket).await, (ErrorKind::DataLost, Outcome::NotStored));

    let [ticket] = append(&claimed(&mock).await);
    mock.next().await.refuse(400, "PRODUCER_EPOCH_START").await;
    assert_eq!(failure(ticket).await, (ErrorKind::DataLost, Outcome::NotStored));
}

#[tokio::test]
async fn the_headers_of_a_closed_stream_settle_lost_answers() {
    let mock = Mock::start().await;
    let [stored, late] = append(&claimed(&mock).await);
    drop(mock.batches::<2>().await);
    let retry = mock.next().await;
    let epoch = retry.epoch().to_string();
    retry
        .reply(409, &[("stream-closed", "true"), ("producer-epoch", &epoch), ("producer-seq", "1")], "")
        .await;
    soon(stored).await.unwrap();
    assert_eq!(failure(late).await, (ErrorKind::StreamClosed, Outcome::NotStored));
}

#[tokio::test]
async fn the_deadline_ends_delivery_while_an_attempt_hangs() {
    let mock = Mock::start().await;
    let producer = mock.stream().producer("p").delivery_deadline(Duration::from_secs(2)).build().unwrap();
    let [ticket] = append(&producer);
    mock.probe().await;
    mock.next().await.refuse(503, "UNAVAILABLE").await;
    mock.next().await.hung_up().await;
    let error = soon(ticket).await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::DeadlineExceeded, Outcome::Unknown));
    assert_eq!((error.status(), error.code()), (Some(503), Some("UNAVAILABLE")));
}

#[tokio::test]
async fn a_server_without_producers_is_noticed() {
    let mock = Mock::start().await;
    let [ticket] = append(&mock.stream().producer("p").build().unwrap());
    mock.next().await.reply(204, &[], "").await;
    assert_eq!(failure(ticket).await, (ErrorKind::Protocol, Outcome::Unknown));
}

#[tokio::test]
async fn a_403_without_an_epoch_is_no_reason_to_claim() {
    let mock = Mock::start().await;
    let [ticket] = append(&mock.stream().producer("p").build().unwrap());
    mock.next().await.refuse(403, "FORBIDDEN").await;
    assert_eq!(failure(ticket).await, (ErrorKind::Forbidden, Outcome::NotStored));
}
