//! SIGTERM.

use tailwater_conformance::{Database, Node, TEXT, eventually};
use tokio::net::TcpStream;

use crate::support::{Http, Watched, lock_head, over_each_http, unfinished};

over_each_http!(it_finishes_appends_ends_live_reads_and_exits);

#[tokio::test]
async fn during_the_delay_it_is_unready_and_still_serves() {
    let mut server = Node::builder().flag("--drain-delay", "1h").start().await;
    let stream = server.create("log", TEXT).await;
    let mut sse = stream.sse("-1").await;
    server.terminate();
    eventually("it is unready", async || server.get("/readyz").await.status == 503).await;

    server.get("/healthz").await.expect(200);
    stream.post("x").await.expect(204).expect_header("connection", "close");
    stream.append("y").await;
    assert!(sse.next_data().await.0.data.starts_with('x'));

    server.terminate();
    assert_eq!(server.wait().await.code(), Some(1));
}

async fn it_finishes_appends_ends_live_reads_and_exits(http: Http) {
    let database = Database::fresh().await;
    let config = "long_poll_timeout = '1h'\nsse_max_age = '0s'\ndatabase_wait = '1h'";
    let node = Node::builder().database(&database).config(config).flag("--drain-delay", "100ms");
    let mut server = Watched::start(node).await;
    let client = http.client(&server);
    let (written, quiet) = (client.create("written", TEXT).await, client.create("quiet", TEXT).await);
    let tail = quiet.append("old").await;

    let sse = quiet.sse("-1").await;
    let poll = tokio::spawn(quiet.long_poll(&tail).into_future());
    let lock = lock_head(&database, "written").await;
    let queued = tokio::spawn(written.post("queued ").into_future());
    let (body, rest) = unfinished("half ");
    let arriving = tokio::spawn(written.post(body).into_future());
    server.until("live_readers", 2).await;
    server.until("bytes_in_flight", "queued half ".len()).await;

    server.terminate();
    let last = sse.rest().await.pop().unwrap();
    assert!(last.name == "control" && last.offset() == tail, "{last:?}");
    assert_eq!(poll.await.unwrap().expect(204).offset(), tail);
    eventually("it stops listening", async || TcpStream::connect(server.address()).await.is_err()).await;

    drop(lock);
    queued.await.unwrap().expect(204);
    rest.send("sent").unwrap();
    arriving.await.unwrap().expect(204);
    assert!(server.node.wait().await.success());
    server.node.restart().await;
    assert_eq!(written.via(&server).text().await, "queued half sent");
}

#[tokio::test]
async fn a_client_that_never_finishes_cannot_keep_it_running() {
    let mut server =
        Watched::start(Node::builder().config("database_wait = '1s'\n[limits]\nbody_timeout = '1h'")).await;
    let (body, _rest) = unfinished("x");
    let append = tokio::spawn(server.stream("log", TEXT).post(body).try_send());
    server.until("bytes_in_flight", 1).await;
    server.node.stop().await;
    assert!(append.await.unwrap().is_err());
}
