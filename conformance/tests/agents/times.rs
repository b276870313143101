//! `times`, which says when the parts of a page were committed.

use std::time::SystemTime;

use tailwater_conformance::{Reply, Setup, TEXT};

use crate::kit::{EPHEMERAL, Server};
use crate::samples::{MESSAGES, message, samples};

on_sqlite_and_cluster!(each_message_has_the_time_of_its_append, ephemeral_data_has_no_time);

/// The lengths and times in `Stream-Commit-Times`.
fn commits(page: &Reply) -> Vec<(usize, Option<SystemTime>)> {
    let header = page.header("stream-commit-times").unwrap();
    let commit = |(len, time): (&str, &str)| {
        (len.parse().unwrap(), (time != "ephemeral").then(|| humantime::parse_rfc3339(time).unwrap()))
    };
    header.split(", ").map(|entry| commit(entry.split_once('=').unwrap())).collect()
}

async fn each_message_has_the_time_of_its_append(setup: Setup) {
    let (_server, samples) = samples(setup).await;
    for sample in &samples {
        let before = format!("last=17&before={}", sample.offsets[25]);
        for (query, numbers) in
            [("offset=-1", 0..MESSAGES), ("from-message=4&limit=7", 4..11), (&before, 8..25)]
        {
            let commits = commits(&sample.get(&format!("{query}&times=50")).await.expect(200));
            let mut time_of_each_byte =
                commits.iter().flat_map(|(len, time)| std::iter::repeat_n(time.unwrap(), *len));
            for number in numbers {
                let time = time_of_each_byte.nth(message(number).to_string().len()).unwrap();
                let appends_begun = sample.times.iter().filter(|begun| **begun <= time).count();
                assert_eq!(appends_begun, number / 3 + 1, "{}?{query}: message {number}", sample.name);
            }
            assert_eq!(time_of_each_byte.next(), None, "{}?{query}", sample.name);
        }
        assert_eq!(commits(&sample.get("offset=-1&times=2").await).len(), 2);
    }
}

async fn ephemeral_data_has_no_time(setup: Setup) {
    let server = Server::start(setup).await;
    let log = server.create("log", TEXT).await;
    log.get("times=9").await.expect(200).expect_no_header("stream-commit-times");
    log.append("one").await;
    log.post("..").headers(&[EPHEMERAL]).await.expect(204);
    log.append("three").await;
    let commits = commits(&log.get("from-byte=1&times=9").await);
    assert_eq!(
        Vec::from_iter(commits.iter().map(|(len, time)| (*len, time.is_some()))),
        [(2, true), (2, false), (5, true)]
    );
    log.get("offset=-1").await.expect_no_header("stream-commit-times");
    for query in ["times=0", "times=51", "times=1&offset=-1&live=sse", "times=1&match={}"] {
        log.get(query).await.expect_error(400, "INVALID_QUERY");
    }
}
