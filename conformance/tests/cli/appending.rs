//! `append`, while the server is well.

use std::process::Command;

use futures_util::future::join_all;
use tailwater_conformance::{BINARY, JSON, TEXT, eventually};

use crate::shell::{Running, numbers, start, start_with};

#[tokio::test]
async fn json_lines_are_taken_as_people_save_them() {
    let (node, shell) = start().await;
    let lines = "{\"id\": 9007199254740993, \"p\": 1.10}\n[1, [2]]\n\"é😀\"\n";
    let windows = format!("\u{FEFF}{}", lines.replace('\n', "\r\n\r\n").trim_end());
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();

    for (name, input) in [("unix", lines.as_bytes()), ("windows", windows.as_bytes()), ("powershell", &utf16)]
    {
        node.create(name, JSON).await;
        shell.pipe(input, &format!("append {name}")).await.exits(0).says("stored 3 messages");
        shell.run(&format!("read {name}")).await.prints(lines);
    }
    shell.pipe("\n \n", "append unix -").await.exits(0).says("stored 0 messages").prints("");
}

#[tokio::test]
async fn indented_json_is_stored_as_written_and_can_be_piped_back() {
    let (node, shell) = start().await;
    let (stream, copy) = (node.create("s", JSON).await, node.create("copy", JSON).await);
    let (object, array) = ("{\r\n  \"b\": 1.10,\r\n\r\n  \"a\": \"} x\"\r\n}", "[\n\t{},\n\t2\n]");
    let input = format!("\u{FEFF}{object}\r\n\r\n3\n{array}");
    shell.pipe(input, "append s --close").await.exits(0).says("stored 3 messages");
    assert_eq!(stream.get("").await.text(), format!("[{object},3,{array}]"));

    let lines = "{\"b\": 1.10,\"a\": \"} x\"}\n3\n[{},2]\n";
    shell.run("tail s").await.exits(0).prints(lines);
    let read = shell.run("read s").await.exits(0).prints(lines);
    shell.pipe(read.stdout, "append copy").await.exits(0);
    assert_eq!(copy.messages().await, stream.messages().await);
    shell.pipe(array, "append copy").await.exits(0).says("an array is one message").says("stored 1 message");
}

#[tokio::test]
async fn an_open_pipe_holds_back_neither_an_indented_message_nor_the_error_for_a_broken_line() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    let mut append = shell.spawn("append s");
    append.write("{\n  \"id\": 1\n}\n").await;
    eventually("the message is stored", async || stream.messages().await.len() == 1).await;

    append.write("{\"id\": 2\n{\"id\": 3}\n").await;
    append.wait().await.exits(3).says(
        "tailwater: the message that starts on line 4 is not JSON: \
         expected `,` or `}` at line 5, column 1, where it has: {\"id\": 3}\n\
         tailwater: stored: 1 message, up to and including line 3\n\
         tailwater: not stored: from line 4 on\n",
    );

    let deep = format!("4\n{}{}", "[\n".repeat(200), "]\n".repeat(200));
    let ended = shell.pipe(deep, "append s").await.exits(3);
    ended.says("refused the message that starts on line 2").says("not stored: from line 2 on");
    shell.run("read s").await.prints("{\"id\": 1}\n4\n");
}

#[tokio::test]
async fn an_argument_is_one_message() {
    let (node, shell) = start().await;
    node.create("s", JSON).await;
    for message in ["[1,2]", "-5", "{\n\t\"a\":\"b\"\r\n}"] {
        shell.output(&format!("append s {message}")).await;
    }
    shell.run("append s hello").await.exits(3).says("not JSON").says("needs quotes");
    shell.run("append s ").await.exits(3).says("empty");
    shell.run("read s").await.prints("[1,2]\n-5\n{\"a\":\"b\"}\n");
}

#[tokio::test]
async fn other_types_keep_every_byte() {
    let (node, shell) = start().await;
    let mut random = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut random);
    for (name, content_type, data) in [("text", TEXT, &b"a\r\n\n b\n\xFFc"[..]), ("binary", BINARY, &random)]
    {
        node.create(name, content_type).await;
        shell.pipe(data, &format!("append {name}")).await.exits(0).says(&format!("{} bytes", data.len()));
        assert!(shell.run(&format!("read {name}")).await.exits(0).stdout == data);
    }
}

#[tokio::test]
async fn a_bad_line_stops_it_with_all_before_it_stored() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    let ended = shell.pipe(format!("\n{}\n{{oops}}\n1\n", numbers(1..=5000)), "append s --close").await;
    ended.exits(3).prints("").says(
        "tailwater: line 5003 is not JSON: key must be a string at column 2, where it has: oops}\n\
         tailwater: stored: 5000 messages, up to and including line 5001\n\
         tailwater: not stored: from line 5002 on\n",
    );
    shell.run("read s").await.prints(&numbers(1..=5000));
    assert_eq!(stream.head().await.header("stream-closed"), None);

    shell.pipe("[\n  1\n", "append s").await.exits(3).says("starts on line 1").says("nothing was stored");
}

#[tokio::test]
async fn a_line_that_only_the_server_refuses_is_singled_out() {
    let (node, shell) = start_with("[limits]\nmax_append_bytes = \"64KiB\"").await;
    let (large, deep) = (format!("\"{}\"", "x".repeat(70_000)), "[".repeat(10_000) + &"]".repeat(10_000));
    for (name, bad) in [("large", large), ("deep", deep)] {
        node.create(name, JSON).await;
        // The good lines alone are over the limit too, so they get through only in smaller batches.
        let input = format!("{}{bad}\n{}", numbers(1..=20_000), numbers(1..=10));
        let ended = shell.pipe(input, &format!("append {name}")).await;
        ended.exits(3).says("refused line 20001").says("stored: 20000 messages");
        assert!(shell.run(&format!("read {name}")).await.text() == numbers(1..=20_000));
    }
}

#[tokio::test]
async fn a_key_is_stored_once_whoever_sends_it() {
    let (node, shell) = start().await;
    node.create("s", JSON).await;
    let racers = join_all((0..4).map(|_| shell.pipe("1\n2\n", "append s --key import"))).await;
    let winners =
        racers.into_iter().map(|ended| ended.exits(0)).filter(|ended| ended.stderr.contains("stored 2"));
    assert_eq!(winners.count(), 1);

    shell.pipe("3\nbad\n", "append s --key other").await.exits(3).says("line 2").says("nothing was stored");
    shell.pipe("", "append s --key other").await.exits(3).says("no message");
    shell.run("append s 3 --key other").await.exits(0).says("stored 1 message");
    shell.run("append s 4 --key ").await.exits(2);
    shell.run("append -q s 4 --key other --close").await.exits(0).says("used before");
    // It ends only if the stream was closed.
    shell.run("tail s").await.exits(0).prints("1\n2\n3\n");
}

#[tokio::test]
async fn a_conditional_append_loses_to_newer_data() {
    let (_node, shell) = start().await;
    let empty = shell.output("create s").await;
    let first = shell.output(&format!("append s 1 --if-match {empty}")).await;
    shell.run(&format!("append s 9 --if-match {empty}")).await.exits(6).says(&format!("now ends at {first}"));
    shell.pipe("2\n3\n", &format!("append s --if-match {first}")).await.exits(0);
    shell.run("read s").await.prints("1\n2\n3\n");
}

#[tokio::test]
async fn lines_are_stored_as_they_come_and_a_newer_run_fences_the_older() {
    let (node, shell) = start().await;
    let stream = node.create("s", JSON).await;
    let mut older = shell.spawn("append s --producer-id feed");
    older.write("1\n").await;
    eventually("the line is stored", async || stream.messages().await.len() == 1).await;

    shell.run("append s 2 --producer-id feed").await.exits(0);
    older.write("3\n").await;
    older.wait().await.exits(5).says("fenced").says("not stored: from line 2 on");
    shell.run("read s").await.prints("1\n2\n");
}

#[tokio::test]
async fn progress_is_drawn_on_a_terminal() {
    let (node, shell) = start().await;
    node.create("s", JSON).await;
    let append = shell.command("append s");
    // Gives the command a terminal as stderr. Its input ends once the count has been drawn there.
    let script = "
import os, pty, subprocess, sys
screen, terminal = pty.openpty()
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stderr=terminal)
os.close(terminal)
child.stdin.write(b'1\\n' * 1234)
child.stdin.flush()
shown = b''
while b'1,234 messages stored' not in shown:
    shown += os.read(screen, 4096)
child.stdin.close()
sys.exit(child.wait())";
    let mut python = Command::new("python3");
    python.args(["-c", script]).arg(append.get_program()).args(append.get_args()).env("TERM", "xterm");
    python.envs(append.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Running::spawn(python).finish().await.exits(0);
}
