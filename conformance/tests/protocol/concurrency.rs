//! Many writers, several nodes and `kill -9` lose nothing and repeat nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tailwater_conformance::{
    Deployment, JSON, Setup, Stream, TEXT, eventually, on_each_setup, on_each_store,
};

on_each_setup!(
    readers_agree_on_the_order_of_64_writers,
    of_racing_requests_exactly_one_wins,
    a_node_that_was_overtaken_refuses_what_the_other_would,
    a_producers_batch_is_recognised_by_a_node_that_has_appended_past_it
);
on_each_store!(every_acknowledged_append_survives_kill_9);

async fn follow_sse(stream: Stream) -> Vec<Value> {
    let events = stream.sse("-1").await.rest().await;
    let data = events.iter().filter(|event| event.name == "data");
    data.flat_map(|event| event.json().as_array().unwrap().clone()).collect()
}

async fn follow_long_poll(stream: Stream) -> Vec<Value> {
    let (mut messages, mut offset) = (Vec::new(), "-1".to_owned());
    loop {
        let reply = stream.long_poll(&offset).await;
        offset = reply.offset();
        if reply.status == 200 {
            messages.extend(reply.messages());
        }
        if reply.header("stream-closed").is_some() {
            return messages;
        }
    }
}

async fn readers_agree_on_the_order_of_64_writers(setup: Setup) {
    let server = Deployment::start(setup).await;
    let stream = server.create("hot", JSON).await;
    let on_node = |index| stream.via(server.node(index));
    let readers = [0, 1].into_iter().flat_map(|index| {
        [tokio::spawn(follow_sse(on_node(index))), tokio::spawn(follow_long_poll(on_node(index)))]
    });
    let readers: Vec<_> = readers.collect();

    let writers = (0..64).map(async |writer| {
        let mut acknowledged = Vec::new();
        for n in 0..50 {
            let message = json!({"writer": writer, "n": n});
            acknowledged.push((on_node(writer).append(message.to_string()).await, message));
        }
        assert!(acknowledged.is_sorted_by(|a, b| a.0 < b.0));
        acknowledged
    });
    let mut acknowledged = join_all(writers).await.concat();
    stream.close().await;

    // The offsets that the writers were given say what the one order must be.
    acknowledged.sort_by(|a, b| a.0.cmp(&b.0));
    assert!(acknowledged.is_sorted_by(|a, b| a.0 < b.0), "two appends were given one offset");
    let expected: Vec<_> = acknowledged.into_iter().map(|(_, message)| message).collect();
    assert!(stream.messages().await == expected);
    for reader in readers {
        assert!(reader.await.unwrap() == expected);
    }
}

async fn a_node_that_was_overtaken_refuses_what_the_other_would(setup: Setup) {
    type Late = fn(&Stream, &str) -> tailwater_conformance::Request;
    let server = Deployment::start(setup).await;
    let cases: [(Late, Late, u16); 5] = [
        (|s, _| s.post("y").producer("p", 0, 6), |s, _| s.post("z").producer("p", 0, 6), 204),
        (|s, _| s.post("y").producer("p", 1, 0), |s, _| s.post("z").producer("p", 0, 6), 403),
        (|s, _| s.post("y"), |s, _| s.post("z").producer("p", 0, 99), 409),
        (|s, _| s.post("y").header("stream-closed", true), |s, _| s.post("z"), 409),
        (|s, _| s.post("y"), |s, tail| s.post("z").header("if-match", tail), 412),
    ];
    for (number, (meanwhile, late, status)) in cases.into_iter().enumerate() {
        let stream = server.create(&format!("turns-{number}"), TEXT).await;
        let mut tail = String::new();
        for seq in 0..6 {
            let node = server.node(seq as usize);
            tail = stream.via(node).post("x").producer("p", 0, seq).await.expect(200).offset();
            assert_eq!(tail, stream.tail().await);
        }
        assert!(meanwhile(&stream.via(server.node(0)), &tail).await.status < 300);
        late(&stream.via(server.node(1)), &tail).await.expect(status);
        assert_eq!(stream.text().await, "xxxxxxy");
    }
}

async fn a_producers_batch_is_recognised_by_a_node_that_has_appended_past_it(setup: Setup) {
    let server = Deployment::start(setup).await;
    let here = server.create("log", TEXT).await.via(server.node(0));
    here.post("a").producer("p", 0, 0).await.expect(200);
    here.via(server.node(1)).post("b").producer("p", 0, 1).await.expect(200);
    // Enough for the node to believe that it has the stream to itself again.
    for _ in 0..20 {
        here.append(".").await;
    }
    here.post("b").producer("p", 0, 1).await.expect(204);
    assert_eq!(here.text().await, format!("ab{}", ".".repeat(20)));
}

async fn of_racing_requests_exactly_one_wins(setup: Setup) {
    let server = Deployment::start(setup).await;
    for round in 0..10 {
        let racers: Vec<_> = (0..8).map(|n| server.node(n).stream(&format!("race-{round}"), TEXT)).collect();
        let race = async |request: fn(&Stream) -> tailwater_conformance::Request, won: u16, lost: u16| {
            let replies = join_all(racers.iter().map(|racer| request(racer).into_future())).await;
            let count = |status| replies.iter().filter(|reply| reply.status == status).count();
            assert_eq!((count(won), count(lost)), (1, racers.len() - 1), "{replies:?}");
        };
        race(|stream| stream.put().body("a"), 201, 200).await;
        race(|stream| stream.post("b").producer("p", 0, 0), 200, 204).await;
        race(|stream| stream.post("c").header("stream-seq", "1"), 204, 409).await;
        race(|stream| stream.post("d").header("stream-closed", true), 204, 409).await;
        assert_eq!(racers[0].text().await, "abcd");
        race(Stream::delete, 204, 404).await;
    }
}

/// Appends from `seq` on until the server dies. Returns the first seq that was not acknowledged.
async fn write_until_killed(stream: Stream, writer: u64, mut seq: u64, total: Arc<AtomicUsize>) -> u64 {
    let append = |seq| stream.post(json!([[writer, seq]]).to_string()).producer(&writer.to_string(), 0, seq);
    while let Ok(reply) = append(seq).try_send().await {
        assert!(matches!(reply.status, 200 | 204), "{reply:?}");
        total.fetch_add(1, Ordering::Relaxed);
        seq += 1;
    }
    seq
}

async fn every_acknowledged_append_survives_kill_9(setup: Setup) {
    let mut server = Deployment::start(setup).await;
    server.create("log", JSON).await;
    let mut acknowledged = vec![0; 16];

    for _ in 0..3 {
        let total = Arc::new(AtomicUsize::new(0));
        let writers = (0..).zip(&acknowledged).map(|(writer, &seq)| {
            tokio::spawn(write_until_killed(server.stream("log", JSON), writer, seq, total.clone()))
        });
        let writers: Vec<_> = writers.collect();
        eventually("the writers are under way", async || total.load(Ordering::Relaxed) > 500).await;
        server.nodes[0].kill().await;
        acknowledged = join_all(writers).await.into_iter().map(Result::unwrap).collect();
        server.nodes[0].restart().await;

        let stored = server.stream("log", JSON).messages().await;
        for (writer, &count) in acknowledged.iter().enumerate() {
            let seqs = stored.iter().filter(|message| message[0] == writer).map(|message| &message[1]);
            let seqs: Vec<_> = seqs.map(|seq| seq.as_u64().unwrap()).collect();
            // The append in flight may be there too. The next round repeats it, and must not double it.
            assert!(
                seqs.iter().copied().eq(0..count) || seqs.iter().copied().eq(0..=count),
                "{count}: {seqs:?}"
            );
        }
    }
}
