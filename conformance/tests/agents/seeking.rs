//! Reads that start at a number or a time, or that end at an offset.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_micros;
use serde_json::json;
use tailwater_conformance::{JSON, Reply, Setup, TEXT};

use crate::kit::{EPHEMERAL, Server};
use crate::samples::{HUGE, MESSAGES, Sample, assert_messages, samples};

on_sqlite_and_cluster!(
    older_messages_are_paged_back_to_the_start,
    a_read_starts_at_a_number_or_a_time,
    numbers_and_times_go_on_through_forks_and_trims,
    ephemeral_messages_have_no_number_and_are_not_among_the_older_ones,
    other_streams_are_read_by_byte,
    a_bad_query_is_refused,
);

/// Reads a page that must hold just these messages, and say where they begin and end.
async fn page(sample: &Sample, query: &str, numbers: Range<usize>) -> Reply {
    let (page, context) = (sample.get(query).await.expect(200), format!("{}?{query}", sample.name));
    assert_messages(&page.messages(), numbers.clone(), &context);
    let bounds = ["stream-first-offset", "stream-next-offset"].map(|name| page.header(name));
    assert_eq!(bounds, [numbers.start, numbers.end].map(|at| Some(&*sample.offsets[at])), "{context}");
    if !numbers.is_empty() {
        assert_eq!(page.header("stream-first-message"), Some(&*numbers.start.to_string()), "{context}");
    }
    page
}

fn since(time: SystemTime) -> String {
    format!("since={}", format_rfc3339_micros(time))
}

async fn older_messages_are_paged_back_to_the_start(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let before = |end: usize, rest: &str| format!("before={}&{rest}", sample.offsets[end]);
        page(sample, "last=4", MESSAGES - 4..MESSAGES).await;
        for end in [23_usize, 19, 15, 11, 7, 3, 0] {
            let older = page(sample, &before(end, "last=4"), end.saturating_sub(4)..end).await;
            older.expect_no_header("stream-gap");
        }
        page(sample, &before(MESSAGES, "last=1000"), 0..MESSAGES).await;

        page(sample, &before(20, "last=10&limit=3"), 17..20).await;
        page(sample, &before(20, "last=10&max-bytes=1"), 19..20).await;
        page(sample, &before(20, "last=10&max-bytes=10000"), HUGE + 1..20).await;
        page(sample, &before(HUGE + 1, "last=10&max-bytes=10000"), HUGE..HUGE + 1).await;

        // A client that took an older page for the end would stop following the stream.
        sample.close().await;
        let older = page(sample, &before(20, "last=2"), 18..20).await;
        older.expect_no_header("stream-closed").expect_no_header("stream-up-to-date");
    }
}

async fn a_read_starts_at_a_number_or_a_time(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        page(sample, "offset=-1&limit=1", 0..1).await;
        page(sample, &format!("offset={}&limit=2", sample.offsets[16]), 16..18).await;
        for number in 0..=MESSAGES {
            page(sample, &format!("from-message={number}&limit=1"), number..MESSAGES.min(number + 1)).await;
        }
        sample.get(&format!("from-message={}", MESSAGES + 1)).await.expect(400);

        for (append, time) in sample.times.iter().enumerate() {
            page(sample, &format!("{}&limit=1", since(*time)), append * 3..append * 3 + 1).await;
        }
        page(sample, "since=1969-07-20T20:17:40Z&limit=1", 0..1).await;
        for future in [since(SystemTime::now()), "since=2999-01-01T00:00:00Z".into()] {
            page(sample, &future, MESSAGES..MESSAGES).await.expect_header("stream-up-to-date", "true");
        }
        let (time, hour) = (sample.times[5], Duration::from_secs(3600));
        // A plus sign that was not encoded arrives as a space.
        for (local, zone) in
            [(time + 2 * hour, "%2B02:00"), (time + hour, "+01:00"), (time - hour / 2, "-00:30")]
        {
            page(sample, &format!("{}&limit=1", since(local).replace('Z', zone)), 15..16).await;
        }

        for start in ["from-message=15".into(), since(time)] {
            page(sample, &format!("{start}&live=long-poll&limit=2"), 15..17).await;
            let live = || sample.get(&format!("{start}&live=sse&limit=2"));
            let (data, control) = live().sse().await.next_data().await;
            assert_messages(data.json().as_array().unwrap(), 15..17, sample.name);
            let (data, _) = live().header("last-event-id", control.id.unwrap()).sse().await.next_data().await;
            assert_messages(data.json().as_array().unwrap(), 17..19, sample.name);
        }
    }
}

async fn numbers_and_times_go_on_through_forks_and_trims(setup: Setup) {
    let (server, samples) = samples(setup).await;
    for sample in &samples {
        let offsets = &sample.offsets;
        let fork = server.fork(&format!("{}-fork", sample.name), sample.name, &offsets[17]).await;
        let tail = fork.append(r#"["own", "last"]"#).await;
        let across =
            fork.get(&format!("last=4&before={tail}")).await.expect_header("stream-first-message", "15");
        assert_messages(&across.messages()[..2], 15..17, sample.name);
        assert_eq!(fork.get("from-message=18").await.json(), json!(["last"]));
        // The source has data of that time, but past the fork.
        let own = fork.get(&since(sample.times[7])).await.expect_header("stream-first-message", "17");
        assert_eq!(own.json(), json!(["own", "last"]));
        fork.get(&since(sample.times[2])).await.expect_header("stream-first-message", "6");

        sample.post("").header("stream-trim-before", &offsets[6]).await.expect(204);
        for (end, start, gap) in [(11, 7, None), (10, 6, None), (8, 6, Some("true")), (6, 6, Some("true"))] {
            let older = page(sample, &format!("last=4&before={}", offsets[end]), start..end).await;
            assert_eq!(older.header("stream-gap"), gap, "{} before {end}", sample.name);
        }
        page(sample, "offset=-1&limit=1", 6..7).await;
        page(sample, "from-message=6&limit=1", 6..7).await;
        page(sample, &format!("{}&limit=1", since(sample.times[0])), 6..7).await;
        let trimmed = sample.get("from-message=5").await.expect_error(410, "OFFSET_TRIMMED");
        trimmed.expect_header("stream-start-offset", &offsets[6]);
        assert_messages(&fork.get("from-message=5&limit=1").await.messages(), [5], sample.name);
    }
}

async fn ephemeral_messages_have_no_number_and_are_not_among_the_older_ones(setup: Setup) {
    let server = Server::start(setup).await;
    let chat = server.create("chat", JSON).await;
    let mut offsets = Vec::new();
    for said in ["0", "1", "2"] {
        chat.append(said).await;
        offsets.push(chat.post(r#""typing""#).headers(&[EPHEMERAL]).await.expect(204).offset());
    }
    let older = chat.get(&format!("last=2&before={}", offsets[2])).await.expect(200);
    assert_eq!((older.json(), older.offset()), (json!([1, 2]), offsets[2].clone()));
    let first = older.header("stream-first-offset").unwrap();
    assert_eq!(chat.get(&format!("last=2&before={first}")).await.json(), json!([0]));

    let numbered = chat.get("from-message=1").await.expect_header("stream-first-message", "1");
    assert_eq!(numbered.json(), json!([1, "typing", 2, "typing"]));

    let mut next = chat.get("from-message=3&live=sse").sse().await;
    chat.append("3").await;
    while !next.next_data().await.0.json().as_array().unwrap().contains(&json!(3)) {}
}

async fn other_streams_are_read_by_byte(setup: Setup) {
    let server = Server::start(setup).await;
    let source = server.create("source", TEXT).await;
    let (trim_at, fork_at) = (source.append("01").await, source.append("234").await);
    let log = server.stream("log", TEXT);
    log.put().header("stream-forked-from", "/v1/stream/source").await.expect(201);
    log.append("56").await;
    log.post("~").headers(&[EPHEMERAL]).await.expect(204);
    let tail = log.append("789").await;
    for (query, text) in
        [("0", "0123456~789"), ("4&max-bytes=2", "45"), ("7", "789"), ("8", "89"), ("10", "")]
    {
        let page = log.get(&format!("from-byte={query}")).await.expect(200).expect_no_header("stream-gap");
        assert_eq!(page.text(), text);
        let again = log.get(&format!("offset={}", page.header("stream-first-offset").unwrap())).await;
        assert!(again.expect_no_header("stream-gap").text().starts_with(text), "{query}");
    }
    for (query, text) in [("3", "3456789"), ("3&max-bytes=2", "89"), ("10", ""), ("99", "")] {
        let page = log.get(&format!("before={tail}&from-byte={query}")).await.expect(200);
        assert_eq!((page.text(), &page.offset()), (text, &tail));
    }
    log.get("from-byte=11").await.expect_error(400, "INVALID_QUERY");
    server.create("json", JSON).await.get("from-byte=0").await.expect_error(400, "INVALID_QUERY");

    log.post("").header("stream-trim-before", trim_at).await.expect(204);
    log.get("from-byte=1").await.expect_error(410, "OFFSET_TRIMMED");
    let older = log.get(&format!("before={fork_at}&from-byte=0")).await.expect_header("stream-gap", "true");
    assert_eq!(older.text(), "234");
}

async fn a_bad_query_is_refused(setup: Setup) {
    let server = Server::start(setup).await;
    let chat = server.create("chat", JSON).await;
    let old = chat.append("[1, 2]").await;
    let time = "since=2020-01-01T00:00:00Z";
    for query in [
        format!("before={old}"),
        format!("before={old}&offset=-1"),
        format!("before={old}&from-message=0"),
        format!("before={old}&last=1&live=sse"),
        format!("before={old}&last=1&live=long-poll"),
        format!("{time}&offset=-1"),
        format!("{time}&last=1"),
        format!("{time}&from-message=0"),
        format!("{time}&{time}"),
    ] {
        chat.get(&query).await.expect_error(400, "INVALID_QUERY");
    }
    for query in [
        "last=1&before=nonsense",
        "from-message=0&offset=-1",
        "from-message=0&last=1",
        "from-message=-1",
        "from-message=1.5",
        "from-message=18446744073709551615",
        "from-message=18446744073709551616",
        "since=yesterday",
        "since=1700000000",
        "since=2020-01-01",
        "since=2020-01-01T00:00:00",
        "since=2020-02-30T00:00:00Z",
    ] {
        assert_eq!(chat.get(query).await.status, 400, "{query}");
    }
    chat.delete().await.expect(204);
    chat.put().body("[3, 4]").await.expect(201);
    chat.get(&format!("last=1&before={old}")).await.expect_error(410, "STALE_OFFSET");

    // Text has times and offsets, but no numbers.
    let log = server.create("log", TEXT).await;
    let (middle, between) = (log.append("old").await, SystemTime::now());
    log.append("new").await;
    let newer = log.get(&since(between)).await.expect_header("stream-first-offset", &middle);
    assert_eq!(newer.expect_no_header("stream-first-message").text(), "new");
    for query in ["from-message=0", &format!("last=1&before={middle}")] {
        log.get(query).await.expect_error(400, "INVALID_QUERY");
    }
}
