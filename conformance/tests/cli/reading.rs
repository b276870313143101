//! `read` and `tail`.

use std::fs;

use tailwater_conformance::{JSON, TEXT, eventually_some};

use crate::shell::{Running, Shell, numbers, start, start_with};

async fn fill(shell: &Shell, count: u32) {
    shell.output("create s").await;
    shell.pipe(numbers(1..=count), "append s").await.exits(0);
}

#[tokio::test]
async fn each_message_is_a_line_with_its_digits_kept() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    stream.append("[{\r\n  \"id\": 9007199254740993,\r\n  \"text\": \" a\\n b \"\r\n}, [1.10], null]").await;
    stream.close().await;
    for command in ["read s", "tail s"] {
        let lines = "{\"id\": 9007199254740993,\"text\": \" a\\n b \"}\n[1.10]\nnull\n";
        shell.run(command).await.exits(0).prints(lines);
    }
}

#[tokio::test]
async fn a_limit_spans_pages_and_leaves_the_exact_offset() {
    let (_node, shell) = start_with("[limits]\npage_messages = 10").await;
    fill(&shell, 100).await;
    shell.run("read s").await.exits(0).prints(&numbers(1..=100)).says_nothing();
    shell.run("read s -n 25").await.prints(&numbers(76..=100));
    shell.run("read s -n 25 --limit 2").await.prints(&numbers(76..=77));
    shell.run("read s --limit 500").await.prints(&numbers(1..=100)).says_nothing();
    shell.run("read s --offset now").await.exits(0).prints("");

    let first = shell.run("read s --limit 25").await.exits(0).prints(&numbers(1..=25)).says("more follows");
    let offset = first.stderr.split_whitespace().last().unwrap();
    shell.run(&format!("read s --offset {offset}")).await.prints(&numbers(26..=100));
    shell.run("read s --offset nonsense").await.exits(2).says("INVALID_OFFSET");
    shell.run("read s --limit 0").await.exits(2);
}

#[tokio::test]
async fn max_bytes_prints_one_page() {
    let (node, shell) = start().await;
    node.create("text", TEXT).await.append("0123456789").await;
    shell.run("read text --max-bytes 4").await.exits(0).prints("0123").says("more follows");
    shell.run("read text --max-bytes 1KiB").await.prints("0123456789").says_nothing();
    for counting in ["read text --limit 1", "tail text -n 1"] {
        shell.run(counting).await.exits(2).says("counts JSON messages");
    }
    node.create("json", JSON).await.append(r#"["first", "second"]"#).await;
    shell.run("read json --max-bytes 1").await.prints("\"first\"\n");
}

#[tokio::test]
async fn a_checkpoint_carries_a_read_from_run_to_run() {
    let (_node, shell) = start().await;
    fill(&shell, 30).await;
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("offset");
    let run = async |line: &str| {
        let mut command = shell.command(line);
        command.arg("--checkpoint").arg(&file);
        Running::spawn(command).finish().await
    };
    run("tail s --limit 3").await.exits(0).prints(&numbers(1..=3)).says_nothing();
    run("read s -n 1").await.prints(&numbers(4..=30));
    run("read s").await.prints("");
    shell.output("append s 31").await;
    run("read s").await.prints("31\n");

    shell.output("delete s").await;
    fill(&shell, 40).await;
    run("read s").await.exits(7).says("STALE_OFFSET").prints("");

    fs::write(&file, "my notes").unwrap();
    run("read s").await.exits(2).says("does not hold an offset");
    assert_eq!(fs::read_to_string(&file).unwrap(), "my notes");
}

#[tokio::test]
async fn tail_starts_near_the_end_and_follows_until_the_close() {
    let (_node, shell) = start().await;
    fill(&shell, 50).await;
    let mut tails = Vec::new();
    for (flags, first) in
        [("-f", 41), ("-n 20", 31), ("-n 1 --long-poll", 50), ("--offset -1", 1), ("-n 99", 1)]
    {
        let mut tail = shell.spawn(&format!("tail s {flags}"));
        assert_eq!(tail.line().await, first.to_string());
        tails.push((tail, first));
    }
    let mut limited = shell.spawn("tail s -n 1 --limit 3");
    assert_eq!(limited.line().await, "50");

    shell.pipe(numbers(51..=55), "append s").await.exits(0);
    limited.wait().await.exits(0).prints("51\n52\n");
    shell.output("append s 56 --close").await;
    for (tail, first) in tails {
        tail.wait().await.exits(0).prints(&numbers(first + 1..=56)).says_nothing();
    }
    shell.run("tail s -n 0").await.exits(0).prints("");
}

#[tokio::test]
async fn tail_reports_a_stream_that_is_deleted_under_it() {
    let (_node, shell) = start().await;
    fill(&shell, 1).await;
    let mut tail = shell.spawn("tail s");
    assert_eq!(tail.line().await, "1");
    shell.output("delete s").await;
    tail.wait().await.exits(4);
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly() {
    let (_node, shell) = start().await;
    fill(&shell, 50_000).await;
    // The first has more to print than a pipe holds. The second has nothing, and must notice by itself.
    for (command, first) in [("read s", "1"), ("tail s -n 1", "50000")] {
        let mut reader = shell.spawn(command);
        assert_eq!(reader.line().await, first);
        reader.close_stdout();
        reader.wait().await.exits(0).says_nothing();
    }
}

#[tokio::test]
async fn ephemeral_messages_are_seen_live_and_are_a_gap_later() {
    let (_node, shell) = start_with("[[streams.rules]]\nglob = \"**\"\nwindow = { max_age = \"2s\" }").await;
    shell.output("create s --durability ephemeral").await;
    let kept = shell.output("append s 1 --durability durable").await;
    let mut tail = shell.spawn("tail s");
    assert_eq!(tail.line().await, "1");

    shell.output("append s 2").await;
    shell.pipe("3\n", "append s --durability durable").await.exits(0);
    shell.pipe("4\n", "append s --durability ephemeral --close").await.exits(0);
    tail.wait().await.exits(0).prints("2\n3\n4\n").says_nothing();

    let late = eventually_some("the window has passed", async || {
        Some(shell.run(&format!("read s --offset {kept}")).await).filter(|ended| ended.text() == "3\n")
    });
    late.await.exits(0).says("tailwater: gap: ");
}
