//! Reads by number, by time, backwards and by match.

use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tailwater_conformance::{Deployment, Setup, eventually, on_each_setup, within};
use tailwater_producer::{ErrorKind, Message, Start};

use crate::servers::{MODES, messages, number, on_two_nodes};

on_each_setup!(
    a_read_starts_at_a_number_or_a_time,
    older_messages_come_page_by_page,
    a_match_goes_on_through_empty_pages_and_resumes_anywhere,
);

async fn a_read_starts_at_a_number_or_a_time(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = on_two_nodes(&server, "s");
    near.create().messages((0..3).map(number)).await.unwrap();
    let between = SystemTime::now();
    // A database's clock may count only milliseconds.
    eventually("the clock moves on", async || {
        between.elapsed().is_ok_and(|passed| passed > Duration::from_millis(4))
    })
    .await;
    near.append_all((3..6).map(number)).and_close().await.unwrap();
    let between = between + Duration::from_millis(2);
    for mode in MODES {
        let from = async |start| messages::<u32>(far.read().start(start).mode(mode).limit(2)).await;
        assert_eq!(from(Start::Message(1)).await, [1, 2, 3, 4, 5]);
        assert_eq!(from(Start::Since(between)).await, [3, 4, 5]);
        assert_eq!(from(Start::Since(SystemTime::UNIX_EPOCH)).await.len(), 6);
        assert!(from(Start::Since(between + Duration::from_secs(3600))).await.is_empty());
    }
    let pages: Vec<_> = far.read().limit(4).json::<u32>().try_collect().await.unwrap();
    assert_eq!((pages[0].first_message, pages[1].first_message), (Some(0), Some(4)));
    assert_eq!(pages[1].first_offset.as_ref(), Some(&pages[0].offset));
    let beyond = far.read().start(Start::Message(7)).bytes().next_batch().await.unwrap_err();
    assert_eq!((beyond.kind(), beyond.status()), (ErrorKind::Refused, Some(400)));
}

async fn older_messages_come_page_by_page(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = on_two_nodes(&server, "s");
    near.create().messages((0..7).map(number)).await.unwrap();
    let mut start = Start::Last(3);
    for (expected, first) in [(vec![4, 5, 6], 4), (vec![1, 2, 3], 1), (vec![0], 0), (vec![], 0)] {
        let batches: Vec<_> = far.read().start(start).json::<u32>().try_collect().await.unwrap();
        let [batch] = &batches[..] else { panic!("expected one batch: {batches:?}") };
        assert_eq!((&batch.data, batch.first_message), (&expected, Some(first)));
        start = Start::LastBefore(3, batch.first_offset.clone().unwrap());
    }
}

async fn a_match_goes_on_through_empty_pages_and_resumes_anywhere(setup: Setup) {
    let server = Deployment::start(setup).await;
    let [near, far] = on_two_nodes(&server, "s");
    near.create().await.unwrap();
    let wanted = json!({ "name": "a b+c&d" });
    let hit = |n: u32| json!({ "name": wanted["name"], "n": n });
    let mut live = Vec::new();
    for mode in &MODES[1..] {
        let mut reader = far.read().matching(&wanted).mode(*mode).json::<Value>();
        reader.next_batch().await.unwrap();
        live.push(tokio::spawn(reader.map_ok(|batch| batch.data).try_concat()));
    }
    let filler = Message::json(&"x".repeat(400 << 10)).unwrap();
    for n in 0..2 {
        near.append_all(vec![filler.clone(); 6]).await.unwrap();
        near.append(Message::json(&hit(n)).unwrap()).await.unwrap();
    }
    near.append(filler).and_close().await.unwrap();
    let hits = [hit(0), hit(1)];
    for reader in live {
        assert_eq!(within("the read ends", reader).await.unwrap().unwrap(), hits);
    }

    let batches: Vec<_> = far.read().matching(&wanted).json::<Value>().try_collect().await.unwrap();
    assert!(batches[0].data.is_empty() && !batches[0].up_to_date);
    let mut seen = Vec::new();
    for batch in batches {
        seen.extend(batch.data);
        let rest = messages::<Value>(near.read().matching(&wanted).start(batch.offset)).await;
        assert_eq!([seen.clone(), rest].concat(), hits);
    }
}
