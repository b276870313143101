//! Ten minutes of steady ephemeral and trimmed writes must leave storage level. `conformance/soak` runs it.

use std::fs;
use std::time::Duration;

use tailwater_conformance::{BINARY, Deployment, Setup};
use tokio::time::{Instant, MissedTickBehavior, interval};

const DURATION: Duration = Duration::from_secs(600);
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const PRINT_EVERY: usize = 6;
const APPEND_EVERY: Duration = Duration::from_micros(62_500);
const APPEND_BYTES: usize = 12 << 10;

const RULES: &str = r#"
[[streams.rules]]
name = "window-age"
mode = "ephemeral"
window = { max_age = "10s", max_bytes = "1GiB" }

[[streams.rules]]
name = "window-size"
mode = "ephemeral"
window = { max_age = "1h", max_bytes = "256KiB" }

[[streams.rules]]
name = "retention-age"
retention = { max_age = "10s" }

[[streams.rules]]
name = "retention-size"
retention = { max_bytes = "256KiB" }

[[streams.rules]]
glob = "abandoned/*"
mode = "ephemeral"
window = { max_age = "1h" }
ttl = "5s"
"#;

#[derive(Clone, Copy)]
struct Sample {
    written: u64,
    disk: u64,
    memory: u64,
}

#[tokio::test]
#[ignore = "takes ten minutes: run conformance/soak"]
async fn storage_levels_off() {
    let (sqlite, postgres) = tokio::join!(soak(Setup::Sqlite), soak(Setup::Postgres));
    let mut is_level = true;
    for (store, samples) in [("SQLite", sqlite), ("PostgreSQL", postgres)] {
        is_level &= levels_off(&format!("{store}, disk"), &samples, |sample| sample.disk);
        is_level &= levels_off(&format!("{store}, node's memory"), &samples, |sample| sample.memory);
    }
    assert!(is_level, "storage did not level off");
}

/// Each of the five rules takes a fifth of the writes, so one that frees nothing is twice over the limit.
fn levels_off(what: &str, samples: &[Sample], used: fn(&Sample) -> u64) -> bool {
    let (middle, last) = samples[samples.len() / 3..].split_at(samples.len() / 3);
    let peak = |third: &[Sample]| third.iter().map(used).max().unwrap();
    let allowed = (last[last.len() - 1].written - last[0].written) / 10;
    let (before, after) = (peak(middle), peak(last));
    println!(
        "{what}: peak {:.1} MiB in the middle third and {:.1} MiB in the last; it may grow by {:.1} MiB",
        mib(before),
        mib(after),
        mib(allowed)
    );
    after <= before + allowed
}

async fn soak(setup: Setup) -> Vec<Sample> {
    let server = Deployment::with_config(setup, RULES).await;
    let mut streams = Vec::new();
    for path in ["window-age", "window-size", "retention-age", "retention-size"] {
        streams.push(server.create(path, BINARY).await);
    }
    let mut body = vec![0; APPEND_BYTES];
    fastrand::Rng::with_seed(4437).fill(&mut body);

    let mut pace = interval(APPEND_EVERY);
    pace.set_missed_tick_behavior(MissedTickBehavior::Burst);
    let (started, mut appends, mut samples) = (Instant::now(), 0, Vec::new());
    while started.elapsed() < DURATION {
        while started.elapsed() < SAMPLE_EVERY * (samples.len() as u32 + 1) {
            pace.tick().await;
            if let Some(stream) = streams.get(appends % (streams.len() + 1)) {
                stream.append(body.clone()).await;
            } else {
                server
                    .stream(&format!("abandoned/{appends}"), BINARY)
                    .put()
                    .body(body.clone())
                    .await
                    .expect(201);
            }
            appends += 1;
        }
        let written = (appends * APPEND_BYTES) as u64;
        let sample = Sample { written, disk: disk(&server).await, memory: server.node(0).peak_rss() };
        samples.push(sample);
        if samples.len() % PRINT_EVERY == 0 {
            println!(
                "{:>4} s  {:<8}  written {:>6.1} MiB  disk {:>5.1} MiB  node's peak memory {:>5.1} MiB",
                started.elapsed().as_secs(),
                format!("{setup:?}"),
                mib(written),
                mib(sample.disk),
                mib(sample.memory)
            );
        }
    }
    samples
}

/// PostgreSQL's WAL is left out, since `max_wal_size` bounds it. SQLite's is counted.
async fn disk(server: &Deployment) -> u64 {
    let Some(database) = &server.database else {
        let files = fs::read_dir(server.node(0).data_dir()).unwrap();
        return files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    };
    let tables = "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
                  WHERE relnamespace = 'tailwater'::regnamespace AND relkind = 'r'";
    database.count(tables).await as u64
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
