//! `append` with `--create`, `--request-key` and `--trim-before`, and `trim`.

use crate::managing::info;
use crate::shell::start;

#[tokio::test]
async fn append_creates_a_missing_stream_and_leaves_an_existing_one_alone() {
    let (_node, shell) = start().await;
    shell.pipe("one\n", "append log --create -t text/plain --ttl 1h --idle-close 1h").await.exits(0);
    shell.output("append log two --create --ttl 2h").await;
    shell.pipe("", "append log --create").await.exits(0);
    let log = info(&shell, "log").await;
    assert_eq!([&log["ttl_seconds"], &log["idle_close_seconds"]], [3600, 3600]);
    assert_eq!(shell.output("read log").await, "one\ntwo");

    shell.output("append typing 1 --create --durability ephemeral").await;
    assert_eq!(info(&shell, "typing").await["durability"], "durable");
    shell.run("append bad { --create").await.exits(3);
    shell.run("append bad 1 --ttl 1h").await.exits(2).says("need --create");
    shell.run("info bad").await.exits(4);
}

#[tokio::test]
async fn a_request_key_stores_once_and_refuses_other_data() {
    let (_node, shell) = start().await;
    let first = shell.pipe("1\n2\n", "append s --create --request-key k").await.exits(0);
    shell.output("append s 3").await;
    shell.pipe("1\n2\n", "append s --request-key k").await.exits(0).says("used before").prints(first.text());
    shell.run("append s 9 --request-key k").await.exits(5).says("the key was used for another append");
    shell.run("append s 9 --request-key k --key k").await.exits(2);
    shell.run("read s").await.prints("1\n2\n3\n");
}

#[tokio::test]
async fn a_trim_or_a_snapshot_removes_what_came_before() {
    let (_node, shell) = start().await;
    let first = shell.output("append s 1 --create").await;
    let second = shell.output("append s 2").await;
    shell.run("trim s").await.exits(2).says("--before");
    shell.run(&format!("trim s --before now --if-match {first}")).await.exits(6);
    assert_eq!(shell.output(&format!("trim s --before {first}")).await, first);
    shell.run(&format!("append s 9 --trim-before now --if-match {first}")).await.exits(6);
    shell.run("read s").await.prints("2\n");

    shell.pipe("3\n4\n", &format!("append s --trim-before now --if-match {second}")).await.exits(0);
    shell.run("read s").await.prints("3\n4\n");
    shell.run(&format!("read s --offset {first}")).await.exits(7).says(&second);
    shell.output("trim s --before now").await;
    shell.run("read s").await.exits(0).prints("");
}
