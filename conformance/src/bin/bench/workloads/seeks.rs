//! Whether a stream's size slows a read that starts before an offset, at a time or at a message's number.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use tailwater_conformance::{JSON, Node};

use super::{counted, scale::SLOWER};
use crate::Bench;
use crate::Kind::Postgres;
use crate::http::Connection;
use crate::pace::Latencies;
use crate::report::{Reach, Row, Unit};
use crate::servers::Server;

const PATH: &str = "history";
const SEEKS: usize = 100;
const OLDER: usize = 50;
const LIMIT: usize = 5;

/// A stream's stretches, each with as many messages: their mean length, and the pause after them in milliseconds.
/// So a guess from the stream's mean, of a message's length or of the rate of writing, is far off.
const STRETCHES: [(usize, u64); 10] =
    [(20, 0), (600, 10), (10, 400), (40, 0), (10, 0), (300, 100), (20, 0), (80, 900), (10, 20), (200, 0)];

#[derive(Debug, Clone, Copy)]
enum Seek {
    Before,
    Since,
    FromMessage,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let many = bench.sizes.sought_messages;
    let mut histories = [History::write(bench, many / 10).await?, History::write(bench, many).await?];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..bench.rounds {
        for (seek, name) in
            [(Seek::Before, "last=50&before"), (Seek::Since, "since"), (Seek::FromMessage, "from-message")]
        {
            let mut cases = Vec::new();
            for history in &mut histories {
                history.server.forget().await;
                cases.push((history.server.target().connect().await?, &*history, Vec::new()));
            }
            bench.settle().await;
            // In turn, so that a drift in the machine's speed slows both.
            for _ in 0..if bench.smoke { SEEKS / 10 } else { SEEKS } {
                for (connection, history, times) in &mut cases {
                    times.push(history.time(seek, connection, &mut random).await?);
                }
            }
            for (_, history, times) in cases {
                let row = Row::new(
                    format!("seeks: `{name}`, p50"),
                    counted(history.messages, "message"),
                    Unit::Millis,
                );
                let row = row.against(counted(many / 10, "message")).reach(Reach::AtMostTimes(SLOWER));
                bench.report.record(row, Latencies::from_iter(times).percentile(50));
            }
        }
    }
    Ok(())
}

/// A closed and packed stream, in a database of its own.
struct History {
    server: Server,
    messages: usize,
    /// The offset after each append, and the number of messages up to there.
    offsets: Vec<(String, usize)>,
    /// Each row's commit time in microseconds, and the number of its first message.
    commits: Vec<(i64, i64)>,
}

impl History {
    async fn write(bench: &Bench, messages: usize) -> Result<Self> {
        let node = Node::builder().config("packing.after = 'never'");
        let mut server = bench.servers.start_with(Postgres, None, node).await?;
        let mut connection = server.target().connect().await?;
        connection.create(PATH, JSON).await?;
        let (mut random, mut offsets, mut written) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
        for (stretch, (_, pause)) in STRETCHES.into_iter().enumerate() {
            let end = messages * (stretch + 1) / STRETCHES.len();
            while written < end {
                let numbers = written..end.min(written + random.usize(1..=500));
                written = numbers.end;
                let body = array(numbers, messages);
                connection
                    .exchange(&server.target().encode_write("POST", PATH, JSON, body.as_bytes()), 204)
                    .await?;
                offsets.push((connection.next_offset()?, written));
            }
            tokio::time::sleep(Duration::from_millis(if bench.smoke { pause / 100 } else { pause })).await;
        }
        connection.close_stream(PATH).await?;

        // Only the rows can say exactly what `since` must find.
        let commits = sqlx::query_as("SELECT committed_at, messages FROM tailwater.chunks ORDER BY position");
        let commits = commits.fetch_all(&mut server.database()?.connect().await).await?;
        ensure!(matches!(commits[..], [(_, 0), ..]), "some rows were packed before their times were read");
        ensure!(commits.is_sorted(), "a row has an earlier commit time than the one before it");
        server.reconfigure("packing.after = '0s'").await;
        server.until_none("sweep WHERE (SELECT min(stream_id) FROM tailwater.chunks) IS NOT NULL").await?;
        server.pack().await?;
        Ok(Self { server, messages, offsets, commits })
    }

    /// Reads at a random place, and checks every byte of the answer.
    async fn time(
        &self,
        seek: Seek,
        connection: &mut Connection,
        random: &mut fastrand::Rng,
    ) -> Result<Duration> {
        let from = |first: usize| first..self.messages.min(first + LIMIT);
        let number = random.usize(..self.messages);
        let (query, expected) = match seek {
            Seek::Before => {
                let (offset, end) = &self.offsets[self.offsets.partition_point(|(_, end)| *end <= number)];
                (format!("last={OLDER}&before={offset}"), end.saturating_sub(OLDER)..*end)
            }
            Seek::Since => {
                let (micros, _) =
                    self.commits[self.commits.partition_point(|(_, first)| *first <= number as i64) - 1];
                let (_, first) = self.commits[self.commits.partition_point(|(at, _)| *at < micros)];
                let time = SystemTime::UNIX_EPOCH + Duration::from_micros(micros as u64);
                (
                    format!("since={}&limit={LIMIT}", humantime::format_rfc3339_micros(time)),
                    from(first as usize),
                )
            }
            Seek::FromMessage => (format!("from-message={number}&limit={LIMIT}"), from(number)),
        };
        let start = Instant::now();
        connection.get(PATH, &query).await?;
        let page = connection.rest().await?;
        let elapsed = start.elapsed();
        ensure!(
            page == array(expected.clone(), self.messages).as_bytes(),
            "{query} must give the messages {expected:?}, and gave {:.100}",
            String::from_utf8_lossy(&page)
        );
        Ok(elapsed)
    }
}

/// Some messages of a stream that has `total`. Each follows from its number.
fn array(numbers: Range<usize>, total: usize) -> String {
    let message = |number: usize| {
        let (mean_length, _) = STRETCHES[number * STRETCHES.len() / total];
        let mut random = fastrand::Rng::with_seed(number as u64);
        let text = String::from_iter((0..random.usize(..=2 * mean_length)).map(|_| random.lowercase()));
        format!(r#"{{"n":{number},"text":"{text}"}}"#)
    };
    format!("[{}]", Vec::from_iter(numbers.map(message)).join(","))
}
