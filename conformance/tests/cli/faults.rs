//! `append` and `tail` while the server dies, answers are lost, and the user interrupts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::Signal;
use tailwater_conformance::{JSON, Node, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::shell::{Running, Shell, numbers, start, start_with};

/// An `append` whose first line is stored, and whose input is still open.
pub async fn appending(node: &Node, shell: &Shell, line: &str) -> Running {
    let stream = node.create("s", JSON).await;
    let mut append = shell.spawn(line);
    append.write("1\n").await;
    eventually("the first line is stored", async || stream.messages().await.len() == 1).await;
    append
}

#[tokio::test]
async fn append_and_tail_outlast_a_server_that_is_killed() {
    let (mut node, shell) = start().await;
    let mut append = appending(&node, &shell, "append s --close").await;
    let mut tail = shell.spawn("tail s");
    assert_eq!(tail.line().await, "1");

    for round in 0..3 {
        append.write(numbers(round * 20_000 + 2..=round * 20_000 + 20_001)).await;
        node.kill().await;
        node.restart().await;
    }
    append.finish().await.exits(0).says("stored 60001 messages");
    assert!(tail.wait().await.exits(0).says_nothing().text() == numbers(2..=60_001));
}

#[tokio::test]
async fn lines_without_an_answer_are_reported_as_unknown() {
    let (node, shell) = start().await;
    let mut append = appending(&node, &shell, "append s --retry-for 3s").await;
    node.freeze();
    append.write("2\n3\n").await;
    append.wait().await.exits(10).says("may be stored: lines ").says(" to 3\n").says("from line 4 on");
}

#[tokio::test]
async fn an_interrupt_keeps_what_was_read_and_leaves_the_stream_open() {
    for signal in [Signal::INT, Signal::TERM] {
        let (node, shell) = start().await;
        let mut append = appending(&node, &shell, "append s --close").await;
        // Half of a number is valid JSON too.
        append.write("23").await;
        append.signal(signal);
        append.wait().await.exits(130).says("stored: 1 message,").says("not stored: from line 2 on");
        shell.output("append s 2").await;
        shell.run("read s").await.prints("1\n2\n");
    }
}

#[tokio::test]
async fn a_second_interrupt_stops_the_wait() {
    let (node, _) = start().await;
    node.create("s", JSON).await;
    let (relay, shell) = Relay::start(&node, usize::MAX).await;
    let mut append = shell.spawn("append s");
    append.write("1\n2\n").await;
    eventually("an answer is lost", async || relay.lost.load(Relaxed) > 0).await;

    append.signal(Signal::INT);
    assert!(append.warning().await.contains("Interrupt again"));
    append.signal(Signal::INT);
    append.wait().await.exits(10).says("may be stored: lines 1 to 2");
}

#[tokio::test]
async fn an_argument_that_is_interrupted_on_its_way_is_unknown() {
    let (node, _) = start().await;
    node.create("s", JSON).await;
    let (relay, shell) = Relay::start(&node, usize::MAX).await;
    let append = shell.spawn("append s 1");
    eventually("an answer is lost", async || relay.lost.load(Relaxed) > 0).await;
    append.signal(Signal::TERM);
    append.wait().await.exits(10).says("may have taken effect");
}

#[tokio::test]
async fn a_lost_answer_does_not_store_an_argument_twice() {
    let (node, direct) = start().await;
    let mut offset = direct.output("create s").await;
    for (flags, words) in
        [("--if-match OFFSET", "stored 1"), ("--key k", "lost answer"), ("--close", "stored 1")]
    {
        let (relay, shell) = Relay::start(&node, 1).await;
        let line = format!("append s 7 {}", flags.replace("OFFSET", &offset));
        offset = shell.run(&line).await.exits(0).says(words).text().trim_end().to_owned();
        assert_eq!(relay.lost.load(Relaxed), 1);
    }
    direct.run("read s").await.prints("7\n7\n7\n");
}

/// Passes requests on, and cuts the connection in place of the first few answers to a POST.
struct Relay {
    lost: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    async fn start(node: &Node, answers_to_lose: usize) -> (Self, Shell) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shell = Shell::new(&format!("http://{}", listener.local_addr().unwrap()));
        let (server, lost) = (node.address(), Arc::new(AtomicUsize::new(0)));
        let counter = lost.clone();
        let task = tokio::spawn(async move {
            loop {
                let (near, _) = listener.accept().await.unwrap();
                let far = TcpStream::connect(server).await.unwrap();
                tokio::spawn(relay(near, far, counter.clone(), answers_to_lose));
            }
        });
        (Self { lost, _task: AbortOnDropHandle::new(task) }, shell)
    }
}

async fn relay(mut near: TcpStream, mut far: TcpStream, lost: Arc<AtomicUsize>, answers_to_lose: usize) {
    let (mut request, mut answer, mut is_post) = ([0; 4096], [0; 4096], false);
    loop {
        tokio::select! {
            read = near.read(&mut request) => {
                let Ok(length @ 1..) = read else { return };
                is_post |= request.starts_with(b"POST");
                let _ = far.write_all(&request[..length]).await;
            }
            read = far.read(&mut answer) => {
                let Ok(length @ 1..) = read else { return };
                if is_post && lost.load(Relaxed) < answers_to_lose {
                    lost.fetch_add(1, Relaxed);
                    return;
                }
                let _ = near.write_all(&answer[..length]).await;
            }
        }
    }
}

#[tokio::test]
async fn a_forgotten_producer_goes_on_where_that_is_safe_and_otherwise_names_the_expiry() {
    enum Meanwhile {
        Nothing,
        AnotherWrites,
        Recreated,
    }
    use Meanwhile::*;
    let cases = [
        ("append s", Nothing, Some("[1,2]")),
        ("append s --producer-id shared", Nothing, Some("[1,2]")),
        ("append s", AnotherWrites, Some("[1,0,2]")),
        // The other writer may have had the same id, and so have fenced this one.
        ("append s --producer-id shared", AnotherWrites, None),
        ("append s", Recreated, None),
    ];
    let runs = cases.map(async |(line, meanwhile, expected)| {
        let (node, shell) = start_with("streams.rules = [{ glob = '**', producer_max_age = '1s' }]").await;
        let mut append = appending(&node, &shell, line).await;
        // Streams are swept in order, so this producer is forgotten no sooner than the command's.
        let (stream, later) = (node.stream("s", JSON), node.create("z", JSON).await);
        later.post("1").producer("p", 0, 0).await.expect(200);
        let is_forgotten =
            async || later.post("1").producer("p", 0, 99).await.header("producer-max-age") == Some("1");
        eventually("the producers are forgotten", is_forgotten).await;
        match meanwhile {
            Nothing => {}
            AnotherWrites => drop(stream.append("0").await),
            Recreated => drop((stream.delete().await.expect(204), stream.put().await.expect(201))),
        }
        append.write("2\n").await;
        let ended = append.finish().await;
        if let Some(expected) = expected {
            ended.exits(0);
            assert_eq!(stream.get("").await.text(), expected);
        } else {
            ended.exits(1).says("producer_max_age").says("not stored: from line 2 on");
            assert!(!stream.get("").await.text().contains('2'));
        }
    });
    futures_util::future::join_all(runs).await;
}
