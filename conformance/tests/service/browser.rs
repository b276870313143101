//! A real `EventSource`, on another origin and with a scoped token.

use std::path::Path;

use rustix::process::Signal;
use tailwater_conformance::{Database, JSON, Process, javascript};

use crate::support::{Bearer, KEY, guarded, token};

#[tokio::test]
async fn an_event_source_survives_restarts_with_nothing_lost_or_repeated() {
    let node = guarded().database(&Database::fresh().await);
    let (writer, mut followed) = (node.clone().start().await, node.start().await);
    let (stream, other) = (writer.stream("chat/42", JSON), writer.stream("chat/43", JSON));
    for stream in [&stream, &other] {
        stream.put().bearer(KEY).await.expect(201);
    }

    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients/browser-follow.js");
    let mut command = javascript(script.to_str().unwrap());
    command.args([stream.via(&followed).url(), other.via(&followed).url(), token("chat/42", "read")]);
    let mut browser = Process::new("browser", Signal::TERM);
    browser.spawn(&mut command);

    let mut count = 0;
    let mut append_ten = async || {
        for _ in 0..10 {
            count += 1;
            stream.post(count.to_string()).bearer(KEY).await.expect(204);
        }
        format!("\n{count}\n")
    };
    for is_killed in [false, true] {
        let last = append_ten().await;
        browser.wait_until_ready(|browser| browser.stdout().contains(&last)).await;
        // Some are appended as the node goes down, and some while it is away.
        let down = async { if is_killed { followed.kill().await } else { followed.stop().await } };
        tokio::join!(append_ten(), down);
        append_ten().await;
        followed.restart().await;
    }
    stream.post("").header("stream-closed", true).bearer(KEY).await.expect(204);

    assert!(browser.wait().await.success(), "{}", browser.logs());
    assert_eq!(browser.stdout(), (1..=count).map(|number| format!("{number}\n")).collect::<String>());
}
