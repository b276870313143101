//! The same messages in five streams: as rows, packed, archived, as all three, and as all three through a fork.
//!
//! A sample is written in three parts, of three appends of three messages each. The first append of part 1 has the
//! idempotency key `part-1`, and the other two are by the producer `part-1`, and so on.

use std::ops::{Deref, Range};
use std::time::SystemTime;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tailwater_conformance::{JSON, Node, Setup, Stream};

use crate::kit::Age::{self, Archived, Packed, Rows};
use crate::kit::{Alternating, Server};

pub const MESSAGES: usize = 27;
pub const EPOCH: u64 = 7;
/// The number of the message that is larger than a segment.
pub const HUGE: usize = 13;

/// Each sample's path, and the age of each of its parts. The first part of `fork` is that of `source`.
const AGES: [(&str, [Age; 3]); 5] = [
    ("rows", [Rows; 3]),
    ("packed", [Packed; 3]),
    ("archived", [Archived; 3]),
    ("mixed", [Archived, Packed, Rows]),
    ("fork", [Archived, Packed, Rows]),
];

pub fn message(number: usize) -> Value {
    let words = match number {
        // More than a row holds.
        4 => 3_000,
        HUGE => 45_000,
        _ => 10,
    };
    let name = if number % 4 == 1 { "approval" } else { "token" };
    json!({ "number": number, "name": name, "even": number.is_multiple_of(2), "text": "naïve ".repeat(words) })
}

/// The body of the append with these messages.
pub fn body(numbers: Range<usize>) -> String {
    Value::from_iter(numbers.map(message)).to_string()
}

/// Compares by number first, which keeps a failure short.
#[track_caller]
pub fn assert_messages(messages: &[Value], numbers: impl IntoIterator<Item = usize>, context: &str) {
    let numbers = Vec::from_iter(numbers);
    assert_eq!(Value::from_iter(messages.iter().map(|it| it["number"].clone())), json!(numbers), "{context}");
    assert!(messages == Vec::from_iter(numbers.into_iter().map(message)), "{context}: a message has changed");
}

pub struct Sample {
    pub name: &'static str,
    /// The offset before each message, and then the tail.
    pub offsets: Vec<String>,
    /// For each append, a time before it and after the one before.
    pub times: Vec<SystemTime>,
    stream: Alternating,
}

impl Deref for Sample {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.stream
    }
}

/// What is written afterwards stays in rows.
pub async fn samples(setup: Setup) -> (Server, Vec<Sample>) {
    let mut server = Server::with(setup, Archived, Node::builder()).await;
    let mut written = AGES.map(|_| Written::default());
    for age in [Archived, Packed, Rows] {
        server.age_to(age).await;
        join_all(AGES.iter().zip(&mut written).map(async |((name, ages), written)| {
            for part in (0..3).filter(|part| ages[*part] == age) {
                if (*name, part) == ("fork", 0) {
                    written.write_part(&server, "source", part).await;
                    server.stream("source", JSON).append(r#""past the fork""#).await;
                    server.fork(name, "source", &written.bounds[3]).await;
                } else {
                    written.write_part(&server, name, part).await;
                }
            }
        }))
        .await;
        server.age_to(age).await;
    }

    let own_ages: [(_, &[_]); 6] = [
        ("rows", &[Rows]),
        ("packed", &[Packed]),
        ("archived", &[Archived]),
        ("mixed", &[Rows, Packed, Archived]),
        ("source", &[Archived]),
        ("fork", &[Rows, Packed]),
    ];
    for (name, ages) in own_ages {
        server.assert_ages(name, ages).await;
    }
    let mut samples = Vec::new();
    for ((name, _), written) in AGES.into_iter().zip(written) {
        samples.push(written.into_sample(&server, name).await);
    }
    (server, samples)
}

#[derive(Default)]
struct Written {
    /// The offset before each append, and then the tail.
    bounds: Vec<String>,
    times: Vec<SystemTime>,
}

impl Written {
    async fn write_part(&mut self, server: &Server, path: &str, part: usize) {
        let (stream, id) = (server.stream(path, JSON), format!("part-{part}"));
        if part == 0 {
            self.bounds.push(stream.put().await.expect(201).offset());
        }
        for seq in [None, Some(0), Some(1)] {
            let first = self.times.len() * 3;
            self.times.push(SystemTime::now());
            let append = stream.post(body(first..first + 3));
            let reply = match seq {
                None => append.header("idempotency-key", &id).await.expect(204),
                Some(seq) => append.producer(&id, EPOCH, seq).await.expect(200),
            };
            self.bounds.push(reply.offset());
        }
    }

    async fn into_sample(self, server: &Server, name: &'static str) -> Sample {
        let (stream, mut offsets) = (server.stream(name, JSON), vec![self.bounds[0].clone()]);
        // The end of each append is read too, since a fork spells the place where it begins in its own way.
        for start in &self.bounds[..MESSAGES / 3] {
            for limit in [1, 2, 3] {
                offsets.push(stream.get(&format!("offset={start}&limit={limit}")).await.expect(200).offset());
            }
        }
        Sample { name, offsets, times: self.times, stream }
    }
}
