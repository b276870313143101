use futures_util::TryStreamExt;
use tailwater_producer::{ErrorKind, Message, ReadMode, Start};

use crate::servers::{Server, messages, number, on_both_servers};

on_both_servers!(
    a_checkpoint_resumes_in_every_mode,
    a_live_read_from_now_brings_only_what_follows,
    binary_data_survives_live_reads,
    a_missing_stream_or_a_wrong_type_ends_the_read,
    a_message_of_the_wrong_shape_can_be_passed,
);

pub const LIVE: [ReadMode; 2] = [ReadMode::LongPoll, ReadMode::Sse];

async fn a_checkpoint_resumes_in_every_mode(server: &Server) {
    let stream = server.create("s").await;
    stream.append_all([1, 2].map(number)).await.unwrap();
    let mut reader = stream.read().json::<u32>();
    let first = reader.next_batch().await.unwrap().unwrap();
    assert_eq!((&first.data[..], first.up_to_date, first.closed), (&[1, 2][..], true, false));
    assert_eq!(reader.next_batch().await.unwrap(), None);

    let end = stream.append(number(3)).and_close().await.unwrap().offset;
    for mode in [ReadMode::CatchUp, ReadMode::LongPoll, ReadMode::Sse] {
        assert_eq!(messages::<u32>(stream.read().start(first.offset.clone()).mode(mode)).await, [3]);
        assert!(messages::<u32>(stream.read().start(end.clone()).mode(mode)).await.is_empty());
    }
}

async fn a_live_read_from_now_brings_only_what_follows(server: &Server) {
    for mode in LIVE {
        let stream = server.create(&format!("{mode:?}")).await;
        stream.append(number(0)).await.unwrap();
        let mut reader = stream.read().start(Start::Now).mode(mode).json::<u32>();
        assert!(reader.next_batch().await.unwrap().unwrap().data.is_empty());
        for value in 1..=3 {
            let (batch, appended) = tokio::join!(reader.next_batch(), stream.append(number(value)));
            let batch = batch.unwrap().unwrap();
            assert_eq!((batch.data, Some(batch.offset)), (vec![value], appended.unwrap().offset));
        }
        let (last, _) = tokio::join!(reader.next_batch(), stream.close());
        assert!(last.unwrap().unwrap().closed);
        assert_eq!(reader.next_batch().await.unwrap(), None);
    }
}

async fn binary_data_survives_live_reads(server: &Server) {
    let every_byte: Vec<u8> = (0..=255).collect();
    for mode in LIVE {
        let stream =
            server.client.stream(format!("{mode:?}")).unwrap().content_type("application/octet-stream");
        stream.create().await.unwrap();
        let mut reader = stream.read().mode(mode).bytes();
        reader.next_batch().await.unwrap();
        stream.append(Message::bytes(every_byte.clone())).await.unwrap();
        stream.append(Message::bytes(every_byte.clone())).and_close().await.unwrap();
        assert_eq!(
            reader.map_ok(|batch| batch.data.to_vec()).try_concat().await.unwrap(),
            every_byte.repeat(2)
        );
    }
}

async fn a_missing_stream_or_a_wrong_type_ends_the_read(server: &Server) {
    let stream = server.client.stream("s").unwrap().content_type("text/plain");
    assert_eq!(stream.read().bytes().next_batch().await.unwrap_err().kind(), ErrorKind::NotFound);
    stream.create().await.unwrap();
    let error = stream.read().json::<u32>().next_batch().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ContentTypeMismatch);
    let error = stream.read().start(Start::Offset("no such".into())).bytes().next_batch().await.unwrap_err();
    assert_eq!((error.kind(), error.status()), (ErrorKind::Refused, Some(400)));

    for mode in LIVE {
        stream.create().await.unwrap();
        let mut reader = stream.read().mode(mode).bytes();
        reader.next_batch().await.unwrap();
        stream.delete().await.unwrap();
        assert_eq!(reader.next_batch().await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(reader.next_batch().await.unwrap(), None);
    }
}

async fn a_message_of_the_wrong_shape_can_be_passed(server: &Server) {
    let stream = server.create("s").await;
    stream.append_all([number(1), Message::json("two").unwrap(), number(3)]).and_close().await.unwrap();
    assert_eq!(stream.read().json::<u32>().next_batch().await.unwrap_err().kind(), ErrorKind::Decode);
    let mut reader = stream.read().json_results::<u32>();
    let results = reader.next_batch().await.unwrap().unwrap().data;
    let results: Vec<_> = results.into_iter().map(|result| result.map_err(|error| error.kind())).collect();
    assert_eq!(results, [Ok(1), Err(ErrorKind::Decode), Ok(3)]);
    assert!(reader.next_batch().await.unwrap().is_none());
}
