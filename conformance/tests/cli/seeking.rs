//! `read` and `tail` by number, by time, backwards and by match.

use crate::shell::{numbers, start};

#[tokio::test]
async fn a_read_starts_at_a_number_or_a_time() {
    let (_node, shell) = start().await;
    // Enough for a compressed page.
    shell.pipe(numbers(0..=999), "append s --create --close").await.exits(0);
    for command in ["read", "tail"] {
        shell.run(&format!("{command} s --from-message 997")).await.exits(0).prints("997\n998\n999\n");
        shell.run(&format!("{command} s --since 2020-01-01T00:00:00+02:00")).await.prints(&numbers(0..=999));
        shell.run(&format!("{command} s --since 2200-01-01T00:00:00Z")).await.exits(0).prints("");
    }
    shell.run("read s --from-message 1001").await.exits(2);
    shell.run("read s --since yesterday").await.exits(2).says("with its zone");
    shell.run("read s --from-message 1 -n 1").await.exits(2);
}

#[tokio::test]
async fn each_page_of_older_messages_says_where_the_next_ends() {
    let (_node, shell) = start().await;
    shell.pipe(numbers(1..=5), "append s --create").await.exits(0);
    let mut before = "now".to_owned();
    for page in ["4\n5\n", "2\n3\n"] {
        let ended = shell.run(&format!("read s -n 2 --before {before}")).await.exits(0).prints(page);
        before = ended.stderr.split_once("--before ").unwrap().1.trim().to_owned();
    }
    shell.run(&format!("read s -n 2 --before {before}")).await.exits(0).prints("1\n").says_nothing();
    shell.run("read s --before now").await.exits(2).says("--last");
    shell.run("read s --before now --from-message 1").await.exits(2).says("--from-message");
}

#[tokio::test]
async fn only_matching_messages_are_printed_and_counted() {
    let (_node, shell) = start().await;
    let filler = format!("\"{}\"\n", "x".repeat(600 << 10)).repeat(4);
    let (first, second) = ("{\"a\":1,\"n\":1}\n", "{\"a\":1.0,\"n\":2}\n");
    shell.pipe(format!("{filler}{first}{filler}{second}"), "append s --create").await.exits(0);
    shell.run(r#"read s --match {"a":1}"#).await.exits(0).prints(&format!("{first}{second}"));
    shell.run(r#"read s --match {"a":1} --limit 1"#).await.exits(0).prints(first);

    let mut tail = shell.spawn(r#"tail s --match {"n":3} --offset -1"#);
    shell.pipe("{\"n\":4}\n{\"n\":3}\n", "append s --close").await.exits(0);
    assert_eq!(tail.line().await, r#"{"n":3}"#);
    tail.wait().await.exits(0).prints("");
    shell.run("read s --match [1]").await.exits(2).says("match");
}
