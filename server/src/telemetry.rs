//! Metrics and logs. No label or field here ever holds a credential, and no label a stream's path.

use std::{io::IsTerminal, sync::OnceLock, time::Duration};

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::{
    config::{Config, values::LogFormat},
    store::WorkerState,
};

const SECONDS: &[f64] =
    &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];
const WRITES: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0];
const METADATA: Metadata<'static> = Metadata::new("tailwater", Level::INFO, None);
const FIRST_STATUS: usize = 100;
const STATUSES: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Create,
    Append,
    Delete,
    Head,
    Read,
    LongPoll,
    Sse,
    Other,
}

impl Operation {
    const NAMES: [&str; 8] = ["create", "append", "delete", "head", "read", "long_poll", "sse", "other"];

    pub fn as_str(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// Handles made once, so that recording looks nothing up. Each server has a recorder of its own, so that
/// one started inside another program leaves that program's alone.
pub struct Metrics {
    recorder: PrometheusRecorder,
    requests: Box<[OnceLock<Counter>]>,
    request_seconds: [Histogram; Operation::NAMES.len()],
    /// Those that failed, and those that were delivered.
    wakes: [Counter; 2],
    pub batch_size: Histogram,
    pub commit_seconds: Histogram,
    pub duplicates: Counter,
    pub fencings: Counter,
    pub published: Counter,
    pub publish_failures: Counter,
    pub upkeep_failures: Counter,
    pub queue_depth: Gauge,
    pub connections: Gauge,
    pub live_readers: Gauge,
    pub bytes_in_flight: Gauge,
    pub listener_up: Gauge,
    pub pool_open: Gauge,
    pub pool_busy: Gauge,
    pub expiry_lag: Gauge,
    pub garbage_lag: Gauge,
    pub retention_lag: Gauge,
    pub packing_lag: Gauge,
    pub archiving_lag: Gauge,
    pub objects_lag: Gauge,
    pub erasure_lag: Gauge,
    pub sweep_lag: Gauge,
    pub outbox_lag: Gauge,
    pub row_bytes: Gauge,
    pub segment_bytes: Gauge,
    pub object_bytes: Gauge,
}

fn key(name: &str, labels: &[(&'static str, &str)]) -> Key {
    let labels: Vec<_> = labels.iter().map(|(label, value)| Label::new(*label, value.to_string())).collect();
    Key::from_parts(format!("tailwater_{name}"), labels)
}

fn counter(recorder: &PrometheusRecorder, key: &Key, help: &'static str) -> Counter {
    recorder.describe_counter(key.name().to_owned().into(), None, help.into());
    recorder.register_counter(key, &METADATA)
}

fn gauge(recorder: &PrometheusRecorder, key: &Key, help: &'static str) -> Gauge {
    recorder.describe_gauge(key.name().to_owned().into(), None, help.into());
    recorder.register_gauge(key, &METADATA)
}

impl Metrics {
    pub fn new() -> Self {
        let recorder = PrometheusBuilder::new()
            .set_buckets(SECONDS)
            .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("batch_size".into()), WRITES))
            .expect("the buckets are not empty")
            .build_recorder();
        let count = |name, help| counter(&recorder, &key(name, &[]), help);
        let gauge = |name, labels: &[_], help| gauge(&recorder, &key(name, labels), help);
        let histogram = |name, labels: &[_], help: &'static str| {
            let key = key(name, labels);
            recorder.describe_histogram(key.name().to_owned().into(), None, help.into());
            recorder.register_histogram(&key, &METADATA)
        };
        let pool =
            |state| gauge("pool_connections", &[("state", state)], "Connections of the pool for reads.");
        let lag = |task| gauge("upkeep_lag_seconds", &[("task", task)], "How far background work is behind.");
        let stored = |age| gauge("stored_bytes", &[("age", age)], "The room that durable data takes.");
        Self {
            requests: (0..Operation::NAMES.len() * STATUSES).map(|_| OnceLock::new()).collect(),
            request_seconds: Operation::NAMES.map(|name| {
                histogram(
                    "request_duration_seconds",
                    &[("operation", name)],
                    "Time until a response's headers.",
                )
            }),
            wakes: ["failed", "delivered"].map(|outcome| {
                counter(
                    &recorder,
                    &key("wakes_total", &[("outcome", outcome)]),
                    "Webhooks and wake events sent.",
                )
            }),
            batch_size: histogram("batch_size", &[], "Writes in each committed batch."),
            commit_seconds: histogram("commit_duration_seconds", &[], "Time to decide and commit a batch."),
            duplicates: count("duplicates_total", "Producer batches that had already been stored."),
            fencings: count("fencings_total", "Producer batches refused for a stale epoch."),
            published: count("published_total", "Messages from SQL that this node appended."),
            publish_failures: count("publish_failures_total", "Messages from SQL that streams refused."),
            upkeep_failures: count("upkeep_failures_total", "Background steps that failed."),
            queue_depth: gauge("queue_depth", &[], "Writes that are queued or being committed."),
            connections: gauge("connections", &[], "Open client connections."),
            live_readers: gauge("live_readers", &[], "SSE readers and waiting long-polls."),
            bytes_in_flight: gauge("bytes_in_flight", &[], "Request bodies held in memory."),
            listener_up: gauge("listener_up", &[], "1 while hints from other nodes arrive, and on SQLite."),
            pool_open: pool("open"),
            pool_busy: pool("busy"),
            expiry_lag: lag("expiry"),
            garbage_lag: lag("garbage"),
            retention_lag: lag("retention"),
            packing_lag: lag("packing"),
            archiving_lag: lag("archiving"),
            objects_lag: lag("objects"),
            erasure_lag: lag("erasure"),
            sweep_lag: lag("sweep"),
            outbox_lag: lag("outbox"),
            row_bytes: stored("rows"),
            segment_bytes: stored("segments"),
            object_bytes: stored("objects"),
            recorder,
        }
    }

    pub fn request(&self, operation: Operation, status: u16, took: Duration) {
        let index = operation as usize * STATUSES
            + usize::from(status).saturating_sub(FIRST_STATUS).min(STATUSES - 1);
        let register = || {
            let key =
                key("requests_total", &[("operation", operation.as_str()), ("status", &status.to_string())]);
            counter(&self.recorder, &key, "Requests answered.")
        };
        self.requests[index].get_or_init(register).increment(1);
        self.request_seconds[operation as usize].record(took);
    }

    pub fn wake(&self, delivered: bool) {
        self.wakes[usize::from(delivered)].increment(1);
    }

    /// Folds recorded samples into their buckets. Without it they pile up until the next scrape.
    pub fn tidy(&self) {
        self.recorder.handle().run_upkeep();
    }

    pub fn render(&self, workers: &[WorkerState]) -> String {
        // A new recorder each time, so that a worker which has left is no longer shown.
        let recorder = PrometheusBuilder::new().build_recorder();
        for WorkerState { id, shards, is_up, delay } in workers {
            let set = |name, value, help| {
                gauge(&recorder, &key(name, &[("worker", &id.to_string())]), help).set(value)
            };
            set("worker_up", f64::from(*is_up), "1 while the worker answers and takes writes.");
            set("worker_shards", *shards as f64, "The shards that it holds.");
            set(
                "worker_delay_seconds",
                delay.as_secs_f64(),
                "The longest that it has lately taken over a save or a probe.",
            );
        }
        self.recorder.handle().render() + &recorder.handle().render()
    }
}

/// Logs to stderr from a thread, dropping lines if it cannot keep up. Dropping the guard flushes.
pub fn start_logging(config: &Config) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(8192).finish(std::io::stderr());
    // Only this crate's events: those of libraries can hold URLs and headers.
    let logs =
        tracing_subscriber::registry().with(Targets::new().with_target("tailwater", config.log_level.0));
    let lines = fmt::layer().with_writer(writer).with_target(false);
    match config.log_format {
        LogFormat::Text => logs.with(lines.with_ansi(std::io::stderr().is_terminal())).try_init().ok(),
        LogFormat::Json => logs.with(lines.json().flatten_event(true)).try_init().ok(),
    };
    guard
}
