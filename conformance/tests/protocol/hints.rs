//! Notifications between nodes are only hints: without them, live readers still get everything.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tailwater_conformance::{Database, Deployment, Node, Setup, Stream, TEXT, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use url::Url;

/// No reader may be rescued by asking again.
const NO_RECONNECTS: &str = "long_poll_timeout = \"5m\"\nsse_max_age = \"0s\"";
const LISTENERS: &str =
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tailwater-listener'";

/// Appends, and then closes, with `disturb` before each step.
async fn expect_delivery(writer: &Stream, reader: &Stream, disturb: impl AsyncFn()) {
    let mut sse = reader.sse("-1").await;
    let mut offset = sse.expect("control").await.offset();
    for text in ["one", "two"] {
        let poll = tokio::spawn(reader.long_poll(&offset).into_future());
        disturb().await;
        offset = writer.append(text).await;
        assert_eq!(sse.next_data().await.0.data, text);
        assert_eq!(poll.await.unwrap().expect(200).text(), text);
    }
    disturb().await;
    writer.close().await;
    assert!(sse.expect("control").await.says("streamClosed"));
}

#[tokio::test]
async fn readers_outlive_the_listeners_connection() {
    let server = Deployment::with_config(Setup::Cluster, NO_RECONNECTS).await;
    let database = server.database.as_ref().unwrap();
    let writer = server.node(0).create("log", TEXT).await;

    expect_delivery(&writer, &writer.via(server.node(1)), async || {
        let listening = format!("SELECT count(*) {LISTENERS}");
        eventually("both nodes listen", async || database.count(&listening).await >= 2).await;
        assert!(
            database.count(&format!("SELECT count(pg_terminate_backend(pid, 5000)) {LISTENERS}")).await > 0
        );
    })
    .await;
}

#[tokio::test]
async fn readers_need_no_hint_at_all() {
    let database = Database::fresh().await;
    let (deaf_url, lost) = lose_notifications(&database).await;
    let sender = Node::builder().database(&database).start().await;
    let deaf = Node::builder().flag("--database-url", deaf_url).config(NO_RECONNECTS).start().await;

    let writer = sender.create("log", TEXT).await;
    expect_delivery(&writer, &writer.via(&deaf), async || ()).await;
    assert!(lost.load(Ordering::Relaxed) > 0, "no hint was sent, so none was lost");
}

/// A way to the database that drops every notification, and the count of those dropped.
async fn lose_notifications(database: &Database) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut url = Url::parse(database.url()).unwrap();
    let postgres_port = url.port().unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    url.set_query(Some("sslmode=disable"));

    let lost = Arc::new(AtomicUsize::new(0));
    let counter = lost.clone();
    tokio::spawn(async move {
        while let Ok((node, _)) = listener.accept().await {
            tokio::spawn(relay(node, postgres_port, counter.clone()));
        }
    });
    (url.into(), lost)
}

async fn relay(mut node: TcpStream, postgres_port: u16, lost: Arc<AtomicUsize>) -> io::Result<()> {
    const NOTIFICATION: u8 = b'A';
    let mut postgres = TcpStream::connect(("127.0.0.1", postgres_port)).await?;
    node.set_nodelay(true)?;
    postgres.set_nodelay(true)?;
    let ((mut from_node, mut to_node), (mut from_postgres, mut to_postgres)) =
        (node.split(), postgres.split());
    let replies = async {
        loop {
            // A message is a type, a length that counts itself, and a body.
            let (kind, length) = (from_postgres.read_u8().await?, from_postgres.read_u32().await?);
            let mut body = vec![0; length as usize - 4];
            from_postgres.read_exact(&mut body).await?;
            if kind == NOTIFICATION {
                lost.fetch_add(1, Ordering::Relaxed);
            } else {
                to_node.write_all(&[&[kind], &length.to_be_bytes()[..], &body].concat()).await?;
            }
        }
    };
    tokio::select! {
        result = tokio::io::copy(&mut from_node, &mut to_postgres) => result.map(drop),
        result = replies => result,
    }
}
