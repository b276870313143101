use futures_util::future::join_all;
use serde_json::{Value, json};
use tailwater_conformance::{Endpoint, LossyProxy, eventually};
use tailwater_producer::{Client, ErrorKind, Message, Novelty, Outcome, Producer, ReadMode, Result};

use crate::servers::{Server, client, messages, number, numbers, on_both_servers};

on_both_servers!(
    an_outage_loses_nothing,
    a_restart_under_the_same_id_loses_nothing_and_fences_the_old_process,
    an_explicit_epoch_must_be_higher_than_the_last,
    writers_and_readers_agree_over_a_lossy_network,
    tasks_share_a_producer,
    arrays_and_bytes_are_stored_as_given,
    each_lasting_refusal_has_its_own_error,
    a_recreated_stream_is_reported_as_lost_data,
    a_close_is_stored_once_over_a_lossy_network,
    the_first_message_under_a_key_wins,
);

async fn write(producer: &Producer, values: impl IntoIterator<Item = u32>) -> Result<()> {
    for value in values {
        producer.append_json(&value).await?;
    }
    producer.flush().await
}

async fn refusal(producer: &Producer) -> ErrorKind {
    let error = write(producer, [99]).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::NotStored);
    error.kind()
}

async fn an_outage_loses_nothing(server: &Server) {
    let (stream, (network, remote)) = (server.create("s").await, lossy(server, 0).await);
    let producer = remote.stream("s").unwrap().producer("p").build().unwrap();
    write(&producer, [1]).await.unwrap();
    network.set_cut_percent(100);
    producer.append(number(2)).await.unwrap();
    eventually("the producer has tried a few times", async || {
        network.cut_requests() + network.cut_replies() >= 3
    })
    .await;
    network.set_cut_percent(0);
    write(&producer, [3, 4]).await.unwrap();
    assert_eq!(numbers(&stream).await, [1, 2, 3, 4]);
}

async fn a_restart_under_the_same_id_loses_nothing_and_fences_the_old_process(server: &Server) {
    let stream = server.create("s").await;
    let [old, new] = [(); 2].map(|()| stream.producer("p").max_batch_bytes(1).build().unwrap());
    write(&old, 1..=3).await.unwrap();
    write(&new, 4..=7).await.unwrap();
    assert_eq!(refusal(&old).await, ErrorKind::Fenced);
    assert_eq!(old.flush().await.unwrap_err().current_epoch(), new.epoch());
    assert_eq!(numbers(&stream).await, [1, 2, 3, 4, 5, 6, 7]);
}

async fn an_explicit_epoch_must_be_higher_than_the_last(server: &Server) {
    let stream = server.create("s").await;
    let at = |epoch| stream.producer("p").epoch(epoch).build().unwrap();
    write(&at(0), [1]).await.unwrap();
    assert_eq!(refusal(&at(0)).await, ErrorKind::EpochReused);
    write(&at(5), [2]).await.unwrap();
    assert_eq!(refusal(&at(4)).await, ErrorKind::Fenced);
    assert_eq!(numbers(&stream).await, [1, 2]);
}

/// A client whose packets each end their connection with this chance.
async fn lossy(server: &Server, cut_percent: u8) -> (LossyProxy, Client) {
    let network = LossyProxy::start(Endpoint::new(&server.url).address(), 1).await;
    network.set_cut_percent(cut_percent);
    let remote = client(network.url());
    (network, remote)
}

async fn writers_and_readers_agree_over_a_lossy_network(server: &Server) {
    const EACH: u32 = 1_500;
    let (stream, (network, remote)) = (server.create("s").await, lossy(server, 8).await);
    let readers = [ReadMode::Sse, ReadMode::LongPoll]
        .map(|mode| tokio::spawn(messages::<u32>(remote.stream("s").unwrap().read().mode(mode))));
    let sent = |writer| writer * EACH..(writer + 1) * EACH;
    let writers = [0, 1, 2].map(async |writer| {
        let producer =
            remote.stream("s").unwrap().producer(format!("p{writer}")).max_batch_bytes(100).build().unwrap();
        write(&producer, sent(writer)).await.unwrap();
    });
    join_all(writers).await;
    stream.close().await.unwrap();

    let stored = numbers(&stream).await;
    for writer in 0..3 {
        assert!(stored.iter().copied().filter(|value| value / EACH == writer).eq(sent(writer)));
    }
    for reader in readers {
        assert_eq!(reader.await.unwrap(), stored);
    }
    assert!(network.cut_requests() + network.cut_replies() > 10);
}

async fn tasks_share_a_producer(server: &Server) {
    let stream = server.create("s").await;
    let producer = stream.producer("p").buffer_bytes(2_000).build().unwrap();
    let tasks = [0, 1, 2, 3].map(|task| {
        let producer = producer.clone();
        tokio::spawn(async move { write(&producer, task * 100..(task + 1) * 100).await.unwrap() })
    });
    for task in tasks {
        task.await.unwrap();
    }
    let ack = producer.append(number(400)).await.unwrap().await.unwrap();
    assert_eq!(ack.offset, Some(stream.head().await.unwrap().next_offset));
    let mut stored = numbers(&stream).await;
    // A stable sort by task leaves each task's own order to be checked.
    stored.sort_by_key(|value| value / 100);
    assert!(stored.into_iter().eq(0..=400));
    assert_eq!(producer.progress().stored, 401);
}

async fn arrays_and_bytes_are_stored_as_given(server: &Server) {
    let stream = server.create("json").await;
    let values = [json!([1, 2]), json!([]), json!([[3]]), json!(null), json!({"a": "\r\n€"})];
    let producer = stream.producer("p").build().unwrap();
    for value in &values {
        producer.append_json(value).await.unwrap();
    }
    producer.close().await.unwrap();
    stream.append(Message::json(&values[0]).unwrap()).await.unwrap();
    assert_eq!(messages::<Value>(stream.read()).await, [&values[..], &values[..1]].concat());

    let stream = server.client.stream("bytes").unwrap().content_type("application/octet-stream");
    stream.create().await.unwrap();
    let producer = stream.producer("p").build().unwrap();
    producer.append(Message::bytes(&b"\x00\xff"[..])).await.unwrap();
    producer.close_stream(Some(Message::bytes("\r\n"))).await.unwrap();
    let batch = stream.read().bytes().next_batch().await.unwrap().unwrap();
    assert_eq!((&batch.data[..], batch.closed), (&b"\x00\xff\r\n"[..], true));
}

async fn each_lasting_refusal_has_its_own_error(server: &Server) {
    let stream = server.client.stream("s").unwrap();
    assert_eq!(refusal(&stream.producer("p").build().unwrap()).await, ErrorKind::NotFound);
    stream.create().await.unwrap();
    let text = stream.clone().content_type("text/plain");
    assert_eq!(refusal(&text.producer("p").build().unwrap()).await, ErrorKind::ContentTypeMismatch);

    let running = stream.producer("p").build().unwrap();
    write(&running, [1]).await.unwrap();
    stream.close().await.unwrap();
    assert_eq!(refusal(&running).await, ErrorKind::StreamClosed);
    assert_eq!(refusal(&stream.producer("p").build().unwrap()).await, ErrorKind::StreamClosed);
    stream.producer("p").build().unwrap().close_stream(None).await.unwrap();
    assert_eq!(numbers(&stream).await, [1]);
}

async fn a_recreated_stream_is_reported_as_lost_data(server: &Server) {
    let stream = server.create("s").await;
    let producer = stream.producer("p").build().unwrap();
    write(&producer, [1]).await.unwrap();
    stream.delete().await.unwrap();
    stream.create().await.unwrap();
    assert_eq!(refusal(&producer).await, ErrorKind::DataLost);
    assert!(numbers(&stream).await.is_empty());
}

async fn a_close_is_stored_once_over_a_lossy_network(server: &Server) {
    let (network, remote) = lossy(server, 30).await;
    for round in 0..18 {
        let (path, before, last) = (format!("s{round}"), round % 3, round % 2 == 0);
        let stream = server.create(&path).await;
        let producer = remote.stream(&path).unwrap().producer("p").max_batch_bytes(1).build().unwrap();
        for value in 0..before {
            producer.append(number(value)).await.unwrap();
        }
        producer.close_stream(last.then(|| number(before))).await.unwrap();
        assert!(stream.head().await.unwrap().closed);
        assert!(numbers(&stream).await.into_iter().eq(0..before + u32::from(last)));
    }
    assert!(network.cut_requests() + network.cut_replies() > 10);
}

async fn the_first_message_under_a_key_wins(server: &Server) {
    let stream = server.create("s").await;
    let racers = join_all((0..8).map(|value| stream.append_once("clé 1", number(value)).into_future())).await;
    let novelty: Vec<_> = racers.into_iter().map(|appended| appended.unwrap().novelty).collect();
    assert_eq!(novelty.iter().filter(|novelty| **novelty == Novelty::Repeat).count(), 7);
    let winner = novelty.iter().position(|novelty| *novelty == Novelty::New).unwrap() as u32;

    let (_network, remote) = lossy(server, 30).await;
    for value in 10..30 {
        let appended =
            remote.stream("s").unwrap().append_once(value.to_string(), number(value)).await.unwrap();
        assert_ne!(appended.novelty, Novelty::Repeat);
    }
    assert!(numbers(&stream).await.into_iter().eq([winner].into_iter().chain(10..30)));
}
