//! While the synchronous standby is away, nothing is acknowledged that a failover would lose.

use std::process::Stdio;

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};
use tailwater_conformance::{
    Database, JSON, Node, Postgres, Reply, Request, Stream, Switch, TEXT, eventually, eventually_some,
    tailwater, within,
};
use tokio::io::AsyncWriteExt;

use crate::until_ready;

const SUBSCRIPTION: &str = "/v1/stream/__ds/subscriptions/jobs";
const WAITING: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

struct Replicated {
    nodes: Vec<Node>,
    address: Switch,
    database: Database,
    primary: Postgres,
    standby: Postgres,
}

impl Replicated {
    async fn start() -> Self {
        let (primary, standby) = Postgres::with_standby().await;
        let (database, address) = (primary.database().await, Switch::start(primary.address()).await);
        let node = Node::builder().database(&database.at(address.address())).config("database_wait = '1s'");
        let nodes = join_all([node.clone().start(), node.start()]).await;
        Self { nodes, address, database, primary, standby }
    }

    /// A restart shows the commits that were waiting, though the standby does not have them.
    async fn restart_primary(&mut self) {
        self.primary.crash().await;
        self.primary.restart().await;
        join_all(self.nodes.iter().map(|node| until_ready(node))).await;
    }

    async fn fail_over(&mut self) {
        self.primary.crash().await;
        self.standby.restart().await;
        self.standby.promote().await;
        self.address.lead_to(self.standby.address());
        join_all(self.nodes.iter().map(|node| until_ready(node))).await;
    }

    /// Sends a write without the standby, and repeats it on both nodes, before and after the primary restarts.
    /// Returns the answer that comes once the standby is back, and then fails over.
    async fn repeat(&mut self, write: impl Fn(&Node) -> Request) -> Reply {
        self.standby.stop().await;
        unacknowledged(write(&self.nodes[0]).await);
        assert!(self.database.count(WAITING).await > 0, "the write never reached its commit");
        for _ in 0..2 {
            for node in &self.nodes {
                unacknowledged(write(node).await);
            }
            self.restart_primary().await;
        }
        self.standby.restart().await;
        let answered = async || Some(write(&self.nodes[1]).await).filter(|reply| reply.status < 500);
        let reply = eventually_some("the write is answered", answered).await;
        self.standby.stop().await;
        self.fail_over().await;
        reply
    }

    fn stream(&self) -> Stream {
        self.nodes[0].stream("log", TEXT)
    }
}

#[track_caller]
fn unacknowledged(reply: Reply) {
    assert!(matches!(reply.status, 503 | 504), "answered without the standby: {reply:?}");
}

#[tokio::test]
async fn a_commit_that_waits_is_not_shown_and_not_acknowledged() {
    let mut server = Replicated::start().await;
    let stream = server.nodes[0].create("log", TEXT).await;
    stream.post("safe ").producer("p", 0, 0).await.expect(200);
    server.standby.stop().await;
    stream.post("unsafe").producer("p", 0, 1).await.expect_error(504, "OUTCOME_UNKNOWN");
    // For as long as it takes a node to end the transaction of one that has frozen.
    eventually("the log names the cause", async || {
        for node in &server.nodes {
            unacknowledged(stream.via(node).post("unsafe").producer("p", 0, 1).await);
            assert_eq!(stream.via(node).text().await, "safe ");
        }
        server.nodes.iter().all(|node| node.logs().contains("waiting for a synchronous standby"))
    })
    .await;

    server.fail_over().await;
    stream.post("again").producer("p", 0, 1).await.expect(200);
    assert_eq!(stream.text().await, "safe again");
}

#[tokio::test]
async fn a_live_reader_is_told_when_a_failover_loses_what_it_has_read() {
    let mut server = Replicated::start().await;
    let stream = server.nodes[0].create("log", TEXT).await;
    stream.append("safe ").await;
    server.standby.stop().await;
    server.database.execute("ALTER SYSTEM SET synchronous_commit = local").await;
    server.database.execute("SELECT pg_reload_conf()").await;
    let is_local = "SELECT count(*) WHERE current_setting('synchronous_commit') = 'local'";
    eventually("commits no longer wait", async || server.database.count(is_local).await == 1).await;
    stream.append("lost").await;
    let mut sse = stream.via(&server.nodes[1]).sse("-1").await;
    assert_eq!(sse.next_data().await.0.data, "safe lost");

    server.fail_over().await;
    assert_eq!(sse.expect("error").await.json()["code"], "STALE_OFFSET");
}

#[tokio::test]
async fn a_commit_whose_wait_is_cancelled_is_not_acknowledged() {
    let (primary, mut standby) = Postgres::with_standby().await;
    let database = primary.database().await;
    let node = Node::builder().database(&database).config("database_wait = '4s'").start().await;
    let stream = node.create("wakes", JSON).await;
    standby.stop().await;
    let cancel = "SELECT count(pg_cancel_backend(pid)) FROM pg_stat_activity
                  WHERE wait_event = 'SyncRep' AND query_start < now() - interval '1 second'";
    let mut cancelled = 0;
    let cancelling = eventually("the writes are answered", async || {
        cancelled += database.count(cancel).await;
        false
    });
    tokio::select! {
        replies = join_all([stream.post("1"), subscribe(&node)].map(IntoFuture::into_future)) => {
            replies.into_iter().for_each(unacknowledged);
        }
        () = cancelling => {}
    }
    assert!(cancelled >= 2);
}

#[tokio::test]
async fn retries_do_not_use_up_the_connections() {
    let mut server = Replicated::start().await;
    let streams = join_all((0..6).map(async |n| server.nodes[0].create(&format!("s{n}"), TEXT).await)).await;
    server.standby.stop().await;
    for stream in streams {
        unacknowledged(stream.post("x").await);
    }
    assert_eq!(server.database.count(WAITING).await, 1);
}

#[tokio::test]
async fn a_duplicate_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.stream().put().await.expect(201);
    server.repeat(|node| node.stream("log", TEXT).post("x").producer("p", 0, 0)).await.expect(204);
    assert_eq!(server.stream().text().await, "x");
}

#[tokio::test]
async fn a_repeated_create_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.repeat(|node| node.stream("log", TEXT).put().body("x")).await.expect(200);
    assert_eq!(server.stream().text().await, "x");
}

#[tokio::test]
async fn a_repeated_close_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.stream().put().await.expect(201);
    server.repeat(|node| node.stream("log", TEXT).post("").header("stream-closed", true)).await.expect(204);
    server.stream().head().await.expect_header("stream-closed", "true");
}

#[tokio::test]
async fn a_repeated_delete_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.stream().put().await.expect(201);
    server.repeat(|node| node.stream("log", TEXT).delete()).await.expect(404);
    server.stream().head().await.expect(404);
}

#[tokio::test]
async fn a_repeated_delete_by_id_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    let created = server.stream().put().await.expect(201);
    let delete = |node: &Node| {
        node.stream("log", TEXT).delete().header("stream-if-id", created.header("stream-id").unwrap())
    };
    server.repeat(delete).await.expect(404);
    server.stream().head().await.expect(404);
}

fn subscribe(node: &Node) -> Request {
    let definition =
        json!({ "type": "pull-wake", "pattern": "jobs/*", "wake_stream": "wakes", "lease_ttl_ms": 600_000 });
    node.request(Method::PUT, SUBSCRIPTION).body(definition.to_string())
}

#[tokio::test]
async fn a_repeated_subscription_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.nodes[0].create("wakes", JSON).await;
    server.repeat(subscribe).await.expect(200);
    server.nodes[0].get(SUBSCRIPTION).await.expect(200);
}

#[tokio::test]
async fn a_repeated_unsubscription_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    server.nodes[0].create("wakes", JSON).await;
    subscribe(&server.nodes[0]).await.expect(201);
    server.repeat(|node| node.request(Method::DELETE, SUBSCRIPTION)).await.expect(204);
    server.nodes[0].get(SUBSCRIPTION).await.expect(404);
}

#[tokio::test]
async fn a_repeated_ack_waits_for_the_standby() {
    let mut server = Replicated::start().await;
    let post = |node: &Node, action: &str, body: &Value| {
        node.request(Method::POST, &format!("{SUBSCRIPTION}/{action}")).body(body.to_string())
    };
    let node = &server.nodes[0];
    let wakes = node.create("wakes", JSON).await;
    subscribe(node).await.expect(201);
    let tail = node.create("jobs/a", JSON).await.append("1").await;
    eventually("a wake is sent", async || !wakes.messages().await.is_empty()).await;
    let mut wake = post(node, "claim", &json!({ "worker": "w" })).await.expect(200).json();
    wake["acks"] = json!([{ "stream": "jobs/a", "offset": tail }]);
    let token = format!("Bearer {}", wake["token"].as_str().unwrap());

    server.repeat(|node| post(node, "ack", &wake).header("authorization", &token)).await.expect(200);
    let state = server.nodes[0].get(SUBSCRIPTION).await.expect(200).json();
    assert_eq!(state["streams"][0]["acked_offset"], tail);
}

#[tokio::test]
async fn tailwater_append_ends_well_only_once_the_message_is_safe() {
    let mut server = Replicated::start().await;
    server.stream().put().await.expect(201);
    server.standby.stop().await;
    let mut append = tokio::process::Command::from(tailwater());
    append.args(["append", &server.stream().url()]).env("no_proxy", "127.0.0.1").kill_on_drop(true);
    let mut append =
        append.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    append.stdin.take().unwrap().write_all(b"order\n").await.unwrap();
    let retried = async || server.nodes[0].logs().contains("waiting for a synchronous standby");
    eventually("the append has been waiting", retried).await;
    assert_eq!(append.try_wait().unwrap(), None);

    server.fail_over().await;
    assert!(within("the command ends", append.wait()).await.unwrap().success());
    assert_eq!(server.stream().text().await, "order\n");
}
