//! Reads of only the messages that `match`.

use serde_json::{Value, json};
use tailwater_conformance::{JSON, Reply, Setup, TEXT};

use crate::kit::{Age, Alternating, CLOSE, EPHEMERAL, Server, messages_in, percent_encoded};
use crate::samples::{assert_messages, samples};

on_sqlite_and_cluster!(
    every_read_mode_gives_each_match_once,
    a_page_may_be_empty_and_still_move_on,
    live_readers_get_new_matches_of_both_kinds,
    values_are_compared_and_not_their_spelling,
    a_bad_filter_is_refused,
);

const APPROVALS: [usize; 7] = [1, 5, 9, 13, 17, 21, 25];

fn matching(filter: &str) -> String {
    format!("match={}", percent_encoded(filter))
}

fn approvals() -> String {
    matching(r#"{"name":"approval"}"#)
}

/// Reads from the start until a page is up to date.
async fn pages(stream: &Alternating, query: &str) -> Vec<Reply> {
    let (mut pages, mut offset) = (Vec::new(), "-1".to_owned());
    loop {
        let page = stream.get(&format!("offset={offset}&{query}")).await.expect(200);
        assert_ne!(page.offset(), offset, "{query}");
        offset = page.offset();
        pages.push(page.clone().expect_no_header("stream-first-message"));
        if page.header("stream-up-to-date").is_some() {
            return pages;
        }
    }
}

fn messages_of(pages: &[Reply]) -> Vec<Value> {
    pages.iter().flat_map(Reply::messages).collect()
}

async fn every_read_mode_gives_each_match_once(setup: Setup) {
    let (server, samples) = samples(setup).await;
    let approvals = approvals();
    for sample in &samples {
        let (stream, tail) = (server.stream(sample.name, JSON), sample.close().await);
        for (bound, sizes) in [("limit=99", &[7][..]), ("limit=3", &[3, 3, 1]), ("max-bytes=1", &[1; 7])] {
            for mode in ["", "&live=long-poll"] {
                let pages = pages(&stream, &format!("{approvals}&{bound}{mode}")).await;
                let context = format!("{} with {bound}{mode}", sample.name);
                assert_messages(&messages_of(&pages), APPROVALS, &context);
                let filled = pages.iter().map(|page| page.messages().len()).filter(|size| *size > 0);
                assert_eq!(Vec::from_iter(filled), sizes, "{context}");
                assert_eq!(
                    pages.last().unwrap().clone().expect_header("stream-closed", "true").offset(),
                    tail
                );
            }
        }

        let live = || sample.get(&format!("offset=-1&live=sse&limit=2&{approvals}"));
        let events = live().sse().await.rest().await;
        assert_messages(&messages_in(&events), APPROVALS, sample.name);
        assert!(events.last().unwrap().says("streamClosed"));
        for (index, event) in events.iter().enumerate().filter(|(_, event)| event.id.as_ref() != Some(&tail))
        {
            let rest = live().header("last-event-id", event.id.as_ref().unwrap()).sse().await.rest().await;
            assert_messages(&messages_in(&[&events[..=index], &rest].concat()), APPROVALS, sample.name);
        }

        for (query, numbers) in [
            (format!("last=6&{approvals}"), &[21, 25][..]),
            (format!("last=11&before={}&{approvals}", sample.offsets[21]), &[13, 17]),
            // With `before`, a limit counts all messages.
            (format!("last=20&limit=5&before={}&{approvals}", sample.offsets[21]), &[17]),
            (format!("from-message=17&{approvals}"), &[17, 21, 25]),
            (format!("last=7&{}", matching(r#"{"name":"token","even":false}"#)), &[23]),
        ] {
            let page = sample.get(&query).await.expect(200);
            assert_messages(&page.messages(), numbers.iter().copied(), &format!("{}?{query}", sample.name));
        }

        let unfiltered = sample.get("offset=-1").await.expect(200);
        let filtered = sample.get(&format!("offset=-1&{approvals}"));
        filtered.header("if-none-match", unfiltered.header("etag").unwrap()).await.expect(200);
    }
}

async fn a_page_may_be_empty_and_still_move_on(setup: Setup) {
    let mut server = Server::start(setup).await;
    let (stream, wanted) = (server.create("job", JSON).await, json!({ "name": "approval" }));
    // Over 3 MiB.
    stream.append(json!(vec![json!({ "name": "token", "text": "x".repeat(4000) }); 800]).to_string()).await;
    stream.post(wanted.to_string()).headers(&[CLOSE]).await.expect(204);
    for age in Age::ALL {
        server.age_to(age).await;
        server.assert_ages("job", &[age]).await;
        let stream = server.stream("job", JSON);
        for mode in ["", "&live=long-poll"] {
            let pages = pages(&stream, &format!("{}{mode}", approvals())).await;
            assert!(pages.len() >= 4, "{age:?}{mode}: {pages:?}");
            assert_eq!(pages[0].clone().expect_no_header("stream-closed").text(), "[]");
            assert_eq!(json!(messages_of(&pages)), json!([wanted]));
        }
        let events = stream.get(&format!("offset=-1&live=sse&{}", approvals())).sse().await.rest().await;
        assert_eq!(json!(messages_in(&events)), json!([wanted]));
    }
}

async fn live_readers_get_new_matches_of_both_kinds(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("job", JSON).await;
    let live = async |query: &str| stream.get(&format!("offset=now&live=sse&{query}")).sse().await;
    // Readers at one offset share pages, which must not carry one reader's filter to another.
    let tokens = matching(r#"{"name":"token"}"#);
    let readers =
        [(&*approvals(), json!([0, 2, 5])), (&tokens, json!([1, 3, 4])), ("", json!([0, 1, 2, 3, 4, 5]))]
            .map(|(query, numbers)| (query.to_owned(), numbers));
    let mut connected = Vec::new();
    for (query, numbers) in &readers {
        connected.extend([(live(query).await, numbers), (live(query).await, numbers)]);
    }
    let long_poll = server.waiting(stream.get(&format!("offset=now&live=long-poll&{}", approvals()))).await;

    let append = async |number: usize, name: &str, mode: &[(&str, &str)]| {
        stream.post(json!({ "number": number, "name": name }).to_string()).headers(mode).await.expect(204);
    };
    let numbers = |messages: Vec<Value>| Value::from_iter(messages.iter().map(|it| it["number"].clone()));
    append(0, "approval", &[EPHEMERAL]).await;
    assert_eq!(numbers(long_poll.await.expect(200).messages()), json!([0]));
    append(1, "token", &[]).await;
    append(2, "approval", &[]).await;
    append(3, "token", &[EPHEMERAL]).await;
    append(4, "token", &[]).await;
    append(5, "approval", &[EPHEMERAL]).await;
    stream.close().await;

    for (reader, expected) in connected {
        assert_eq!(&numbers(messages_in(&reader.rest().await)), expected);
    }
    for (query, expected) in &readers[..2] {
        assert_eq!(&numbers(messages_of(&pages(&stream, &format!("{query}&limit=1")).await)), expected);
    }
}

async fn values_are_compared_and_not_their_spelling(setup: Setup) {
    let server = Server::start(setup).await;
    let stream = server.create("values", JSON).await;
    let messages = [
        /* 0 */ r#"{"a":1}"#,
        /* 1 */ r#"{ "b" : null , "a" : 1.0 }"#,
        /* 2 */ r#"{"\u0061":10e-1}"#,
        /* 3 */ r#"{"a":"1"}"#,
        /* 4 */ r#"{"a":"\u00e9 \/"}"#,
        /* 5 */ r#"{"a":{"x":[1,2.0],"y":true}}"#,
        /* 6 */ r#"{"a":9007199254740993}"#,
        /* 7 */ r#"{"a":9007199254740992}"#,
        /* 8 */ r#"{"b":{"a":1},"c":"\"a\":1"}"#,
        /* 9 */ r#"{"a":1e999,"c":"\ud800","b":null}"#,
        r#"[{"a":1}]"#,
        r#""{\"a\":1}""#,
        "null",
    ];
    stream.append(format!("[{}]", messages.join(","))).await;
    for (filter, expected) in [
        (r#"{"a":1}"#, &[0, 1, 2][..]),
        (r#" { "\u0061" : 1.00 } "#, &[0, 1, 2]),
        (r#"{"a":1,"b":null}"#, &[1]),
        (r#"{"b":null}"#, &[1, 9]),
        (r#"{"a":"1"}"#, &[3]),
        (r#"{"a":"é /"}"#, &[4]),
        (r#"{"a":{"y":true,"x":[1.0,2]}}"#, &[5]),
        (r#"{"a":{"y":true,"x":[2,1]}}"#, &[]),
        (r#"{"a":{"y":true}}"#, &[]),
        (r#"{"a":9007199254740993}"#, &[6]),
        (r#"{"a":true}"#, &[]),
        (r#"{"A":1}"#, &[]),
        ("{}", &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]),
    ] {
        let page = stream.get(&format!("offset=-1&{}", matching(filter))).await.expect(200);
        let as_written = Vec::from_iter(expected.iter().map(|index| messages[*index])).join(",");
        assert_eq!(page.text(), format!("[{as_written}]"), "{filter}");
    }
}

async fn a_bad_filter_is_refused(setup: Setup) {
    let server = Server::start(setup).await;
    let (stream, text) = (server.create("job", JSON).await, server.create("log", TEXT).await);
    let of_length = |length: usize| matching(&format!(r#"{{"a":"{}"}}"#, "x".repeat(length - 8)));
    stream.get(&of_length(1024)).await.expect(200);

    let mut bad = Vec::from(["name", "1", "null", "[]", r#"{"a":"#, "{a:1}", "{}{}"].map(matching));
    bad.extend([of_length(1025), "match=%7B%22a%22:%22%00%22%7D".into(), format!("{0}&{0}", approvals())]);
    for mode in ["", "&live=long-poll", "&live=sse"] {
        for query in &bad {
            stream.get(&format!("offset=-1&{query}{mode}")).await.expect_error(400, "INVALID_QUERY");
        }
        text.get(&format!("offset=-1&{}{mode}", approvals())).await.expect_error(400, "INVALID_QUERY");
    }
}
