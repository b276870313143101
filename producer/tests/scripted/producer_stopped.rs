//! When an idle producer asks about its stream, and what it makes of the answers.

use std::time::Duration;

use futures_util::FutureExt;
use tailwater_producer::{Error, ErrorKind, Producer};
use tokio::task::JoinHandle;

use crate::{
    mock::{Call, Mock, number, soon, spawn},
    producer_answers::claimed,
};

fn stopped(producer: &Producer) -> JoinHandle<Error> {
    let producer = producer.clone();
    spawn(async move { producer.stopped().await })
}

async fn check(mock: &Mock) -> Call {
    let call = mock.next().await;
    assert_eq!((&*call.method, &*call.headers["producer-id"]), ("HEAD", "p"));
    call
}

#[tokio::test]
async fn waiters_share_one_check_which_outlasts_failures() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let waiters = [stopped(&producer), stopped(&producer)];
    drop(check(&mock).await);
    // From a node that has yet to see the claim.
    check(&mock).await.reply(200, &[("producer-epoch", "0")], "").await;
    check(&mock).await.reply(200, &[("stream-closed", "true"), ("stream-close-reason", "arrêt")], "").await;
    for waiter in waiters {
        let cause = waiter.await.unwrap();
        assert_eq!((cause.kind(), cause.close_reason()), (ErrorKind::StreamClosed, Some("arrêt")));
    }
}

#[tokio::test]
async fn nothing_is_asked_once_nobody_waits() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let call = tokio::select! {
        cause = producer.stopped() => panic!("{cause}"),
        call = check(&mock) => call,
    };
    call.reply(200, &[], "").await;
    // Two checks of a watched producer are the clock: the other would have asked by then.
    let clock = Mock::start().await;
    let _watched = stopped(&claimed(&clock).await);
    for _ in 0..2 {
        check(&clock).await.reply(200, &[], "").await;
    }
    producer.try_append(number(1)).unwrap();
    assert_eq!(mock.next().await.method, "POST");
}

#[tokio::test]
async fn a_check_that_hangs_or_is_refused_does_not_hold_up_writing() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let waiter = stopped(&producer);
    let hanging = check(&mock).await;
    producer.try_append(number(1)).unwrap();
    hanging.hung_up().await;
    mock.next().await.confirm(200).await;

    check(&mock).await.reply(403, &[], "").await;
    let ticket = producer.try_append(number(2)).unwrap();
    mock.next().await.confirm(200).await;
    soon(ticket).await.unwrap();
    soon(producer.close()).await.unwrap();
    assert_eq!(waiter.await.unwrap().kind(), ErrorKind::ProducerClosed);
}

#[tokio::test]
async fn a_wait_that_is_begun_anew_in_each_round_still_ends() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let answer = async { check(&mock).await.reply(200, &[("stream-closed", "true")], "").await };
    let rounds = async {
        loop {
            if let Ok(cause) = tokio::time::timeout(Duration::from_millis(1), producer.stopped()).await {
                return cause;
            }
        }
    };
    assert_eq!(tokio::join!(soon(rounds), answer).0.kind(), ErrorKind::StreamClosed);
}

#[tokio::test]
async fn a_404_without_a_body_does_not_stop_the_producer() {
    let mock = Mock::start().await;
    let producer = claimed(&mock).await;
    let waiter = stopped(&producer);
    check(&mock).await.reply(404, &[], "").await;
    check(&mock).await.reply(200, &[("stream-closed", "true")], "").await;
    assert_eq!(waiter.await.unwrap().kind(), ErrorKind::StreamClosed);
}

#[test]
fn the_end_of_the_runtime_ends_the_wait() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let producer = runtime.block_on(async { Mock::start().await.stream().producer("p").build().unwrap() });
    drop(runtime);
    assert_eq!(producer.stopped().now_or_never().unwrap().kind(), ErrorKind::ProducerClosed);
}
