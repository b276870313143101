//! The library's worker.

use std::{sync::Arc, time::Duration};

use http::Method;
use parking_lot::Mutex;
use tailwater_conformance::{Endpoint, JSON, Setup, TEXT, eventually, on_each_setup, within};
use tailwater_producer::{Client, Error, ErrorKind, Work, Worker};
use tokio_util::task::AbortOnDropHandle;

use crate::kit::{LONG, Receiver, start, subscribe_to_pull};

on_each_setup!(competing_workers_process_each_message_once_and_in_order);

fn worker(server: &Endpoint) -> Worker {
    Client::new(server.url()).unwrap().worker("s", "library").unwrap()
}

async fn competing_workers_process_each_message_once_and_in_order(setup: Setup) {
    let server = start(setup).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    let seen = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
    let _workers = [(); 3].map(|()| {
        let (worker, seen) = (worker(&server), seen.clone());
        let handler = move |work: Work<Vec<u32>>| {
            seen.lock()[usize::from(work.stream == "events/b")].extend(work.data);
            async { Ok::<_, Error>(()) }
        };
        AbortOnDropHandle::new(tokio::spawn(async move { worker.run_json(handler).await }))
    });
    let streams = [server.create("events/a", JSON).await, server.create("events/b", JSON).await];
    for number in 0..50 {
        for stream in &streams {
            stream.append(number.to_string()).await;
        }
    }
    subscription.caught_up().await;
    assert_eq!(*seen.lock(), [Vec::from_iter(0..50), Vec::from_iter(0..50)]);
}

#[tokio::test]
async fn a_failed_handler_releases_the_lease_and_acknowledges_nothing() {
    let server = start(Setup::Sqlite).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    server.create("events/a", TEXT).await.append("hello").await;
    let worker = worker(&server);
    let failing = worker.run_bytes(async |work| Err(anyhow::anyhow!("{:?}", work.data)));
    assert_eq!(within("the worker fails", failing).await.to_string(), r#"b"hello""#);
    assert_eq!(subscription.claim().await["streams"][0]["has_pending"], true);
}

#[tokio::test]
async fn heartbeats_carry_a_slow_handler_and_a_lost_lease_stops_it() {
    let server = start(Setup::Sqlite).await;
    let (subscription, _) = subscribe_to_pull(&server, 3000).await;
    server.create("events/a", TEXT).await.append("hello").await;
    let (worker, running) = (worker(&server), Arc::new(()));
    let endless = worker.run_bytes(|_| {
        let running = running.clone();
        async move {
            let _running = running;
            std::future::pending::<Result<(), Error>>().await
        }
    });
    let meanwhile = async {
        eventually("the handler runs", async || Arc::strong_count(&running) == 2).await;
        // What is tested is that time passes and nothing happens.
        tokio::time::sleep(Duration::from_secs(4)).await;
        assert_eq!(
            subscription.try_claim().await.expect_error(409, "ALREADY_CLAIMED").json()["error"]["generation"],
            1
        );
        subscription.request(Method::DELETE, "").await.expect(204);
    };
    let (error, ()) = within("the worker ends", async { tokio::join!(endless, meanwhile) }).await;
    assert_eq!((error.code(), Arc::strong_count(&running)), (Some("SUBSCRIPTION_NOT_FOUND"), 1));
}

#[tokio::test]
async fn a_worker_refuses_a_webhook_subscription() {
    let server = start(Setup::Sqlite).await;
    let _subscribed = Receiver::subscribed(&server, LONG).await;
    let error: Error = worker(&server).run_bytes(async |_| Ok(())).await;
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn streams_that_cannot_be_decoded_hold_up_no_other() {
    let server = start(Setup::Sqlite).await;
    let (subscription, _) = subscribe_to_pull(&server, LONG).await;
    server.create("events/a", TEXT).await.append("hello").await;
    server.create("events/b", JSON).await.append(r#""no number""#).await;
    server.create("events/c", JSON).await.append("7").await;
    let (worker, mut seen) = (worker(&server), Vec::new());
    let running = worker.run_json(|work: Work<Vec<u32>>| {
        seen.extend(work.data);
        async { Ok::<_, Error>(()) }
    });
    let error = within("the worker ends", running).await;
    assert_eq!((error.kind(), seen), (ErrorKind::ContentTypeMismatch, vec![7]));
    let wake = subscription.claim().await;
    let is_pending = |path| crate::kit::cursor(&wake, path)["has_pending"] == true;
    assert_eq!(["events/a", "events/b", "events/c"].map(is_pending), [true, true, false]);
}
