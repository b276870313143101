//! What only Tailwater does.

use std::time::Duration;

use futures_util::{TryStreamExt, future::join_all};
use serde_json::value::RawValue;
use tailwater_conformance::{eventually, eventually_some};
use tailwater_producer::{Client, Durability, ErrorKind, Message, Novelty, Outcome, ReadMode, Start};

use crate::reading::LIVE;
use crate::servers::{messages, number, numbers, on_tailwater};

/// The example in docs/client.md.
#[tokio::test]
async fn an_order_is_logged() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let server = tailwater::Server::builder().data_dir(dir.path()).start().await?;
    let orders = Client::new(server.url())?.stream("orders")?;

    orders.create().await?;
    orders.append_once("order-1", Message::json(&1)?).await?;

    let batch = orders.read().json::<u32>().next_batch().await?;
    assert_eq!(batch.map(|batch| batch.data), Some(vec![1]));
    server.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_message_overrides_the_mode_of_its_stream() {
    on_tailwater("", async |server| {
        let stream = server.client.stream("s").unwrap();
        let ephemeral = Some(Durability::Ephemeral);
        assert_eq!(stream.create().durability(Durability::Ephemeral).await.unwrap().durability, ephemeral);
        assert_eq!(stream.head().await.unwrap().durability, ephemeral);
        assert_eq!(stream.append(number(1)).await.unwrap().durability, ephemeral);
        let kept = stream.append(number(2).durability(Durability::Durable)).await.unwrap();
        assert_eq!(kept.durability, Some(Durability::Durable));
    })
    .await;
}

#[tokio::test]
async fn alternating_kinds_keep_their_order() {
    on_tailwater("", async |server| {
        let stream = server.create("s").await;
        let readers = LIVE.map(|mode| tokio::spawn(messages::<u32>(stream.read().mode(mode))));
        let producer = stream.producer("p").build().unwrap();
        for value in 0..60 {
            let kind = if value % 3 == 0 { Durability::Durable } else { Durability::Ephemeral };
            producer.append(number(value).durability(kind)).await.unwrap();
        }
        producer.close_stream(None).await.unwrap();
        for reader in readers {
            assert_eq!(reader.await.unwrap(), Vec::from_iter(0..60));
        }
    })
    .await;
}

#[tokio::test]
async fn a_reader_that_missed_ephemeral_data_is_told() {
    let config = "[[streams.rules]]\nname = \"s\"\nmode = \"durable\"\nwindow = { max_age = \"2s\" }";
    on_tailwater(config, async |server| {
        let stream = server.create("s").await;
        let before = stream.append(number(1)).await.unwrap().offset;
        stream.append(number(2).durability(Durability::Ephemeral)).await.unwrap();
        let after = stream.append(number(3)).await.unwrap().offset;
        eventually("the ephemeral message is dropped", async || numbers(&stream).await == [1, 3]).await;
        for mode in [ReadMode::CatchUp, ReadMode::LongPoll, ReadMode::Sse] {
            let first = async |start| stream.read().start(start).mode(mode).json::<u32>().next_batch().await;
            let batch = first(before.clone()).await.unwrap().unwrap();
            assert_eq!((batch.data, batch.gap), (vec![3], true));
            assert!(!first(after.clone()).await.unwrap().unwrap().gap);
        }
    })
    .await;
}

#[tokio::test]
async fn an_offset_that_is_trimmed_or_from_another_life_is_gone() {
    let config = "[[streams.rules]]\nname = \"s\"\nmode = \"durable\"\nretention = { max_age = \"1s\" }";
    on_tailwater(config, async |server| {
        let stream = server.create("s").await;
        let old = stream.append(number(1)).await.unwrap().offset;
        let read_old = async || stream.read().start(old.clone()).bytes().next_batch().await;
        stream.append(number(2)).await.unwrap();
        let error = eventually_some("the data is trimmed", async || read_old().await.err()).await;
        assert_eq!((error.kind(), error.code()), (ErrorKind::OffsetGone, Some("OFFSET_TRIMMED")));
        assert!(error.start_offset() > old.as_ref());
        assert!(stream.read().bytes().next_batch().await.unwrap().unwrap().gap);

        stream.delete().await.unwrap();
        stream.create().await.unwrap();
        let error = read_old().await.unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::OffsetGone, Some("STALE_OFFSET")));
    })
    .await;
}

#[tokio::test]
async fn one_conditional_append_wins_and_its_key_makes_it_repeatable() {
    on_tailwater("", async |server| {
        let stream = server.create("s").await;
        let tail = stream.head().await.unwrap().next_offset;
        let append =
            async |value: u32| stream.append_once([value as u8], number(value)).if_match(tail.clone()).await;
        let results = join_all((0..6).map(append)).await;
        let winner = results.iter().position(Result::is_ok).unwrap() as u32;
        let new_tail = stream.head().await.unwrap().next_offset;
        let losers: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        assert_eq!(losers.len(), 5);
        for error in losers {
            assert_eq!((error.kind(), error.next_offset()), (ErrorKind::OffsetMismatch, Some(&new_tail)));
        }
        assert_eq!(append(winner).await.unwrap().novelty, Novelty::Repeat);
        assert_eq!(numbers(&stream).await, [winner]);
    })
    .await;
}

#[tokio::test]
async fn a_closed_stream_tells_a_stored_key_from_a_late_one() {
    on_tailwater("", async |server| {
        let stream = server.create("s").await;
        stream.append_once("early", number(1)).await.unwrap();
        stream.close().await.unwrap();
        assert_eq!(stream.append_once("early", number(1)).await.unwrap().novelty, Novelty::Repeat);
        assert_eq!(stream.append_once("late", number(2)).await.unwrap_err().kind(), ErrorKind::StreamClosed);
    })
    .await;
}

#[tokio::test]
async fn reads_are_bounded() {
    on_tailwater("", async |server| {
        let stream = server.create("s").await;
        stream.append_all((1..=5).map(number)).and_close().await.unwrap();
        for mode in [ReadMode::CatchUp, ReadMode::LongPoll, ReadMode::Sse] {
            let read = stream.read().mode(mode);
            let batches = async |read: tailwater_producer::Read| -> Vec<Vec<u32>> {
                read.json().map_ok(|batch| batch.data).try_collect().await.unwrap()
            };
            assert_eq!(batches(read.clone().limit(2)).await, [vec![1, 2], vec![3, 4], vec![5]]);
            assert_eq!(batches(read.clone().max_bytes(1)).await, [[1], [2], [3], [4], [5]]);
            assert_eq!(batches(read.clone().start(Start::Last(3)).limit(2)).await, [vec![3, 4], vec![5]]);
            assert_eq!(batches(read.start(Start::Last(9))).await, [[1, 2, 3, 4, 5]]);
        }
    })
    .await;
}

#[tokio::test]
async fn streams_are_listed_by_page() {
    on_tailwater("", async |server| {
        for path in ["a/1", "a/2 &€", "b"] {
            server.create(path).await;
        }
        let stream = server.client.stream("a/3").unwrap().content_type("text/plain");
        stream
            .create()
            .ttl(Duration::from_secs(900))
            .messages([Message::bytes("hello")])
            .closed()
            .await
            .unwrap();

        let list = server.client.list().prefix("a/").limit(2);
        let page = list.page().await.unwrap();
        assert_eq!((page.streams.len(), page.next.as_deref()), (2, Some("a/2 &€")));
        let all: Vec<_> = list.all().try_collect().await.unwrap();
        assert_eq!(all.iter().map(|listed| &*listed.path).collect::<Vec<_>>(), ["a/1", "a/2 &€", "a/3"]);
        let (last, info) = (&all[2], stream.head().await.unwrap());
        assert_eq!((last.size, last.closed, last.durability), (5, true, Durability::Durable));
        assert_eq!(
            (&*last.content_type, last.ttl, &last.next_offset),
            ("text/plain", info.ttl, &info.next_offset)
        );
    })
    .await;
}

#[tokio::test]
async fn digits_and_text_come_back_exactly_over_sse() {
    on_tailwater("", async |server| {
        let (json, exact) = (server.create("json").await, r#"{"id":9007199254740993, "p":1.10}"#);
        let mut reader = json.read().mode(ReadMode::Sse).json::<Box<RawValue>>();
        reader.next_batch().await.unwrap();
        json.producer("p").build().unwrap().close_stream(Message::raw_json(exact).ok()).await.unwrap();
        assert_eq!(reader.next_batch().await.unwrap().unwrap().data[0].get(), exact);

        let text = server.client.stream("text").unwrap().content_type("text/plain");
        text.create().await.unwrap();
        let mut reader = text.read().mode(ReadMode::Sse).bytes();
        reader.next_batch().await.unwrap();
        text.append(Message::bytes(" a\r\nb\r€")).await.unwrap();
        assert_eq!(reader.next_batch().await.unwrap().unwrap().data, " a\r\nb\r€");
    })
    .await;
}

#[tokio::test]
async fn the_default_limits_fit_the_servers() {
    on_tailwater("", async |server| {
        let stream = server.create("s").await;
        let mut reader = stream.read().mode(ReadMode::Sse).json::<String>();
        reader.next_batch().await.unwrap();
        let producer = stream.producer("p").build().unwrap();
        // With its quotes and the batch's brackets, this is 16 MiB.
        let largest = "x".repeat((16 << 20) - 4);
        let quoted = |extra| Message::bytes(format!("\"{largest}{extra}\""));
        assert_eq!(producer.try_append(quoted("x")).unwrap_err().kind(), ErrorKind::TooLarge);
        producer.append(quoted("")).await.unwrap().await.unwrap();
        assert!(reader.next_batch().await.unwrap().unwrap().data == [largest]);
    })
    .await;
}

#[tokio::test]
async fn a_batch_over_the_servers_limit_is_not_stored() {
    on_tailwater("[limits]\nmax_append_bytes = \"1KiB\"", async |server| {
        let producer = server.create("s").await.producer("p").build().unwrap();
        let error = producer.append_json(&"x".repeat(1 << 20)).await.unwrap().await.unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (ErrorKind::TooLarge, Outcome::NotStored));
    })
    .await;
}

#[tokio::test]
async fn a_reader_outlives_the_recycling_of_sse_connections() {
    on_tailwater("sse_max_age = \"20ms\"", async |server| {
        let stream = server.create("s").await;
        let mut reader = stream.read().mode(ReadMode::Sse).json::<u32>();
        reader.next_batch().await.unwrap();
        for value in 0..3 {
            // Long enough for the server to end the connection while the reader waits on it.
            assert!(tokio::time::timeout(Duration::from_millis(100), reader.next_batch()).await.is_err());
            stream.append(number(value)).await.unwrap();
            assert_eq!(reader.next_batch().await.unwrap().unwrap().data, [value]);
        }
    })
    .await;
}
