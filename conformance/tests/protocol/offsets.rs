//! An offset never comes to mean other data.

use tailwater_conformance::{Deployment, JSON, Setup, Stream, TEXT, on_each_setup};

on_each_setup!(
    an_offset_of_a_deleted_stream_is_stale,
    an_offset_past_the_tail_or_inside_a_message_is_refused,
    an_acknowledged_offset_is_good_on_every_node_at_once,
);

async fn expect_refused_in_every_mode(stream: &Stream, offset: &str, status: u16, code: &str) {
    for live in ["", "&live=long-poll", "&live=sse"] {
        stream.get(&format!("offset={offset}{live}")).await.expect_error(status, code);
    }
}

/// No client may do this: it is how a damaged offset would look.
fn moved(offset: &str, bytes: i64) -> String {
    let (position, rest) = offset.split_once('_').unwrap();
    format!("{:016}_{rest}", position.parse::<i64>().unwrap() + bytes)
}

async fn an_offset_of_a_deleted_stream_is_stale(setup: Setup) {
    let server = Deployment::start(setup).await;
    let writer = server.node(0).create("log", TEXT).await;
    let reader = writer.via(server.node(1));
    let offset = writer.append("old").await;
    let etag = reader.get("offset=-1").await.header("etag").unwrap().to_owned();
    reader.get("offset=-1").header("if-none-match", &etag).await.expect(304);

    writer.delete().await.expect(204);
    writer.put().body("new").await.expect(201);
    assert_eq!(reader.get("offset=-1").header("if-none-match", &etag).await.expect(200).text(), "new");

    writer.append(" and longer").await;
    expect_refused_in_every_mode(&reader, &offset, 410, "STALE_OFFSET").await;
}

async fn an_offset_past_the_tail_or_inside_a_message_is_refused(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("log", JSON).await;
    let first = stream.append(r#"{"text":"a,b"}"#).await;
    let tail = stream.append("[10,20]").await;

    // Three and four bytes before its end lie on either side of the comma inside the message.
    let inside = [-1, -3, -4, -5, 1].map(|bytes| moved(&first, bytes));
    for offset in inside.iter().chain([&moved(&tail, 1), &moved(&tail, 1 << 40)]) {
        expect_refused_in_every_mode(&stream, offset, 400, "INVALID_OFFSET").await;
    }
    assert_eq!(stream.get(&format!("offset={first}")).await.text(), "[10,20]");
}

async fn an_acknowledged_offset_is_good_on_every_node_at_once(setup: Setup) {
    let server = Deployment::start(setup).await;
    let writer = server.node(0).create("log", TEXT).await;
    let reader = writer.via(server.node(1));
    // A live reader gives the other node a view of the stream that can fall behind.
    let _watching = reader.sse("now").await;

    let mut previous = writer.tail().await;
    for n in 0..100 {
        let tail = writer.append(n.to_string()).await;
        match n % 4 {
            0 => assert_eq!(reader.tail().await, tail),
            1 => assert_eq!(reader.get(&format!("offset={previous}")).await.text(), n.to_string()),
            2 => assert_eq!(reader.sse(&tail).await.expect("control").await.offset(), tail),
            _ => assert_eq!(reader.sse("now").await.expect("control").await.offset(), tail),
        }
        previous = tail;
    }
}
