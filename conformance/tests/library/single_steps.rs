//! What an append can do in the same step: create its stream, take a key, and trim.

use std::time::Duration;

use futures_util::future::join_all;
use tailwater_conformance::{Deployment, Setup, on_each_setup};
use tailwater_producer::{Durability, ErrorKind, Message, Novelty, Outcome};

use crate::servers::{Server, number, numbers, on_both_servers, on_reference, on_tailwater, on_two_nodes};

on_each_setup!(
    writers_race_to_create_a_stream,
    a_request_key_stores_once_and_refuses_other_data,
    a_snapshot_replaces_what_it_sums_up,
);
on_both_servers!(the_first_append_creates_its_stream_and_no_later_one);

const HOUR: Duration = Duration::from_secs(3600);

async fn the_first_append_creates_its_stream_and_no_later_one(server: &Server) {
    let text = server.client.stream("text").unwrap();
    let typed = text.clone().content_type("text/plain");
    typed.append(Message::bytes("a")).or_create(text.create().ttl(HOUR)).await.unwrap();
    typed.append(Message::bytes("b")).or_create(text.create().ttl(2 * HOUR)).await.unwrap();
    let info = text.head().await.unwrap();
    assert_eq!((&*info.content_type, info.ttl), ("text/plain", Some(HOUR)));

    let stream = server.client.stream("s").unwrap();
    let settings = stream.producer("p").or_create(stream.create());
    let producer = settings.clone().build().unwrap();
    producer.append(number(1)).await.unwrap().await.unwrap();
    assert_eq!(numbers(&stream).await, [1]);
    stream.delete().await.unwrap();
    assert_eq!(producer.append(number(2)).await.unwrap().await.unwrap_err().kind(), ErrorKind::NotFound);

    settings.build().unwrap().close_stream(None).await.unwrap();
    assert!(stream.head().await.unwrap().closed);
}

async fn writers_race_to_create_a_stream(setup: Setup) {
    let server = Deployment::start(setup).await;
    let streams = on_two_nodes(&server, "s");
    let write = async |value: u32| {
        let stream = &streams[value as usize % 2];
        if value < 4 {
            stream.append(number(value)).or_create(stream.create()).await.unwrap();
        } else {
            let producer = stream.producer(value.to_string()).or_create(stream.create()).build().unwrap();
            producer.append(number(value)).await.unwrap().await.unwrap();
        }
    };
    join_all((0..8).map(write)).await;
    let mut stored = numbers(&streams[0]).await;
    stored.sort_unstable();
    assert_eq!(stored, Vec::from_iter(0..8));
}

#[tokio::test]
async fn the_modes_of_a_message_and_of_its_new_stream_stay_apart() {
    use Durability::{Durable, Ephemeral};
    on_tailwater("", async |server| {
        let typing = || number(1).durability(Ephemeral);
        let single = server.client.stream("single").unwrap();
        let appended = single.append(typing()).or_create(single.create()).await.unwrap();
        assert_eq!(
            (appended.durability, single.head().await.unwrap().durability),
            (Some(Ephemeral), Some(Durable))
        );

        let produced = server.client.stream("produced").unwrap();
        let producer = produced.producer("p").or_create(produced.create()).build().unwrap();
        producer.append(typing()).await.unwrap().await.unwrap();
        assert_eq!(produced.head().await.unwrap().durability, Some(Durable));

        for (stream, mode) in [(single, Durable), (server.client.stream("new").unwrap(), Ephemeral)] {
            let appended = stream.append(number(2)).or_create(stream.create().durability(Ephemeral)).await;
            assert_eq!(appended.unwrap().durability, Some(mode));
        }
    })
    .await;
}

async fn a_request_key_stores_once_and_refuses_other_data(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = on_two_nodes(&server, "s");
    let first = near.append(number(1)).request_key("clé").or_create(near.create()).await.unwrap();
    near.append(number(2)).and_close().await.unwrap();
    let repeat = far.append(number(1)).request_key("clé").await.unwrap();
    assert_eq!((first.novelty, repeat.novelty, repeat.offset), (Novelty::New, Novelty::Repeat, first.offset));
    let conflict = far.append(number(3)).request_key("clé").await.unwrap_err();
    assert_eq!((conflict.kind(), conflict.outcome()), (ErrorKind::IdempotencyConflict, Outcome::NotStored));
    assert_eq!(numbers(&far).await, [1, 2]);
}

async fn a_snapshot_replaces_what_it_sums_up(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = on_two_nodes(&server, "s");
    near.create().await.unwrap();
    let mut offsets = Vec::new();
    for value in 1..=3 {
        offsets.push(near.append(number(value)).await.unwrap().offset.unwrap());
    }
    assert_eq!(far.trim_before(offsets[0].clone()).await.unwrap().start_offset.as_ref(), offsets.first());
    let snapshot = |index: usize| far.append(number(5)).trim_before("now").if_match(offsets[index].clone());
    assert_eq!(snapshot(1).await.unwrap_err().kind(), ErrorKind::OffsetMismatch);
    let late_trim = far.trim_before("now").if_match(offsets[1].clone());
    assert_eq!(late_trim.await.unwrap_err().kind(), ErrorKind::OffsetMismatch);
    assert_eq!(numbers(&near).await, [2, 3]);

    assert_eq!(snapshot(2).request_key("k").await.unwrap().start_offset.as_ref(), offsets.last());
    near.append(number(6)).await.unwrap();
    assert_eq!(snapshot(2).request_key("k").await.unwrap().novelty, Novelty::Repeat);
    assert_eq!(numbers(&near).await, [5, 6]);
    let behind = near.read().start(offsets[1].clone()).bytes().next_batch().await.unwrap_err();
    assert_eq!((behind.kind(), behind.start_offset()), (ErrorKind::OffsetGone, offsets.last()));
}

#[tokio::test]
async fn another_server_is_found_out() {
    on_reference(async |server| {
        let stream = server.create("s").await;
        let errors = [
            stream.create().idle_close(HOUR).await.unwrap_err(),
            stream.append(number(1)).request_key("k").await.unwrap_err(),
            stream.append(number(1)).trim_before("now").await.unwrap_err(),
            stream.trim_before("now").await.unwrap_err(),
            stream.read().matching("{}").bytes().next_batch().await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Unsupported; 5]);
        assert_eq!(stream.close_with_reason("done").await.unwrap().reason, None);
    })
    .await;
}
