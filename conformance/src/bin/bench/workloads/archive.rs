//! What history costs to keep, and to read from a bucket.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use tailwater_conformance::{AT_ONCE, BINARY, Bucket, JSON, Node, Trouble};

use crate::Bench;
use crate::Kind::Postgres;
use crate::report::{Reach, Row, Unit, grouped};
use crate::servers::Server;
use crate::streams::MIB;

/// The answers are passages of this. How well they compress depends on it, so it must not change.
const ENGLISH: &str = include_str!("words.txt");
const UNARCHIVED: &str = "segments WHERE object_id IS NULL";
const ADDED_DELAY: Duration = Duration::from_millis(30);
/// How the AWS command line downloads: so many ranges at once, of this size.
const PLAIN_REQUESTS: usize = 10;
const PLAIN_RANGE: u64 = 8 << 20;

fn tokens(answer: usize, count: usize) -> Vec<String> {
    ENGLISH
        .split_whitespace()
        .cycle()
        .skip(answer * 37)
        .take(count)
        .map(|word| format!(r#"{{"type":"text-delta","delta":" {word}"}}"#))
        .collect()
}

/// All of Tailwater's tables but the receipts, which are kept for minutes, without the room that is free for reuse.
async fn database_bytes(server: &Server) -> Result<f64> {
    let tables = "FROM pg_class WHERE relnamespace = 'tailwater'::regnamespace AND relkind = 'r' AND relname <> 'receipts'";
    server
        .database()?
        .execute("VACUUM FULL tailwater.streams, tailwater.chunks, tailwater.segments, tailwater.work")
        .await;
    Ok(server.database()?.count(&format!("SELECT sum(pg_total_relation_size(oid))::bigint {tables}")).await
        as f64)
}

pub async fn answers(bench: &mut Bench) -> Result<()> {
    let (count, real, length) = (bench.sizes.answers, bench.sizes.real_answers, bench.sizes.answer_tokens);
    let bucket = Bucket::start().await;
    let node = bucket.attach(Node::builder()).config("packing.after = '1h'");
    let mut server = bench.servers.start_with(Postgres, None, node).await?;
    let write = async |answer| {
        let stream = server.nodes[0].create(&format!("answers/{answer}/0"), JSON).await;
        for (token, seq) in tokens(answer, length).into_iter().zip(0..) {
            stream.post(token).producer("model", 0, seq).await.expect(200);
        }
        stream.close().await;
    };
    futures_util::future::join_all((0..real).map(write)).await;
    server.database()?.execute(&copies(count / real, "chunks")).await;
    let sent = (0..real).flat_map(|answer| tokens(answer, length)).map(|token| token.len()).sum::<usize>()
        * (count / real);

    let name = format!("{} answers of {length} tokens", grouped(count));
    let stored = |age, reach: Option<f64>| {
        Row::new(format!("{name}, database bytes per byte"), age, Unit::Plain).reach(reach.map(Reach::Under))
    };
    bench.report.record(stored("rows", None), database_bytes(&server).await? / sent as f64);
    let started = Instant::now();
    server.reconfigure("").await;
    server.until_none("sweep WHERE (SELECT min(stream_id) FROM tailwater.chunks) IS NOT NULL").await?;
    bench.report.record(
        Row::new(format!("{name}, rows packed"), Postgres, Unit::PerSecond),
        (count * length) as f64 / started.elapsed().as_secs_f64(),
    );
    bench.report.record(stored("packed", Some(0.6)), database_bytes(&server).await? / sent as f64);

    server.reconfigure(AT_ONCE).await;
    server.until_none(UNARCHIVED).await?;
    bench.report.record(stored("archived", Some(0.12)), database_bytes(&server).await? / sent as f64);
    let objects = bucket.objects().await;
    bench.report.record(
        Row::new(format!("{name}, objects"), Postgres, Unit::Count).reach(Reach::Under(21.0)),
        objects.len() as f64,
    );
    let in_bucket = objects.iter().map(|(_, size)| *size).sum::<u64>() as f64 / sent as f64;
    bench.report.record(Row::new(format!("{name}, bucket bytes per byte"), Postgres, Unit::Plain), in_bucket);

    let reads = bucket.reads();
    for answer in 0..real {
        let stream = server.nodes[0].stream(&format!("answers/{answer}/{}", answer % (count / real)), JSON);
        ensure!(
            stream.text().await == format!("[{}]", tokens(answer, length).join(",")),
            "answer {answer} has changed"
        );
    }
    let row = Row::new("one archived answer, cold: requests to the bucket", Postgres, Unit::Plain)
        .reach(Reach::Under(1.01));
    bench.report.record(row, (bucket.reads() - reads) as f64 / real as f64);
    bench.report.note(format!("Of the answers, {real} were appended over HTTP a token at a time, and SQL copied their rows for the rest."));
    Ok(())
}

/// SQL that makes `times` streams of each whose path ends in `/0`, with what it has in `table`.
pub fn copies(times: usize, table: &str) -> String {
    format!(
        "CREATE TEMP TABLE originals AS SELECT id, row_number() OVER (ORDER BY id) AS number FROM tailwater.streams;
         CREATE TEMP TABLE copies AS SELECT id AS original, copy * (SELECT count(*) FROM originals) + number AS new, copy
         FROM originals, generate_series(1, {times} - 1) AS copy;
         CREATE TEMP TABLE heads AS SELECT * FROM copies JOIN tailwater.streams ON id = original;
         UPDATE heads SET id = new, path = left(path, -1) || copy;
         ALTER TABLE heads DROP original, DROP new, DROP copy;
         INSERT INTO tailwater.streams SELECT * FROM heads ORDER BY id;
         INSERT INTO tailwater.{table} SELECT new, {columns} FROM copies JOIN tailwater.{table} ON stream_id = original",
        columns = match table {
            "chunks" => "position, tick, messages, committed_at, bounds, data, stream_seq, producers, producers_from",
            _ => "position, upto, oldest_at, newest_at, checksum, object_id, frame_at, frame_len, bounds, data",
        }
    )
}

pub async fn read(bench: &mut Bench) -> Result<()> {
    let (mib, bucket) = (bench.sizes.large_mib, Bucket::start().await);
    let mut server =
        bench.servers.start_with(Postgres, None, bucket.attach(Node::builder()).config(AT_ONCE)).await?;
    // Random, so that the objects are as large as the stream. Each MiB begins with its number.
    let mut block = vec![0; MIB];
    fastrand::fill(&mut block);
    let stream = server.nodes[0].create("large", BINARY).await;
    for number in 0..mib {
        block[..8].copy_from_slice(&number.to_le_bytes());
        stream.append(block.clone()).await;
    }
    stream.close().await;
    server.until_none("work WHERE task = 3").await?;
    server.until_none(UNARCHIVED).await?;
    server.pack().await?;

    let (objects, client) = (bucket.objects().await, bucket.through_proxy());
    bucket.set_trouble(Trouble::Slow(ADDED_DELAY));
    let name = format!("{} MiB from a bucket {ADDED_DELAY:?} away", grouped(mib));
    let row = |case| {
        Row::new(&name, case, Unit::GigabytesPerSecond)
            .against("plain download")
            .reach(Reach::AtLeastTimes(0.5))
    };
    for _ in 0..bench.rounds {
        server.forget().await;
        bench.settle().await;
        let ranges = objects.iter().flat_map(|(key, size)| {
            (0..*size).step_by(PLAIN_RANGE as usize).map(move |at| (key, at..(at + PLAIN_RANGE).min(*size)))
        });
        let (started, downloads) =
            (Instant::now(), stream::iter(ranges).map(|(key, range)| client.get_range(key, range)));
        let bytes = downloads
            .buffer_unordered(PLAIN_REQUESTS)
            .try_fold(0, async |sum, bytes| Ok(sum + bytes.len()))
            .await?;
        bench.report.record(row("plain download"), bytes as f64 / 1e9 / started.elapsed().as_secs_f64());

        let (started, mut at) = (Instant::now(), 0);
        let compare = |mut piece: &[u8]| {
            while let Some(part) =
                piece.split_off(..piece.len().min(MIB - at % MIB)).filter(|part| !part.is_empty())
            {
                block[..8].copy_from_slice(&(at / MIB).to_le_bytes());
                ensure!(block[at % MIB..].starts_with(part), "other bytes came back at {at}");
                at += part.len();
            }
            Ok(())
        };
        let bytes = server.target().connect().await?.catch_up("large", compare).await?;
        ensure!(bytes == mib * MIB, "read {bytes} bytes");
        bench.report.record(row("postgres"), bytes as f64 / 1e9 / started.elapsed().as_secs_f64());
        let memory = server.nodes[0].peak_rss() as f64 / MIB as f64;
        bench.report.record(Row::new(format!("{name}, peak memory"), Postgres, Unit::Mebibytes), memory);
    }
    Ok(())
}
