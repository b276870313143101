//! Close reasons, idle closes, and the producer that hears of them.

use std::time::Duration;

use futures_util::TryStreamExt;
use tailwater_conformance::{Deployment, Node, Setup, on_each_setup, output_of, tailwater, within};
use tailwater_producer::{Client, ErrorKind, Outcome, Producer, StreamHandle};

use crate::servers::{MODES, Server, client, number, numbers, on_both_servers, on_two_nodes};

on_each_setup!(
    a_reason_reaches_readers_and_writers,
    an_idle_stream_is_closed_and_its_producer_told,
    an_idle_producer_hears_of_a_close_and_a_rival,
);
on_both_servers!(a_producer_that_ends_by_itself_says_how);

async fn writing(stream: &StreamHandle) -> Producer {
    let producer = stream.producer("p").build().unwrap();
    producer.append(number(1)).await.unwrap().await.unwrap();
    producer
}

async fn a_reason_reaches_readers_and_writers(setup: Setup) {
    let server = Deployment::start(setup).await;
    let text = "arrêté by the user";
    let reason = Some(text);
    for way in ["stream", "append", "producer", "create"] {
        let [near, far] = on_two_nodes(&server, way);
        let mut readers = MODES.map(|mode| far.read().mode(mode).json::<u32>());
        if way != "create" {
            near.create().await.unwrap();
            for live in &mut readers[1..] {
                assert_eq!(live.next_batch().await.unwrap().unwrap().close_reason, None);
            }
        }
        match way {
            "stream" => assert_eq!(near.close_with_reason(text).await.unwrap().reason.as_deref(), reason),
            "append" => drop(near.append(number(1)).and_close_with_reason(text).await.unwrap()),
            "producer" => drop(writing(&near).await.close_stream_with_reason(None, text).await.unwrap()),
            _ => assert_eq!(
                near.create().closed_with_reason(text).await.unwrap().close_reason.as_deref(),
                reason
            ),
        }
        for reader in readers {
            let batches: Vec<_> = within("the read ends", reader.try_collect()).await.unwrap();
            assert_eq!(batches.last().unwrap().close_reason.as_deref(), reason, "{way}");
        }
        assert_eq!(far.head().await.unwrap().close_reason.as_deref(), reason);
        assert_eq!(far.close_with_reason("too late").await.unwrap().reason.as_deref(), reason);
        let refusal = far.append(number(2)).await.unwrap_err();
        assert_eq!((refusal.kind(), refusal.close_reason()), (ErrorKind::StreamClosed, reason));

        let late = far.producer("late").build().unwrap();
        assert_eq!(late.append(number(2)).await.unwrap().await.unwrap_err().close_reason(), reason);
        assert_eq!(late.stopped().await.close_reason(), reason);
        let listed = client(server.url()).list().prefix(way).page().await.unwrap();
        assert_eq!(listed.streams[0].close_reason.as_deref(), reason);
    }
}

async fn an_idle_stream_is_closed_and_its_producer_told(setup: Setup) {
    let server = Deployment::start(setup).await;
    let ([near, far], idle) = (on_two_nodes(&server, "s"), Duration::from_secs(1));
    let producer = near.producer("p").or_create(near.create().idle_close(idle)).build().unwrap();
    producer.append(number(1)).await.unwrap().await.unwrap();
    let cause = within("the stream is closed", producer.stopped()).await;
    assert_eq!((cause.kind(), cause.close_reason()), (ErrorKind::StreamClosed, Some("idle")));
    assert_eq!((far.head().await.unwrap().idle_close, numbers(&far).await), (Some(idle), vec![1]));
    assert_eq!(client(server.url()).list().page().await.unwrap().streams[0].idle_close, Some(idle));
}

async fn an_idle_producer_hears_of_a_close_and_a_rival(setup: Setup) {
    let server = Deployment::start(setup).await;
    for kind in [ErrorKind::StreamClosed, ErrorKind::Fenced] {
        let [near, far] = on_two_nodes(&server, &format!("{kind:?}"));
        near.create().await.unwrap();
        let producer = writing(&near).await;
        let interfere = async {
            match kind {
                ErrorKind::StreamClosed => drop(far.close_with_reason("stop").await.unwrap()),
                _ => drop(writing(&far).await),
            }
        };
        let (cause, ()) = tokio::join!(within("the producer stops", producer.stopped()), interfere);
        assert_eq!(cause.kind(), kind);
        let refusal = producer.try_append(number(2)).unwrap_err();
        assert_eq!((refusal.kind(), refusal.outcome()), (kind, Outcome::NotStored));
        // All that it took is stored, and a stream that somebody else has closed counts as closed.
        producer.flush().await.unwrap();
        assert_eq!(producer.close_stream(None).await.is_ok(), kind == ErrorKind::StreamClosed);
    }
}

async fn a_producer_that_ends_by_itself_says_how(server: &Server) {
    let stream = server.create("s").await;
    let producer = writing(&stream).await;
    assert_eq!(tokio::join!(producer.stopped(), producer.close()).0.kind(), ErrorKind::ProducerClosed);
    let producer = writing(&stream).await;
    let (cause, closed) = tokio::join!(producer.stopped(), producer.close_stream(Some(number(2))));
    assert_eq!((cause.kind(), closed.is_ok()), (ErrorKind::StreamClosed, true));
}

#[tokio::test]
async fn a_token_that_may_only_close_stops_a_producer_that_may_only_append() {
    let secret = "a secret that is long enough to sign tokens with";
    let node = Node::builder().env("TAILWATER_JWT_SECRET", secret).start().await;
    let allowed = async |permission: &str| {
        let mut command = tailwater();
        command.args(["token", "--stream", "s", "--allow", permission]).env("TAILWATER_JWT_SECRET", secret);
        let client = Client::builder(node.url()).bearer_token(output_of(command).await.trim());
        client.build().unwrap().stream("s").unwrap()
    };
    allowed("create").await.create().await.unwrap();
    let producer = writing(&allowed("append").await).await;
    allowed("close").await.close_with_reason("stop").await.unwrap();
    assert_eq!(within("the producer stops", producer.stopped()).await.close_reason(), Some("stop"));
}
