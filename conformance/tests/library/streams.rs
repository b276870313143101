use std::time::{Duration, UNIX_EPOCH};

use tailwater_producer::{ErrorKind, Outcome};

use crate::servers::{Server, number, numbers, on_both_servers};

on_both_servers!(
    a_stream_is_created_closed_and_deleted,
    settings_and_first_messages_are_kept,
    a_fork_starts_with_its_source,
    a_stream_seq_must_increase,
);

async fn a_stream_is_created_closed_and_deleted(server: &Server) {
    let stream = server.client.stream("team/a b?#%€").unwrap();
    assert!(!stream.exists().await.unwrap());
    assert!(stream.create().await.unwrap().is_new);
    assert!(!stream.create().await.unwrap().is_new);
    assert!(stream.exists().await.unwrap());
    let conflict = stream.clone().content_type("text/plain").create().await.unwrap_err();
    assert_eq!((conflict.kind(), conflict.status()), (ErrorKind::Conflict, Some(409)));

    let tail = stream.append(number(1)).await.unwrap().offset.unwrap();
    for _ in 0..2 {
        assert_eq!(stream.close().await.unwrap(), tail);
    }
    let late = stream.append(number(2)).await.unwrap_err();
    assert_eq!((late.kind(), late.next_offset()), (ErrorKind::StreamClosed, Some(&tail)));
    stream.delete().await.unwrap();
    assert_eq!(stream.delete().await.unwrap_err().kind(), ErrorKind::NotFound);
}

async fn settings_and_first_messages_are_kept(server: &Server) {
    let stream = server.client.stream("ttl").unwrap();
    let create = stream.create().ttl(Duration::from_millis(3_599_001)).messages([1, 2].map(number)).closed();
    let (created, info) = (create.await.unwrap(), stream.head().await.unwrap());
    assert_eq!((info.ttl, info.closed), (Some(Duration::from_secs(3_600)), true));
    assert_eq!((&*info.content_type, info.next_offset), ("application/json", created.next_offset));
    assert_eq!(numbers(&stream).await, [1, 2]);

    let (stream, time) = (server.client.stream("expiry").unwrap(), UNIX_EPOCH + Duration::from_secs(1 << 33));
    stream.create().expires_at(time).await.unwrap();
    assert_eq!(stream.head().await.unwrap().expires_at, Some(time));
}

async fn a_fork_starts_with_its_source(server: &Server) {
    let source = server.create("the source").await;
    let after_one = source.append(number(1)).await.unwrap().offset.unwrap();
    source.append_all([2, 3].map(number)).await.unwrap();
    let [whole, early, inside] = ["whole", "early", "inside"].map(|path| server.client.stream(path).unwrap());
    whole.create().fork_of(&source).await.unwrap();
    early.create().fork_of(&source).fork_offset(after_one.clone()).await.unwrap();
    inside.create().fork_of(&source).fork_offset(after_one.clone()).fork_sub_offset(1).await.unwrap();
    early.append(number(9)).await.unwrap();
    assert_eq!(numbers(&whole).await, [1, 2, 3]);
    assert_eq!(numbers(&early).await, [1, 9]);
    assert_eq!(numbers(&inside).await, [1, 2]);
    assert_eq!(early.read().start(after_one).json::<u32>().next_batch().await.unwrap().unwrap().data, [9]);

    source.delete().await.unwrap();
    assert!(!source.exists().await.unwrap());
}

async fn a_stream_seq_must_increase(server: &Server) {
    let stream = server.create("s").await;
    stream.append(number(1)).seq("b").await.unwrap();
    let error = stream.append(number(2)).seq("a").await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::Conflict, Outcome::NotStored));
    stream.append(number(3)).seq("c").await.unwrap();
    assert_eq!(numbers(&stream).await, [1, 3]);
}
