//! A bucket that is slow, away or refusing.

use futures_util::StreamExt;
use object_store::ObjectStoreExt;
use tailwater_conformance::{AT_ONCE, BINARY, Bucket, HURRY, JSON, Setup, TEXT, Trouble, eventually};

use crate::kit::{UNARCHIVED, archiving, finished, metric, noise, until_archived, until_rows};

const LAG: &str = r#"upkeep_lag_seconds{task="archiving"}"#;

#[tokio::test]
async fn only_archived_reads_fail_and_archiving_catches_up() {
    let bucket = Bucket::start().await;
    let server =
        archiving(Setup::Postgres, &bucket, "database_wait = '1s'\nlimits.read_cache_bytes = 0").await;
    let old = finished(&server, "old", b"archived").await;
    until_archived(&server).await;

    for (count, trouble) in (1..).zip([Trouble::Refusing, Trouble::Away, Trouble::Hanging]) {
        bucket.set_trouble(trouble);
        let recent = server.create(&format!("{trouble:?}"), TEXT).await;
        let mut sse = recent.sse("-1").await;
        recent.append("recent").await;
        assert_eq!(sse.next_data().await.0.data, "recent");
        let refusal = old.get("offset=-1").await.expect_error(503, "UNAVAILABLE");
        assert!(refusal.error().1.contains(".zst") && !refusal.text().contains("127.0.0.1"), "{refusal:?}");
        until_rows(&server, UNARCHIVED, count).await;
        assert_eq!(recent.text().await, "recent");
        server.get("/readyz").await.expect(200);
    }
    eventually("archiving lags", async || metric(&server, LAG).await > 1.0).await;
    assert_eq!(server.node(0).logs().matches("cannot use the archive").count(), 1);
    // No upload was begun once the bucket was known to fail.
    assert_eq!(server.rows("objects").await, 1);

    bucket.set_trouble(Trouble::None);
    until_archived(&server).await;
    eventually("the lag is gone", async || metric(&server, LAG).await == 0.0).await;
    assert_eq!([old.text().await, server.stream("Away", TEXT).text().await], ["archived", "recent"]);
}

#[tokio::test]
async fn a_read_that_has_begun_is_aborted_and_never_short() {
    let bucket = Bucket::start().await;
    let server = archiving(Setup::Sqlite, &bucket, "").await;
    let (stream, data) = (server.create("log", BINARY).await, noise(0, 2 << 20));
    stream.append(data.clone()).await;
    until_archived(&server).await;
    stream.append("the end").await;
    until_archived(&server).await;
    let (last, _) = bucket.objects().await.into_iter().min_by_key(|(_, size)| *size).unwrap();
    bucket.direct().delete(&last).await.unwrap();

    let response = stream.get("offset=-1").open().await.unwrap();
    assert_eq!(response.status(), 200);
    let pieces: Vec<_> = response.bytes_stream().take(9999).collect().await;
    assert!(pieces.iter().any(Result::is_err));
    assert!(data.starts_with(&Vec::from_iter(pieces.into_iter().flatten().flatten())));

    let mut sse = stream.sse("-1").await;
    while let Ok(event) = sse.try_block().await {
        assert!(event.is_some_and(|event| event.name != "control" || !event.says("upToDate")));
    }
}

#[tokio::test]
async fn the_recent_part_of_an_archived_stream_is_read_and_other_streams_are_trimmed() {
    let bucket = Bucket::start().await;
    let mut server = archiving(Setup::Postgres, &bucket, "").await;
    let (chat, log) = (server.create("chat", JSON).await, server.create("log", TEXT).await);
    chat.append(format!("{:?}", vec![7; 200_000])).await;
    let start = log.append("old ").await;
    let tail = log.append("older").await;
    until_archived(&server).await;

    bucket.set_trouble(Trouble::Hanging);
    let rules = "streams.rules = [{ name = 'log', retention.max_bytes = 8 }, { name = 'new', retention.max_bytes = 1 }]";
    server.restart_with(&format!("{AT_ONCE}database_wait = '1h'\n{rules}")).await;
    let (chat, log, new) = (chat.via(&server), log.via(&server), server.create("new", TEXT).await);
    let recent = Vec::from_iter((0..20).map(|number| format!("{number:01000}")));
    for message in &recent {
        chat.append(format!("{message:?}")).await;
    }
    for count in [1, 10, 20] {
        assert_eq!(chat.get(&format!("last={count}")).await.expect(200).messages(), recent[20 - count..]);
    }
    let mut sse = log.sse(&tail).await;
    log.append("!").await;
    assert_eq!(sse.next_data().await.0.data, "!");

    new.append("a").await;
    new.append("b").await;
    eventually("it is trimmed", async || new.text().await == "b").await;
    // Longer than one search waits for the bucket.
    eventually("retention lags", async || {
        metric(&server, r#"upkeep_lag_seconds{task="retention"}"#).await > 5.0
    })
    .await;
    bucket.set_trouble(Trouble::None);
    eventually("the archived one is trimmed too", async || {
        server.execute(HURRY).await;
        log.text().await == "older!"
    })
    .await;
    log.get(&format!("offset={start}")).await.expect(200);
}

#[tokio::test]
async fn stalled_readers_of_archived_data_do_not_stop_another() {
    let bucket = Bucket::start().await;
    let config = "limits = { read_buffer_bytes = 1, read_cache_bytes = '1MiB', send_timeout = '1h' }";
    let server = archiving(Setup::Sqlite, &bucket, config).await;
    let (stream, data) = (server.create("log", BINARY).await, noise(0, 24 << 20));
    for part in data.chunks(8 << 20) {
        stream.append(part.to_vec()).await;
    }
    stream.close().await;
    until_archived(&server).await;

    // More than the 16 MiB for archived data can serve.
    let mut stalled = Vec::new();
    for _ in 0..12 {
        stalled.push(stream.get("offset=-1").open().await.unwrap().error_for_status().unwrap());
    }
    assert!(stream.get("offset=-1&max-bytes=3000000").await.expect(200).body == data[..3_000_000]);
}
