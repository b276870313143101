//! Compressed pages, whose size is not known until they are decoded.

use futures_util::TryStreamExt;
use tailwater_producer::{ErrorKind, ReadMode};

use crate::mock::{Call, JSON, Mock, spawn};

/// An array of a thousand ones, which has 2,001 bytes.
const ONES: [u8; 37] = [
    31, 139, 8, 0, 0, 0, 0, 0, 2, 3, 139, 54, 212, 25, 133, 163, 112, 20, 142, 194, 81, 56, 10, 71, 225, 16,
    135, 177, 0, 29, 142, 244, 179, 209, 7, 0, 0,
];

/// The body ends with the connection, so only gzip's own framing shows whether it is whole.
async fn compressed(mut call: Call, body: &[u8]) {
    assert!(call.headers["accept-encoding"].contains("gzip"));
    let headers = [
        JSON,
        ("content-encoding", "gzip"),
        ("stream-first-offset", "0"),
        ("stream-next-offset", "1"),
        ("stream-up-to-date", "true"),
    ];
    call.begin(200, &headers).await;
    call.write(body).await;
}

#[tokio::test]
async fn a_page_that_is_cut_at_any_byte_is_read_again() {
    let mock = Mock::start().await;
    let mut read = spawn(mock.stream().read().json::<u32>().map_ok(|batch| batch.data).try_concat());
    for length in 0..=ONES.len() {
        let call = tokio::select! {
            call = mock.next() => call,
            ended = &mut read => panic!("the last cut before byte {length} gave {ended:?}"),
        };
        assert_eq!(call.query(), "offset=-1");
        compressed(call, &ONES[..length]).await;
    }
    assert_eq!(read.await.unwrap().unwrap(), [1; 1000]);
}

#[tokio::test]
async fn the_limit_on_a_batch_counts_decoded_bytes() {
    let mock = Mock::start().await;
    for (limit, expected) in [(2000, Err(ErrorKind::TooLarge)), (2001, Ok(2001))] {
        let mut reader = mock.stream().read().max_batch_bytes(limit).bytes();
        let read = spawn(async move { reader.next_batch().await });
        compressed(mock.next().await, &ONES).await;
        let batch = read.await.unwrap();
        assert_eq!(batch.map(|batch| batch.unwrap().data.len()).map_err(|error| error.kind()), expected);
    }
}

#[tokio::test]
async fn events_are_not_asked_for_compressed() {
    let mock = Mock::start().await;
    let _read = spawn(mock.stream().read().mode(ReadMode::Sse).bytes().try_collect::<Vec<_>>());
    compressed(mock.next().await, &ONES).await;
    assert_eq!(mock.next().await.headers["accept-encoding"], "identity");
}
