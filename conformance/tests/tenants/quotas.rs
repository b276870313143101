//! Quotas on streams and on bytes.

use tailwater_conformance::{
    Deployment, Node, Setup, TEXT, eventually, javascript, on_each_setup, on_each_store, output_of,
};
use tailwater_producer::{Client, ErrorKind, Message, Outcome};

use crate::kit::{fork, stream_with, trim, usage};

on_each_store!(
    writes_that_arrive_together_do_not_each_get_all_the_room,
    a_tenant_at_its_streams_can_do_all_but_create,
    a_tenant_at_its_bytes_can_do_all_but_add
);
on_each_setup!(a_refusal_rests_on_what_is_stored_and_other_nodes_soon_refuse_too);

const QUOTAS: &str = "quotas = [
    { each = 'u/vip', max_streams = 3 },
    { each = 'u/*', max_streams = 2, max_bytes = 10 },
    { each = 'u/*/scratch', max_bytes = 3 },
]";

async fn a_tenant_at_its_streams_can_do_all_but_create(setup: Setup) {
    let server = Deployment::with_config(setup, QUOTAS).await;
    let (own, third) = (stream_with(&server, "u/4", "").await, server.stream("u/4/b", TEXT));
    let created = server.stream("u/4/a", TEXT);
    created.post("1").header("stream-create", true).await.expect(204);
    let refused = third.put().await.expect_error(402, "QUOTA_EXCEEDED");
    assert!(refused.error().1.starts_with(r#""u/4" has 2 streams, and its quota is 2"#), "{refused:?}");
    third.post("1").header("stream-create", true).await.expect(402);
    third.put().header("stream-forked-from", own.path()).await.expect(402);

    own.put().await.expect(200);
    created.post("2").header("stream-create", true).await.expect(204);
    for path in ["u/4-b", "u/42/a", "u/vip/a", "u/vip/b", "u/vip/c", "elsewhere"] {
        stream_with(&server, path, "").await;
    }
    own.delete().await.expect(204);
    third.put().await.expect(201);
}

async fn a_tenant_at_its_bytes_can_do_all_but_add(setup: Setup) {
    let server = Deployment::with_config(setup, QUOTAS).await;
    let (log, other) = (stream_with(&server, "u/4/log", "1234").await, server.stream("u/4/scratch/a", TEXT));
    let refused = other.put().body("1234").await.expect_error(402, "QUOTA_EXCEEDED");
    assert!(refused.error().1.contains(r#""u/4/scratch" past its quota of 3 B"#), "{refused:?}");
    log.post("567").producer("p", 0, 0).await.expect(200);
    log.post("890").header("idempotency-key", "k").await.expect(204);
    log.post("x").producer("p", 0, 1).await.expect_error(402, "QUOTA_EXCEEDED");
    other.post("x").header("stream-create", true).await.expect(402);
    other.head().await.expect(404);

    log.post("567").producer("p", 0, 0).await.expect(204);
    log.post("890").header("idempotency-key", "k").await.expect(204);
    assert_eq!(log.text().await, "1234567890");
    log.post("typing").header("stream-durability", "ephemeral").await.expect(204);
    // A snapshot that takes the place of more than itself.
    log.post("12345678").header("stream-trim-before", "now").await.expect(204);
    log.post("x").producer("p", 0, 1).await.expect(200);
    fork(&server, "u/4/copy", &log).await;
    // The fork keeps what this would trim.
    log.post("123").header("stream-trim-before", "now").await.expect(402);
    trim(&log, "now").await.expect(204);
    log.close().await;
    assert_eq!(usage(&server, "u/4/").await, (2, 9));
}

async fn writes_that_arrive_together_do_not_each_get_all_the_room(setup: Setup) {
    let server = Deployment::with_config(setup, QUOTAS).await;
    for (tenant, body, expected) in [("u/4", "123456", (1, 6)), ("u/5", "", (2, 0))] {
        let create =
            |number| server.stream(&format!("{tenant}/{number}"), TEXT).put().body(body).into_future();
        let replies = futures_util::future::join_all((0..50).map(create)).await;
        assert!(replies.iter().all(|reply| matches!(reply.status, 201 | 402)), "{replies:?}");
        assert_eq!(usage(&server, tenant).await, expected);
    }

    // Many to each of several streams fill the quota exactly: none passes it, and none is refused while there is room.
    let mut server = server;
    server.restart_with("quotas = [{ each = 'u/*', max_bytes = 100 }]").await;
    let paths = Vec::from_iter((0..4).map(|number| format!("u/6/{number}")));
    for path in &paths {
        server.create(path, TEXT).await;
    }
    let append = |path: &String| server.stream(path, TEXT).post("xx").into_future();
    let replies = futures_util::future::join_all(paths.iter().cycle().take(200).map(append)).await;
    let count = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!((count(204), count(402), usage(&server, "u/6").await), (50, 150, (4, 100)));
}

/// Gives up well before the minute after which a node counts a tenant without a reason.
async fn until_refused(stream: &tailwater_conformance::Stream) {
    let refused = eventually("the node refuses", async || stream.post("1").await.status == 402);
    tokio::time::timeout(std::time::Duration::from_secs(30), refused)
        .await
        .expect("the node has not counted again");
}

#[tokio::test]
async fn a_node_that_knew_a_tenant_to_have_room_hears_that_it_was_filled_from_sql() {
    let server =
        Deployment::with_config(Setup::Cluster, "quotas = [{ each = 'u/*', max_bytes = '1MB' }]").await;
    let mut streams = Vec::new();
    for (index, node) in server.nodes.iter().enumerate() {
        let hears = async || node.get("/metrics").await.text().contains("tailwater_listener_up 1");
        eventually("hints arrive", hears).await;
        streams.push(stream_with(node, &format!("u/4/{index}"), "1").await);
    }
    // One node moves the message, and must tell the other.
    server.execute("SELECT tailwater.publish_text('u/4/large', repeat('x', 1000000))").await;
    for stream in streams {
        until_refused(&stream).await;
    }
}

async fn a_refusal_rests_on_what_is_stored_and_other_nodes_soon_refuse_too(setup: Setup) {
    let server = Deployment::with_config(setup, "quotas = [{ each = 'u/*', max_bytes = '1MB' }]").await;
    let small = stream_with(server.node(0), "u/4/small", "1").await;
    let large = stream_with(server.node(1), "u/4/large", &"x".repeat(999_999)).await;
    until_refused(&small).await;
    large.delete().await.expect(204);
    small.append("1").await;
}

#[tokio::test]
async fn messages_from_sql_count_but_are_never_refused() {
    let server = Deployment::with_config(Setup::Postgres, QUOTAS).await;
    server
        .execute("SELECT tailwater.publish_text('u/4/' || n, '12345') FROM generate_series(1, 3) AS n")
        .await;
    eventually("they arrive", async || usage(&server, "u/4/").await == (3, 15)).await;
    server.stream("u/4/1", TEXT).post("x").await.expect(402);
}

#[tokio::test]
async fn producers_stop_at_a_quota_and_say_why() {
    let server = Node::builder().config(QUOTAS).start().await;
    let stream = stream_with(&server, "u/4/log", "1234567890").await;
    let mut stock = javascript("clients/over-quota.js");
    stock.arg(stream.url());
    assert_eq!(output_of(stock).await, "402\n");
    let handle = Client::new(server.url()).unwrap().stream("u/4/log").unwrap().content_type(TEXT);
    let producer = handle.producer("p").build().unwrap();
    let error = producer.append(Message::bytes("x")).await.unwrap().await.unwrap_err();
    assert_eq!((error.kind(), error.outcome()), (ErrorKind::QuotaExceeded, Outcome::NotStored));
    assert_eq!(stream.text().await, "1234567890");
}

#[tokio::test]
async fn a_quota_that_makes_no_sense_stops_the_node() {
    for (quota, cause) in [
        ("[[quotas]]\neach = 'u/**'\nmax_streams = 1", "line 1: a quota's each cannot have **"),
        ("[[quotas]]\neach = 'u/*'", "has no limit"),
        ("[[quotas]]\nmax_streams = 1", "each"),
        ("[[quotas]]\neach = 'u/*'\nmax_streams = 0", "line 3: max_streams"),
        ("[[quotas]]\neach = 'u/*'\nmax_bytes = 0", "more than zero"),
        ("[quotas]\neach = 'u/*'", "[[quotas]]"),
    ] {
        let refusal = Node::builder().config(quota).refusal().await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}
