//! The library and the command line, over data of every age.

use serde::Deserialize;
use serde_json::json;
use tailwater_conformance::{JSON, Node, Setup, output_of, tailwater, within};
use tailwater_producer::{Client, ErrorKind, Message};

use crate::kit::{Age, Server};
use crate::samples::{MESSAGES, samples};

on_sqlite_and_cluster!(
    the_library_passes_wrong_messages_and_hears_of_a_close,
    state_of_every_age_is_compacted
);

/// Fits one message in four.
#[derive(Deserialize)]
#[serde(tag = "name", rename_all = "lowercase")]
enum Wanted {
    Approval { number: usize },
}

async fn the_library_passes_wrong_messages_and_hears_of_a_close(setup: Setup) {
    let (server, samples) = samples(setup).await;
    for sample in &samples {
        let [near, far] = [0, 1].map(|node| {
            Client::builder(server.node(node).url()).build().unwrap().stream(sample.name).unwrap()
        });
        let (mut reader, mut results) = (far.read().json_results::<Wanted>(), Vec::new());
        while let Some(batch) = reader.next_batch().await.unwrap() {
            results
                .extend(batch.data.into_iter().map(|it| it.map(|Wanted::Approval { number }| number).ok()));
        }
        assert_eq!(results, Vec::from_iter((0..MESSAGES).map(|number| (number % 4 == 1).then_some(number))));

        let producer = near.producer("model").build().unwrap();
        producer.append(Message::json(&1).unwrap()).await.unwrap().await.unwrap();
        far.close_with_reason("stop").await.unwrap();
        let cause = within("the producer stops", producer.stopped()).await;
        assert_eq!((cause.kind(), cause.close_reason()), (ErrorKind::StreamClosed, Some("stop")));
    }
}

async fn state_of_every_age_is_compacted(setup: Setup) {
    let insert = |key: &str, value: &str| json!({ "type": "t", "key": key, "value": value, "headers": { "operation": "insert" } });
    let mut server = Server::with(setup, Age::Archived, Node::builder()).await;
    server.create("state", JSON).await;
    for (age, name) in [(Age::Archived, "archived"), (Age::Packed, "packed"), (Age::Rows, "rows")] {
        server.age_to(age).await;
        server
            .stream("state", JSON)
            .append(json!([insert(name, "once"), insert("each", name)]).to_string())
            .await;
        server.age_to(age).await;
    }
    server.assert_ages("state", &Age::ALL).await;

    let mut compact = tailwater();
    compact.args(["compact", &server.node(1).stream("state", JSON).url()]);
    output_of(compact).await;
    let kept = [
        insert("archived", "once"),
        insert("packed", "once"),
        insert("rows", "once"),
        insert("each", "rows"),
    ];
    assert_eq!(server.stream("state", JSON).messages().await, kept);
}
