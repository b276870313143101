//! Pages that are compressed as `Accept-Encoding` allows.

use std::io::Read;

use tailwater_conformance::{BINARY, JSON, Reply, Request, Setup, Stream, TEXT};

use crate::kit::{Server, items, percent_encoded, race};
use crate::samples::{MESSAGES, assert_messages, body, samples};

on_sqlite_and_cluster!(
    a_page_decodes_to_the_same_bytes_and_can_be_revalidated,
    the_coding_follows_the_request,
    only_large_pages_of_text_are_compressed_and_live_reads_never,
);

const CODING: &str = "content-encoding";

fn get(stream: &Stream, query: &str, accepted: &str) -> Request {
    stream.get(query).header("accept-encoding", accepted)
}

fn decoded(page: &Reply) -> Vec<u8> {
    match page.header(CODING) {
        None => page.body.to_vec(),
        Some("zstd") => zstd::decode_all(&page.body[..]).unwrap(),
        Some("gzip") => {
            let mut bytes = Vec::new();
            flate2::read::GzDecoder::new(&page.body[..]).read_to_end(&mut bytes).unwrap();
            bytes
        }
        Some(other) => panic!("an unknown coding: {other}"),
    }
}

#[track_caller]
fn assert_varies(reply: &Reply, header: &str) {
    assert!(items(reply, "vary").iter().any(|item| item == header), "{reply:?}");
}

async fn a_page_decodes_to_the_same_bytes_and_can_be_revalidated(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let older = format!("last=12&before={}", sample.offsets[12]);
        let matching = format!("offset=-1&match={}", percent_encoded(r#"{"even":true}"#));
        for query in ["offset=-1", "from-message=14", &older, &matching] {
            let plain = sample.get(query).await.expect(200).expect_no_header(CODING);
            assert_varies(&plain, "accept-encoding");
            for coding in ["gzip", "zstd"] {
                let page = get(sample, query, coding).await.expect(200).expect_header(CODING, coding);
                assert!(decoded(&page) == plain.body, "{}?{query} as {coding}", sample.name);
                assert!(page.body.len() * 4 < plain.body.len());
                for name in ["content-type", "stream-next-offset", "stream-first-offset", "cache-control"] {
                    assert_eq!(page.header(name), plain.header(name));
                }
                assert_varies(&page.expect_no_header("content-length"), "accept-encoding");
            }
        }

        let whole = || get(sample, "offset=-1", "gzip");
        let etag = whole().await.header("etag").unwrap().to_owned();
        assert!(
            etag.starts_with("W/\"")
                && sample.get("offset=-1").await.header("etag").unwrap().starts_with('"')
        );
        let unchanged = whole().header("if-none-match", &etag).await.expect(304).expect_header("etag", &etag);
        assert_varies(&unchanged, "accept-encoding");
        sample.append(body(MESSAGES..MESSAGES + 1)).await;
        let changed = decoded(&whole().header("if-none-match", &etag).await.expect(200));
        assert_messages(&serde_json::from_slice::<Vec<_>>(&changed).unwrap(), 0..=MESSAGES, sample.name);
    }
}

async fn the_coding_follows_the_request(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, text) = (server.create("log", TEXT).await, "a line of the log\n".repeat(20_000));
    stream.append(text.clone()).await;
    for (accepted, allowed) in [
        ("gzip, deflate, br, zstd", &["zstd", "gzip"][..]),
        ("*", &["zstd", "gzip"]),
        ("GZip", &["gzip"]),
        ("gzip;q=1.0, zstd;q=0.5", &["gzip"]),
        ("gzip ; q=0.001,zstd ; Q=0.002", &["zstd"]),
        ("zstd;q=0, gzip", &["gzip"]),
        ("*, zstd;q=0.0", &["gzip"]),
        ("gzip;q=0, zstd;q=0", &["none"]),
        ("*;q=0, identity", &["none"]),
        ("identity", &["none"]),
        ("br, deflate, gzipped", &["none"]),
        ("", &["none"]),
        (";;q=,,=", &["none"]),
    ] {
        let page = get(&stream, "offset=-1", accepted).await.expect(200);
        assert!(allowed.contains(&page.header(CODING).unwrap_or("none")), "{accepted}: {:?}", page.headers);
        assert!(decoded(&page) == text.as_bytes(), "{accepted}");
    }

    let from_a_page = get(&stream, "offset=-1", "gzip").header("origin", "http://localhost:5173").await;
    assert_varies(&from_a_page, "origin");
    assert_varies(&from_a_page, "accept-encoding");

    // More than a node compresses at a time.
    for page in race((0..80).map(|_| get(&stream, "offset=-1", "zstd"))).await {
        assert!(decoded(&page.expect(200)) == text.as_bytes());
    }
    for _ in &server.nodes {
        get(&stream, "offset=-1", "zstd").await.expect_header(CODING, "zstd");
    }
}

async fn only_large_pages_of_text_are_compressed_and_live_reads_never(setup: Setup) {
    let server = Server::start(setup).await;
    for (path, content_type, length, coding) in [
        ("small", TEXT, 1023, None),
        ("large", TEXT, 1024, Some("gzip")),
        ("markdown", "Text/Markdown; charset=utf-8", 5000, Some("gzip")),
        ("binary", BINARY, 5000, None),
    ] {
        let stream = server.create(path, content_type).await;
        stream.append("x".repeat(length)).await;
        let page = get(&stream, "offset=-1", "gzip").await.expect(200);
        assert_eq!((page.header(CODING), decoded(&page).len()), (coding, length), "{path}");
    }

    let stream = server.create("chat", JSON).await;
    stream.append(body(0..6)).await;
    get(&stream, "offset=-1", "gzip").await.expect_header(CODING, "gzip");
    let over_http_1_0 = get(&stream, "offset=-1", "gzip").version(http::Version::HTTP_10).await;
    assert_messages(&over_http_1_0.expect_no_header(CODING).messages(), 0..6, "HTTP/1.0");
    let long_poll = get(&stream, "offset=-1&live=long-poll", "gzip, zstd").await.expect_no_header(CODING);
    assert_messages(&long_poll.messages(), 0..6, "long-poll");
    let mut reader = get(&stream, "offset=-1&live=sse", "gzip, zstd").sse().await;
    assert!(!reader.headers().contains_key(CODING));
    assert_messages(reader.next_data().await.0.json().as_array().unwrap(), 0..6, "SSE");
}
